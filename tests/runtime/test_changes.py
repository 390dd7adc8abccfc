"""What the engine learnt in earlier steps never outlives the thing that it describes."""

import copy
import itertools

import pytest
import torch
from torch import Tensor

from ranger_compiled import Ranger
from ranger_compiled.runtime.catalogue import Catalogue
from tests.training import assert_same, parameters, params_of, set_gradients, snapshot, train

BF16 = torch.bfloat16


def transposed(x):
    return x.t().contiguous().t()


def step_only(optimizer, *places, t=0):
    set_gradients(optimizer, t)
    for i, param in enumerate(params_of(optimizer)):
        if i not in places:
            param.grad = None
    optimizer.step()


@pytest.fixture
def make(device, compile):
    def make(shapes=((3, 4), (3, 4)), dtype=torch.float32, **options):
        return Ranger(parameters(shapes, device, dtype), lr=0.1, compile=compile, **options)

    return make


def test_parameters_that_take_turns_each_keep_their_own_description(make, monkeypatch):
    shapes = [(3, 4), (5, 2), (6, 3)]
    optimizer, wanted = train(make(shapes), 1), train(make(shapes), 7)
    monkeypatch.delattr(Catalogue, "describe")
    for t, i in itertools.product(range(1, 7), range(3)):
        step_only(optimizer, i, t=t)
    assert_same(optimizer, wanted, tolerance=1e-6)


def test_a_parameter_moved_to_another_group_takes_its_flags(device, compile):
    params = parameters([(3, 4)] * 3, device)
    groups = [{"params": params[:2]}, {"params": params[2:], "use_gc": False}]
    optimizer = train(Ranger(groups, compile=compile), 7)
    first, second = optimizer.param_groups
    second["params"].insert(0, first["params"].pop())
    fresh = copy.deepcopy(optimizer)
    assert_same(train(optimizer, 2, start=7), train(fresh, 2, start=7))


def test_a_step_refused_for_other_leaves_spoils_no_later_one(make):
    optimizer, wanted = (train(make([(3, 4), (5, 2)]), 7) for _ in range(2))
    last = params_of(optimizer)[1]
    params_of(optimizer)[0].grad, last.grad = None, last.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same(train(optimizer, 6, start=7), train(wanted, 6, start=7))


@pytest.mark.parametrize("steps", [7, 8])
def test_shared_state_is_refused_at_every_try(make, steps):
    optimizer = train(make(), steps)
    first, second = optimizer.state.values()
    second["exp_avg"] = first["exp_avg"]
    for _ in range(3):
        with pytest.raises(RuntimeError, match="shares memory"):
            optimizer.step()


def test_shared_state_is_refused_once_its_owners_step_together(make):
    optimizer = train(make(), 1)
    first, second = optimizer.state.values()
    second["exp_avg"] = first["exp_avg"]
    step_only(optimizer, 0), step_only(optimizer, 1)
    with pytest.raises(RuntimeError, match="shares memory"):
        step_only(optimizer, 0, 1)


def test_a_buffer_that_is_copied_for_the_step_is_so_among_any_live_leaves(make):
    optimizer, wanted = (train(make(), 7) for _ in range(2))
    state = optimizer.state[params_of(optimizer)[1]]
    state["exp_avg"] = transposed(state["exp_avg"])
    for t, places in enumerate([(0, 1), (1,), (0,), (0, 1)]):
        step_only(optimizer, *places, t=t), step_only(wanted, *places, t=t)
    assert_same(optimizer, wanted, tolerance=1e-6)


def test_a_buffer_that_was_copied_for_one_step_is_not_looked_for_in_that_copy(make):
    optimizer, wanted = (train(make(k=50), 7) for _ in range(2))
    state = optimizer.state[params_of(optimizer)[1]]
    moment = state["exp_avg"]
    for t in range(7, 13):
        other = moment.view(4, 3).t() if t % 3 else moment  # the same address, either way
        state["exp_avg"] = other.copy_(state["exp_avg"].clone())
        assert_same(train(optimizer, 1, start=t), train(wanted, 1, start=t), tolerance=1e-6)
    state["exp_avg"] = moment.copy_(state["exp_avg"].clone())
    assert not train(optimizer, 1)._engine.tracker.staging


