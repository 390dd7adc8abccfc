"""IREE compiles the exported text and runs it."""

import iree.compiler
import iree.runtime
import numpy as np
import pytest
import torch

from ranger_compiled import Ranger, export_mlir, functional
from tests import rules
from tests.training import gradients, parameters


def load(text):
    flags = ["--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-target-cpu=host"]
    binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=flags)
    return iree.runtime.load_vm_flatbuffer(binary, driver="local-sync").step


@pytest.mark.parametrize("dialect", ["torch", "linalg"])
def test_one_module_follows_ranger_for_any_shape_and_lr(dialect):
    options = {"betas": (0.9, 0.9999), "weight_decay": 0.1, "k": 4}
    step = load(export_mlir((None, None), dialect=dialect, **options))
    for shape in ((5, 37), (1, 3), (4, 1)):
        (param,) = parameters([shape])
        optimizer = Ranger([param], compile=True, **options)
        values = [x.detach().numpy().copy() for x in (param, *functional.init(param).values())]
        for t in range(30):
            lr = optimizer.param_groups[0]["lr"] = 0.5 / (1 + t)
            (param.grad,) = gradients([param], t)
            optimizer.step()
            values = [
                x.to_host() for x in step(values[0], param.grad.numpy(), np.array(lr), *values[1:])
            ]
            for got, wanted in zip(
                values, (param.detach(), *optimizer.state[param].values()), strict=True
            ):
                np.testing.assert_allclose(got, wanted, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("rule", [rules.ROWS, rules.TOTALS], ids=["rows", "totals"])
def test_an_edited_rule_is_exported(rule):
    step = load(export_mlir((None, None), dialect="linalg", rule=rule, k=4))
    param = parameters([(5, 7)])[0].detach()
    state = functional.init(param, rule=rule)
    values = [x.numpy() for x in (param, *state.values())]
    for t in range(13):
        (grad,) = gradients([param], t)
        param, state = functional.step(param, grad, state, rule=rule, k=4, lr=0.5)
        values = [x.to_host() for x in step(values[0], grad.numpy(), np.array(0.5), *values[1:])]
    for got, wanted in zip(values, (param, *state.values()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_the_step_size_is_computed_in_float64():
    # From zero weights the result is the step itself. In float32, this β₂ rectifies at step 2.
    options = {"betas": (0.9, 0.9999), "k": 100}
    step = load(export_mlir((3,), **options))
    param, zeros = torch.zeros(3), np.zeros(3, np.float32)
    param.grad = torch.ones(3)
    optimizer, state = Ranger([param], compile=True, **options), [np.array(0), zeros, zeros, zeros]
    for _ in range(30):
        param.zero_()
        optimizer.step()
        moved, *state = (x.to_host() for x in step(zeros, zeros + 1, np.array(1e-3), *state))
        np.testing.assert_allclose(moved, param, rtol=1e-6, atol=0)
    assert (moved < 0).all()


def test_16_bit_weights_take_a_residual():
    step = load(export_mlir((3, 8), torch.float16, degenerated_to_sgd=True))
    param = parameters([(3, 8)], dtype=torch.float16)[0].detach()
    state = functional.init(param)
    values = [x.numpy() for x in (param, *state.values())]
    for t in range(8):
        (grad,) = gradients([param], t)
        param, state = functional.step(param, grad, state, degenerated_to_sgd=True)
        values = [x.to_host() for x in step(values[0], grad.numpy(), np.array(1e-3), *values[1:])]
    np.testing.assert_allclose(values[0] + values[-1], param + state["residual"], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "tosa"}, "dialect"),
        ({"shape": (0, 3)}, "shape"),
        ({"lr": 0.1}, "lr is an input"),
        ({"dtype": torch.complex64}, "real dtype"),
        ({"k": 0}, "k must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export_mlir(**{"shape": (2, 3), **arguments})


def test_bf16_state_is_exported():
    text = export_mlir((3, 8), torch.bfloat16, "linalg", state_dtype=torch.bfloat16)
    assert "tensor<3x8xbf16>) -> (tensor<3x8xbf16>, tensor<i64>, tensor<3x8xbf16>" in text
    load(text)
