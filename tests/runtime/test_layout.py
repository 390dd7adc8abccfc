"""However parameters are cut into tiles or gathered into packs, each element is stepped once."""

import pytest
import torch

from ranger_compiled import Ranger, functional
from ranger_compiled.kernels.variant import LONG_ROW
from tests.training import assert_same, gradients, parameters, params_of, snapshot, train

CUT = {
    "very tall": [(2**22 + 4099, 2)],
    "mixed widths": [(255, 64), (1, 3000), (4099, 9), (1025,), (319, 2), (3, 5), (2, 40000)],
    "long rows": [(16, LONG_ROW + 3), (15, LONG_ROW + 3)],
}


@pytest.mark.parametrize("name", CUT)
def test_cut_tensors_are_stepped_whole(device, name):
    pair = [
        Ranger(parameters(CUT[name], device), lr=0.1, compile=compile) for compile in (True, False)
    ]
    steps = 1 if name == "very tall" else 7
    assert_same(*(train(optimizer, steps) for optimizer in pair), tolerance=1e-6)


@pytest.mark.cpp
def test_a_long_constant_row_is_centred_to_zero():
    (param,) = parameters([(16, 3 * LONG_ROW + 5)])
    optimizer = Ranger([param], compile=True)
    param.grad = torch.full_like(param, 0.1)
    optimizer.step()
    assert "long rows" in optimizer.explain().kernels[0].variant
    assert not optimizer.state[param]["exp_avg"].any()


def test_the_rounding_noise_reaches_the_end_of_a_long_row():
    params = parameters([(16, 3 * LONG_ROW)])
    optimizer = Ranger(params, betas=(0, 0.999), state_dtype=torch.bfloat16, compile=True)
    params[0].grad = torch.tensor([1 + 2**-9, -1 - 2**-9]).repeat(16, 3 * LONG_ROW // 2)
    optimizer.step()
    end = optimizer.state[params[0]]["exp_avg"][:, -4096:].double().abs()
    assert end.unique().tolist() == [1, 1 + 2**-7]
    assert end.mean().item() == pytest.approx(1 + 2**-9, abs=2**-13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_packed_tensors_take_their_own_steps(device, dtype):
    shapes = [(130 + i, 90) for i in range(14)] + [(3, 5), (7,), (), (2, 3, 5), (4, 1), (6, 5)] * 2
    optimizer = Ranger(parameters(shapes, device, dtype), lr=0.1, compile=False)
    pure = [x.detach().clone() for x in params_of(optimizer)]
    state = functional.init(pure)
    for t in range(14):
        grads = [
            None if t in (3, 9) and i % 3 == 0 else x for i, x in enumerate(gradients(pure, t))
        ]
        for param, grad in zip(params_of(optimizer), grads, strict=True):
            param.grad = grad
        with torch.inference_mode(t == 0):
            optimizer.step()
        pure, state = functional.step(pure, grads, state, lr=0.1)
    assert len(optimizer._engine.tracker.plan.packs.packs) >= 2
    for got, param, wanted in zip(snapshot(optimizer), pure, state, strict=True):
        got["param"] = got["param"] + got.pop("residual", 0)
        wanted["param"] = param + wanted.pop("residual", 0)
        torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5, check_device=False)


def test_packs_share_one_set_of_buffers():
    groups = [{"params": parameters([(60 + i, 128)] * 8), "lr": 1 / (1 + i)} for i in range(20)]
    packs = train(Ranger(groups, compile=False), 1)._engine.tracker.plan.packs.packs
    storages = [
        x.untyped_storage() for pack in packs for x in (*pack._flat.values(), *pack._row_values)
    ]
    assert len(packs) == 20
    assert sum({x.data_ptr(): x.nbytes() for x in storages}.values()) < 4e6
