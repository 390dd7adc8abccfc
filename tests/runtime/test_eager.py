"""However the eager path packs or cuts tensors, each steps as it would alone and whole."""

import pytest
import sympy
import torch
from torch.testing._internal.two_tensor import TwoTensor

from ranger_compiled import Ranger
from ranger_compiled.ir import Param, Row, spec
from ranger_compiled.ir.spec import RANGER, g, g_t
from tests.training import assert_same, parameters, params_of, snapshot, train

RULES = {
    "ranger": RANGER,
    "a fact in the update": RANGER.edit({g_t: g * spec.ndim}),
    "a fact in a row value": RANGER.edit({g_t: g - Row.sum(g * spec.ndim)}),
    "a total": RANGER.edit({g_t: g - Param.max(g)}),
}


def assert_as_alone(make_params, **options):
    def run(params):
        return snapshot(train(Ranger(params, lr=0.1, compile=False, **options), 7))

    assert_same(run(make_params()), [run([x])[0] for x in make_params()], tolerance=1e-5)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("gc_conv_only", [False, True])
def test_rows_of_one_width_keep_their_own_facts(device, rule, gc_conv_only):
    shapes = [(3, 4), (2, 2, 2), (5, 1, 2, 2), (4,), (2, 4), (0, 4), (4, 0), (3, 1)]
    assert_as_alone(lambda: parameters(shapes, device), rule=rule, gc_conv_only=gc_conv_only)


@pytest.mark.parametrize("use_gc", [True, False])
def test_complex_tensors_step_as_they_would_alone(device, use_gc):
    assert_as_alone(lambda: parameters([(3, 4)] * 3, device, torch.complex64), use_gc=use_gc)


def test_transposed_tensors_step_as_they_would_alone(device):
    assert_as_alone(lambda: [x.detach().t() for x in parameters([(3, 4)] * 3, device)])


def test_tensor_subclasses_step_through_their_own_ops(compile):
    halves = [train(Ranger(parameters([(3, 4)] * 3), lr=0.1, compile=False), 1) for _ in range(2)]
    for param in params_of(halves[1]):
        param.grad.neg_()
    params = []
    for one, other in zip(*map(params_of, halves), strict=True):
        params.append(TwoTensor(one.detach().clone(), other.detach().clone()))
        params[-1].grad = TwoTensor(one.grad, other.grad)
    optimizers = [
        Ranger(x, lr=0.1, degenerated_to_sgd=True, compile=mode)
        for x, mode in [(params, compile), *((params_of(half), False) for half in halves)]
    ]
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close([x.a for x in params], params_of(halves[0]))
    torch.testing.assert_close([x.b for x in params], params_of(halves[1]))


def test_a_large_transposed_tensor_gives_each_block_its_own_rows():
    (param,) = parameters([(600, 1000)])
    optimizer = train(Ranger([param.detach().t()], betas=(0, 0.9), compile=False), 1)
    ((param, state),) = optimizer.state.items()
    torch.testing.assert_close(state["exp_avg"], param.grad - param.grad.mean(1, keepdim=True))


def test_a_buffer_of_one_number_follows_the_options_of_its_own_group(device):
    total, total_t = sympy.symbols("total total_t")
    rule = RANGER.edit({total_t: total + spec.lr * Param.max(g)}, buffers={"sum": (total, total_t)})
    groups = [{"params": parameters([(3, 4)], device), "lr": lr} for lr in (1.0, 2.0)]
    first, second = train(Ranger(groups, rule=rule, compile=False), 3).state.values()
    assert first["sum"] > 0
    torch.testing.assert_close(second["sum"], 2 * first["sum"])
