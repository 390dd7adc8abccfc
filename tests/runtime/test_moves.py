"""Weights that `p.data = ...` has moved keep their plan, unless it would go wrong there."""

import pytest
import torch

from ranger_compiled import Ranger
from tests.training import assert_same, parameters, params_of, snapshot, train


@pytest.fixture
def make(device, compile):
    return lambda: train(Ranger(parameters([(3, 4)] * 2, device), lr=0.1, compile=compile), 7)


def test_weights_replaced_before_each_step_need_no_new_plan(make):
    optimizer = make()
    plan, left = optimizer._engine.tracker.plan, []
    for t in range(7, 14):
        for param in params_of(optimizer)[t % 2 :]:
            left.append(param.data)
            param.data = param.data.clone()
            left[-1].fill_(7)
        train(optimizer, 1, start=t)
    assert optimizer._engine.tracker.plan is plan
    assert_same(optimizer, train(make(), 7, start=7))
    assert all((x == 7).all() for x in left)


def test_weights_that_move_away_and_back_are_stepped_in_each_place(make):
    optimizer = make()
    param, _ = params_of(optimizer)
    places = param.data, param.data.clone()
    for t in range(7, 11):
        param.data = places[t % 2].copy_(param.data)
        train(optimizer, 1, start=t)
    assert_same(optimizer, train(make(), 4, start=7))


def test_slow_weights_that_move_with_the_weights_are_refused(make):
    optimizer = make()
    param, _ = params_of(optimizer)
    optimizer.state[param]["slow_buffer"] = param.data = param.data.clone()
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()


@pytest.mark.cpp
def test_weights_moved_to_an_odd_address_are_stepped_there(compile):
    moved, wanted = (train(Ranger(parameters([(3, 4)]), compile=compile), 7) for _ in range(2))
    (param,) = params_of(moved)
    odd = torch.frombuffer(bytearray(param.nbytes + 1), dtype=param.dtype, offset=1)
    param.data = odd.view_as(param).copy_(param.data)
    assert_same(train(moved, 6, start=7), train(wanted, 6, start=7))


def test_weights_tied_in_mid_run_are_kept_out_of_the_kernels(make):
    optimizer = make()
    first, second = params_of(optimizer)
    second.data = first.data
    plan = train(optimizer, 1, start=7)._engine.tracker.plan
    assert (plan.eager, plan.batches) == ([0, 1], [])


@pytest.mark.parametrize("name", ["exp_avg", "slow_buffer"])
def test_weights_moved_onto_state_are_refused(make, name):
    optimizer = make()
    first, second = params_of(optimizer)
    first.data = optimizer.state[second][name]
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize(("offset", "left"), [(0, 0), (64, 0), (0, 16)])
def test_weights_moved_to_memory_that_has_shrunk_are_refused(make, offset, left):
    optimizer = make()
    first, second = params_of(optimizer)
    before = first.clone()
    second.data = second.new_zeros(offset + 12)[offset:].view(3, 4)
    second.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="param of parameter 1 of group 0 has been freed"):
        optimizer.step()
    assert torch.equal(first, before)
