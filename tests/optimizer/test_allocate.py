"""Small buffers lie side by side, and still behave as separate tensors."""

import copy
import gc
import io
import pickle
from itertools import pairwise

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.functional import leaf
from ranger_compiled.ir import spec
from ranger_compiled.optimizer import allocate
from tests.training import assert_same, parameters, train

SHAPES = [(4, 8)] * 100


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
def test_the_buffers_are_those_of_the_pure_step(device, state_dtype):
    shapes = (), (0, 3), (300, 300), *[(5, 7)] * 100
    dtypes = torch.float32, torch.bfloat16, torch.float64, torch.complex64
    params = [x for dtype in dtypes for x in parameters(shapes, device, dtype)]
    (image,) = parameters([(2, 3, 4, 6)], device)
    params += image.to(memory_format=torch.channels_last), image[..., ::2], image.transpose(0, 3)
    states = allocate.states(spec.RANGER, params, [state_dtype] * len(params))
    for param, state in zip(params, states, strict=True):
        assert state.pop("step") == 0
        wanted = leaf.buffers(spec.RANGER, param, state_dtype)
        torch.testing.assert_close(state, wanted, rtol=0, atol=0, check_stride=True)
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in state.values())


@pytest.mark.parametrize("resumed", [False, True])
def test_small_buffers_are_adjacent(resumed):
    optimizer = train(Ranger(parameters(SHAPES), compile=True), 1)
    if resumed:
        optimizer.load_state_dict(optimizer.state_dict())
    starts = [state["exp_avg"].data_ptr() for state in optimizer.state.values()]
    assert {after - before for before, after in pairwise(starts)} == {4 * 8 * 4}


def test_a_buffer_is_saved_without_its_neighbours():
    def sizes(x):
        torch.save(x, file := io.BytesIO())
        return len(file.getvalue()), len(pickle.dumps(x))

    state, *_ = train(Ranger(parameters(SHAPES), compile=True), 1).state.values()
    assert sizes(state["exp_avg"]) == pytest.approx(sizes(state["exp_avg"].clone()), abs=16)


def test_a_buffer_outlives_its_optimizer():
    state, *_ = train(Ranger(parameters(SHAPES), compile=True), 7).state.values()
    wanted = copy.deepcopy(state)
    gc.collect()
    train(Ranger(parameters(SHAPES), compile=True), 3, start=7)  # would reuse the freed block
    torch.testing.assert_close(state, wanted, rtol=0, atol=0)


def test_a_buffer_may_move_to_shared_memory():
    optimizer = train(Ranger(parameters(SHAPES), compile=True), 7)
    for state in optimizer.state.values():
        state["exp_avg"].share_memory_()
    assert_same(train(optimizer, 6, start=7), train(Ranger(parameters(SHAPES), compile=True), 13))
