import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.functional import precision
from tests.training import assert_same, parameters, train

BF16 = torch.bfloat16


def constant_run(start, grad, steps, dtype, device, **options):
    param = torch.full((4096,), start, device=device, dtype=dtype)
    optimizer = Ranger([param], **options)
    param.grad = torch.full_like(param, grad)
    for _ in range(steps):
        optimizer.step()
    return param, optimizer


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_splitting_loses_nothing_and_keeps_what_is_representable(dtype):
    x = torch.randn(10**6) * torch.logspace(-12, 3, 10**6)
    x = torch.cat([x, 2 - torch.arange(600) * 2.0**-23])  # just under a power of two
    low, residual = precision.split(x, dtype)
    assert torch.equal(precision.join(low, residual), x)
    assert torch.equal(low, x.to(dtype))
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    torch.testing.assert_close(
        precision.split(every.float(), dtype)[0], every, rtol=0, atol=0, equal_nan=True
    )


ROUNDINGS = precision.round_stochastically, precision.round_differentiably


@pytest.mark.parametrize("rounded", ROUNDINGS)
def test_stochastic_rounding_is_unbiased_and_keeps_what_is_representable(rounded):
    noise = precision.noise(torch.arange(precision.NOISE_PERIOD))
    x = torch.randn(200, 1) * torch.logspace(-20, 20, 200)[:, None]
    x = torch.cat([x, 1 + torch.arange(-99, 99)[:, None] * 2.0**-22])  # around a power of two
    mean = rounded(x, noise).double().mean(1, keepdim=True)
    torch.testing.assert_close(mean, x.double(), rtol=2e-7, atol=0)
    exact = torch.cat([x.to(BF16), torch.tensor([[1.0], [-0.5], [0.0]], dtype=BF16)])
    assert (rounded(exact.float(), noise) == exact).all()


@pytest.mark.parametrize("rounded", ROUNDINGS)
def test_rounding_neither_makes_nor_loses_a_nan(rounded):
    tops = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = (tops[:, None] + torch.tensor([0, 1, 2**15, 2**16 - 1]).int()).view(torch.float32)
    for noise in precision.noise(torch.arange(precision.NOISE_PERIOD)).aminmax():
        assert torch.equal(rounded(x, noise).isnan(), x.isnan())


def test_noise_keys_are_uniform_and_uncorrelated():
    keys = precision.noise_key(torch.arange(1, 50001), 0)
    assert keys[:3].tolist() == [precision.noise_key(t, 0) for t in (1, 2, 3)]
    noise = precision.noise(keys) / 2**16 - 0.5
    assert abs(noise.mean()) < 0.005
    assert abs(noise.std() - 12**-0.5) < 0.005
    assert all(abs((noise[lag:] * noise[:-lag]).mean()) < 0.002 for lag in (1, 2, 6))


@pytest.mark.parametrize("start", [0.02, 1.0])
@pytest.mark.parametrize("state_dtype", [None, BF16])
def test_bf16_weights_follow_the_float32_run(device, compile, start, state_dtype):
    start = torch.tensor(start, dtype=BF16).item()
    options = {"device": device, "lr": 1e-4, "compile": compile}
    wide, _ = constant_run(start, 0.5, 2000, torch.float32, **options)
    low, _ = constant_run(start, 0.5, 2000, BF16, state_dtype=state_dtype, **options)
    moved = start - wide.mean().item()
    assert moved > 0.03
    assert start - low.float().mean().item() == pytest.approx(moved, rel=0.04)


@pytest.mark.parametrize("state_dtype", [None, BF16])
def test_v_keeps_decaying_in_bf16(device, compile, state_dtype):
    param, optimizer = constant_run(
        1.0, 0.5, 10, BF16, device, compile=compile, state_dtype=state_dtype
    )
    before = optimizer.state[param]["exp_avg_sq"].float().mean()
    param.grad.zero_()
    for _ in range(2000):
        optimizer.step()
    after = optimizer.state[param]["exp_avg_sq"].float().mean()
    assert (after / before).item() == pytest.approx(0.135, abs=0.002)


@pytest.mark.parametrize("grad", [1e-3, 1e3])
def test_fp16_gradients_neither_underflow_nor_overflow(device, compile, grad):
    wide, _ = constant_run(0.0, grad, 60, torch.float32, device, compile=compile)
    low, _ = constant_run(0.0, grad, 60, torch.float16, device, compile=compile)
    torch.testing.assert_close(low.float(), wide, rtol=2e-3, atol=0)


def test_weights_that_the_user_overwrites_lose_their_residual(device, compile):
    params = parameters([(64,)], device, BF16)
    optimizer = train(Ranger(params, lr=0.1, k=100, compile=compile), 8)
    assert optimizer.state[params[0]]["residual"].any()
    params[0].data.zero_()
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, 1)
    assert not params[0].any()


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 6), (torch.float32, 8)])
def test_bf16_state_is_small_and_depends_on_its_own_seed_alone(device, compile, dtype, size):
    def run(seed):
        torch.seed()
        params = parameters([(5, 37)], device, dtype)
        return train(Ranger(params, state_dtype=BF16, seed=seed, compile=compile), 13)

    first = run(1)
    (state,) = first.state.values()
    assert sum(x.itemsize for x in state.values() if torch.is_tensor(x)) == size
    assert_same(first, run(1))
    assert not torch.equal(state["exp_avg"], next(iter(run(2).state.values()))["exp_avg"])
