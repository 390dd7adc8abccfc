import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ranger_compiled import Ranger, functional
from tests.training import gradients, parameters, train


def run(params, steps, step=functional.step, **options):
    state = functional.init(params)
    for t in range(steps):
        params, state = step(params, gradients(params, t), state, **options)
    return params, state


def detached(*arguments, **keywords):
    return [x.detach() for x in parameters(*arguments, **keywords)]


def test_any_pytree_is_stepped_and_no_input_changes(device):
    a, b, c = detached([(3, 4), (4,), (2, 2)], device)
    params = {"layer": (a, [b]), "frozen": c}
    grads = {"frozen": None, "layer": (a + 1, [b + 1])}
    inputs = params, grads, functional.init(params)
    before = copy.deepcopy(inputs)
    new, state = functional.step(*inputs, degenerated_to_sgd=True, lr=0.5, k=1)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0)
    torch.testing.assert_close(new["layer"][1][0], b - 0.25 * (b + 1))
    assert new["frozen"] is c
    assert (state["frozen"]["step"], state["layer"][0]["step"]) == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_graph_serves_all_steps(device, dtype):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    step = torch.compile(functional.step, fullgraph=True, backend=counter)
    params = detached([(5, 37), (7,)], device, dtype)
    got, wanted = run(params, 13, step, lr=0.01), run(params, 13, lr=0.01)
    assert counter.frame_count == 1
    for side in (got, wanted):
        side[0][:] = [p + state.pop("residual", 0) for p, state in zip(*side, strict=True)]
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-6)


def test_a_changing_float_lr_compiles_at_most_twice():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    step = torch.compile(functional.step, fullgraph=True, backend=counter)
    params = detached([(7,)])
    got = wanted = params, functional.init(params)
    for t in range(9):
        grads = gradients(params, t)
        got = step(got[0], grads, got[1], lr=0.1 / (t + 1))
        wanted = functional.step(wanted[0], grads, wanted[1], lr=0.1 / (t + 1))
    assert counter.frame_count <= 2
    torch.testing.assert_close(got, wanted)


def test_vmap_steps_an_ensemble_with_each_members_own_shape_and_lr(device):
    rates = torch.tensor([0.01, 0.1, 0.5], device=device)
    stacked = detached([(3, 4, 5), (3, 6)], device)  # a member's vector must not be centred
    got, _ = torch.func.vmap(lambda params, lr: run(params, 13, lr=lr), randomness="same")(
        stacked, rates
    )
    for i, lr in enumerate(rates.tolist()):
        member = [x[i].clone() for x in stacked]
        train(Ranger(member, lr=lr, compile=False), 13)
        torch.testing.assert_close([x[i] for x in got], member)


@pytest.mark.parametrize("sgd", [False, True])
def test_the_gradient_with_respect_to_lr_is_right_even_where_a_gradient_is_zero(device, sgd):
    start = detached([(3, 4), (4,)], device, torch.float64)
    mask = torch.tensor([1.0, 0.0, 1.0, 1.0], device=device)

    def loss(params):
        return (params[0] ** 4).sum() + ((params[1] * mask) ** 2).sum()

    def final_loss(lr):
        params, state = start, functional.init(start)
        for _ in range(12):
            grads = torch.func.grad(loss)(params)
            params, state = functional.step(params, grads, state, lr=lr, degenerated_to_sgd=sgd)
        return loss(params) + params[1].sum()

    lr = torch.tensor(0.01, dtype=torch.float64, device=device)
    numeric = (final_loss(lr + 1e-7) - final_loss(lr - 1e-7)) / 2e-7
    assert numeric.abs() > 0.1
    torch.testing.assert_close(torch.func.grad(final_loss)(lr), numeric, rtol=1e-6, atol=0)


def test_bad_input_is_named():
    params = detached([(3, 4)])
    state = functional.init(params)
    with pytest.raises(TypeError, match="learning_rate"):
        functional.step(params, params, state, learning_rate=1)
    with pytest.raises(ValueError, match="k must be"):
        functional.step(params, params, state, k=0)
    with pytest.raises(ValueError, match=r"gradient must be dense.*\(4,\)"):
        functional.step(params, [torch.ones(4)], state)
    with pytest.raises(ValueError, match="init"):
        functional.step([params[0].half()], params, state)
    with pytest.raises(ValueError, match="init"):
        functional.step(params, params, state, state_dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="int64"):
        functional.init(torch.arange(3))


def test_a_float_that_decays_inside_a_compiled_step_keeps_decaying():
    def run(wrap):
        group, params = {"lr": 0.1}, [torch.ones(8)]
        state = functional.init(params)

        @wrap
        def step(params, state):
            lr = group["lr"]
            group["lr"] *= 0.5
            return functional.step(params, [torch.ones(8)], state, lr=lr, degenerated_to_sgd=True)

        for _ in range(5):
            params, state = step(params, state)
        return params, group["lr"]

    torch.compiler.reset()
    torch.testing.assert_close(run(torch.compile(fullgraph=True)), run(lambda f: f))