@pytest.mark.parametrize("form", [transposed, lambda x: torch._neg_view(-x)], ids=["t", "negated"])
def test_a_gradient_may_change_its_form_back_and_forth(make, form):
    optimizer, wanted = (train(make(), 7) for _ in range(2))
    param = params_of(optimizer)[1]
    for t, is_odd in enumerate([True, False, True, True, True, False]):
        set_gradients(optimizer, t)
        param.grad = form(param.grad) if is_odd else param.grad
        optimizer.step()
        assert_same(optimizer, train(wanted, 1, start=t), tolerance=1e-6)


def test_slow_weights_that_come_back_in_an_old_layout_are_noticed(make):
    optimizer, wanted = (train(make(k=4), 1) for _ in range(2))
    param = params_of(optimizer)[1]
    state = optimizer.state[param]
    state["slow_buffer"] = transposed(state["slow_buffer"])
    train(optimizer, 12, start=1)
    # The new gradient has the leaf described again, on a step that does not look at slow weights.
    for t, form in enumerate([Tensor.contiguous, transposed, transposed], start=13):
        set_gradients(optimizer, t)
        param.grad, state["slow_buffer"] = transposed(param.grad), form(state["slow_buffer"])
        optimizer.step()
    assert_same(optimizer, train(wanted, 15, start=1), tolerance=1e-6)


def test_weights_made_wide_lose_their_residual(make):
    optimizer = train(make([(3, 4)], BF16), 7)
    (param,) = params_of(optimizer)
    optimizer.zero_grad()
    param.data = param.data.float()
    assert "residual" not in train(optimizer, 1).state[param]


def test_a_refused_step_adds_no_residual(make):
    optimizer = train(make(), 7)
    first, last = params_of(optimizer)
    optimizer.zero_grad()
    first.data = first.data.to(BF16)
    set_gradients(optimizer, 7)
    last.grad = last.grad.to_sparse()
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same(optimizer, before)


def test_the_count_of_a_leaf_that_rejoins_last_is_checked(make):
    optimizer = train(make(), 2)
    step_only(optimizer, 0)
    optimizer.state[params_of(optimizer)[1]]["step"] = -1
    with pytest.raises(ValueError, match="whole number"):
        step_only(optimizer, 0, 1)


def test_packs_are_made_again_when_their_leaves_counts_part(device):
    optimizer = train(Ranger(parameters([(3, 4)] * 4, device), lr=0.1, compile=False), 7)
    optimizer.state[params_of(optimizer)[2]]["step"] = 11
    fresh = copy.deepcopy(optimizer)
    assert_same(train(optimizer, 2, start=7), train(fresh, 2, start=7))


def test_options_that_disagree_are_refused_at_every_try(make):
    optimizer = train(make(), 7)
    optimizer.param_groups[0]["betas"] = 0.9, 0.5
    for _ in range(2):
        with pytest.raises(ValueError, match="no step would be taken"):
            optimizer.step()


def test_a_change_that_was_refused_and_taken_back_leaves_no_trace(make):
    optimizer = train(make(), 7)
    (group,) = optimizer.param_groups
    before = dict(group)
    group.update(lr=5.0, k=0)
    with pytest.raises(ValueError, match="k must"):
        optimizer.step()
    group.update(before, eps=before["eps"] * 1)  # equal, but another object
    assert_same(train(optimizer, 2, start=7), train(make(), 9))


def test_centralization_turned_on_for_flattened_weights_is_refused(make):
    optimizer = make([(12,)], use_gc=False)
    params_of(optimizer)[0]._fsdp_flattened = True
    train(optimizer, 2).param_groups[0]["use_gc"] = True
    with pytest.raises(ValueError, match="flattens parameters"):
        optimizer.step()
