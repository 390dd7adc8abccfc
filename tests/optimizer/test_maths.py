"""Right values, against outside oracles and on inputs that break other Rangers."""

import pytest
import pytorch_optimizer
import torch

from ranger_compiled import Ranger
from tests.training import SHAPES, assert_same, gradients, parameters, params_of, snapshot, train

F64 = torch.float64


def assert_matches(ours, oracle):
    for mine, theirs in zip(snapshot(train(ours, 120)), snapshot(train(oracle, 120)), strict=True):
        theirs.pop("step", None)
        torch.testing.assert_close(
            {name: mine[name] for name in theirs}, theirs, rtol=0, atol=1e-10
        )


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
@pytest.mark.parametrize("decouple", [True, False])
def test_it_reduces_to_torchs_radam(device, compile, decouple, dtype):
    shared = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 1e-5, "weight_decay": 0.1}
    radam = {"use_gc": False, "alpha": 1, "degenerated_to_sgd": True, "weight_decouple": decouple}
    assert_matches(
        Ranger(parameters(device=device, dtype=dtype), compile=compile, **radam, **shared),
        torch.optim.RAdam(parameters(dtype=dtype), decoupled_weight_decay=decouple, **shared),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "maximize": True, "k": 5, "alpha": 0.8},
        {"weight_decay": 0.01, "fixed_decay": True, "gc_conv_only": True},
        {"weight_decay": 0.1, "weight_decouple": False, "n_sma_threshold": 9, "k": 1},
    ],
)
def test_it_matches_pytorch_optimizer(device, compile, options):
    options = {"lr": 0.05, "degenerated_to_sgd": True, **options}
    shapes = (*SHAPES, (2, 3, 4), (5, 2), (130, 131))  # the last is large enough for threads
    assert_matches(
        Ranger(parameters(shapes, device, F64), compile=compile, **options),
        pytorch_optimizer.Ranger(parameters(shapes, dtype=F64), **options),
    )


@pytest.mark.parametrize("betas", [(0.95, 0.999), (0.9, 0.9999)])
def test_the_first_move_is_downhill_at_step_six(device, compile, betas):
    p = torch.ones((), device=device, requires_grad=True)
    optimizer, path = Ranger([p], lr=0.1, betas=betas, compile=compile), []
    for _ in range(6):
        optimizer.zero_grad()
        (p**2).backward()
        optimizer.step()
        path.append(p.item())
    assert path[:5] == [1] * 5
    assert path[5] < 1


def test_groups_are_the_same_as_separate_optimizers(device, compile):
    groups = {"lr": 0.1}, {"lr": 0.3, "betas": [0.5, 0.9], "k": 4, "alpha": 0.2, "use_gc": False}
    together = Ranger([{"params": parameters(device=device), **x} for x in groups], compile=compile)
    apart = [
        snapshot(train(Ranger(parameters(device=device), compile=compile, **x), 13)) for x in groups
    ]
    assert_same(train(together, 13), apart[0] + apart[1], tolerance=0 if compile else 1e-6)


@pytest.mark.parametrize(("shape", "grad"), [((8, 1), 1.0), ((8, 1, 1, 1), 1.0), ((3,), 1 + 1j)])
def test_rows_of_one_element_and_complex_vectors_train(device, compile, shape, grad):
    grad = torch.full(shape, grad, device=device)
    p, plain = torch.zeros_like(grad), torch.zeros(1, device=device)
    p.grad, plain.grad = grad, torch.ones_like(plain)
    optimizer = Ranger([p, plain], compile=compile)
    for _ in range(12):
        optimizer.step()
    assert plain < 0
    torch.testing.assert_close(p, grad * plain, rtol=1e-6, atol=0)


@pytest.mark.parametrize("steps", [range(1, 40, 2), range(3001, 3014)], ids=["odd", "late"])
def test_a_rare_gradient_gets_its_own_count(device, compile, steps):
    busy, rare = params = parameters([(3,), (5, 37)], device)
    optimizer = Ranger(params, lr=0.1, weight_decay=0.1, compile=compile)
    busy.grad = torch.ones_like(busy)
    for t in range(1, steps.stop):
        rare.grad = gradients([rare], steps.index(t))[0] if t in steps else None
        optimizer.step()
    alone = Ranger(
        parameters([(3,), (5, 37)], device)[1:], lr=0.1, weight_decay=0.1, compile=compile
    )
    assert_same(snapshot(optimizer)[1:], train(alone, len(steps)))


@pytest.mark.parametrize(("lr", "scale"), [(0, 1), (0.1, 0)])
def test_zero_lr_or_zero_gradients_move_nothing(device, compile, lr, scale):
    shapes = (5, 37), (), (0,), (0, 3), (3, 0)
    params = parameters(shapes, device)
    optimizer = Ranger(params, lr=lr, compile=compile)
    train(optimizer, 13, step=lambda: ([p.grad.mul_(scale) for p in params], optimizer.step()))
    torch.testing.assert_close(params, parameters(shapes, device), rtol=0, atol=0)
    assert all(x.isfinite().all() for state in snapshot(optimizer) for x in state.values())


def test_beta1_of_zero(device, compile):
    options = {"betas": (0.0, 0.999), "degenerated_to_sgd": True}
    ours = Ranger(parameters(device=device, dtype=F64), compile=compile, **options)
    assert_matches(ours, pytorch_optimizer.Ranger(parameters(dtype=F64), **options))


@pytest.mark.parametrize("threshold", [4, 5])
def test_a_variance_that_is_never_tractable_gives_momentum_sgd(device, compile, threshold):
    options = {
        "betas": (0.9, 0.6),
        "n_sma_threshold": threshold,
        "degenerated_to_sgd": True,
        "alpha": 1,
    }
    (p,) = params_of(
        train(Ranger(parameters([(7,)], device, F64), compile=compile, **options), 200)
    )
    wanted, m = parameters([(7,)], device, F64)[0], 0
    for t in range(200):
        m = 0.9 * m + 0.1 * gradients([p], t)[0]
        wanted = wanted - 1e-3 * m / (1 - 0.9 ** (t + 1))
    torch.testing.assert_close(p, wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_constant_gradient_is_centred_to_exactly_zero(device, compile, transposed):
    p = torch.ones(41, 3, device=device).t() if transposed else torch.ones(3, 41, device=device)
    p.grad = torch.full_like(p, 1000.0)
    optimizer = Ranger([p], compile=compile)
    for _ in range(13):
        optimizer.step()
    assert (p == 1).all()


def test_the_count_is_exact_beyond_float32(device, compile):
    optimizer = train(Ranger(parameters([(3,)], device), compile=compile), 1)
    (state,) = optimizer.state.values()
    state["step"] = 2**24
    train(optimizer, 3)
    assert state["step"] == 2**24 + 3


def test_full_decay_zeroes_the_weights(device, compile):
    optimizer = train(Ranger(parameters(device=device), lr=1, weight_decay=1, compile=compile), 2)
    assert not any(param.any() for param in params_of(optimizer))
