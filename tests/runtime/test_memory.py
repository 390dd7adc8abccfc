"""Memory that is shared, freed or missing."""

import itertools

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.runtime import memory
from tests.training import assert_same, parameters, params_of, set_gradients, snapshot, train


def test_spans_overlap_exactly_when_they_share_a_byte():
    spans = list(itertools.product(range(1, 5), range(4)))
    for chosen in itertools.product(spans, repeat=3):
        held = [set(range(start, start + extent)) for start, extent in chosen]
        wanted = {i for i, j in itertools.permutations(range(3), 2) if held[i] & held[j]}
        assert memory.overlapping(*zip(*chosen, strict=True)) == wanted, chosen


def test_a_tensor_with_gaps_reaches_to_its_last_element():
    assert memory.extent(torch.zeros(3, 8)[:, :5:2]) == 4 * (2 * 8 + 4 + 1)


@pytest.mark.parametrize("width", [4, 8], ids=["dense", "with gaps"])
def test_small_parameters_that_share_memory_each_take_their_step(device, compile, width):
    weights = torch.zeros(3, width, device=device)[:, :4]
    params = [weights.detach() for _ in range(3)]
    for param in params:
        param.grad = torch.ones_like(param)
    Ranger(params, lr=1, use_gc=False, degenerated_to_sgd=True, compile=compile).step()
    torch.testing.assert_close(weights, torch.full_like(weights, -3))


def test_tied_weights_are_not_taken_for_shared_state(device, compile):
    params = parameters([(3, 4)] * 2, device)
    params[1].data = params[0].data
    optimizer = train(Ranger(params, compile=compile), 1)
    optimizer.state[params[1]]["exp_avg_sq"] = optimizer.state[params[0]]["exp_avg_sq"]
    with pytest.raises(RuntimeError, match=r"exp_avg_sq of parameter 1 .* exp_avg_sq of"):
        optimizer.step()


def test_weights_that_are_untied_go_back_to_the_kernels(device):
    first, second = params = parameters([(3, 4)] * 2, device)
    second.data = first.data
    optimizer = train(Ranger(params, compile=True), 2)
    assert optimizer._engine.tracker.plan.eager == [0, 1]
    second.data = first.data.clone()
    assert not train(optimizer, 1)._engine.tracker.plan.eager


def test_an_empty_slice_past_the_end_of_its_memory_is_not_freed(device, compile):
    empty = torch.zeros(2, 3, device=device)[2:, 3:]
    optimizer = train(Ranger([empty], compile=compile), 2)
    assert optimizer.state[empty]["step"] == 2


@pytest.mark.parametrize("name", ["param", "grad"])
def test_memory_that_ends_inside_a_new_leafs_tensor_is_refused(device, compile, name):
    (param,) = parameters([(3, 4)], device)
    optimizer = Ranger([param], compile=compile)
    set_gradients(optimizer, 0)
    x = {"param": param, "grad": param.grad}[name]
    x.data = x.new_zeros(24)[12:].view(3, 4)
    x.untyped_storage().resize_(23 * 4)
    with pytest.raises(RuntimeError, match=f"{name} of parameter 0 of group 0 has been freed"):
        optimizer.step()


def test_state_freed_while_its_leaf_had_no_gradient_is_refused(device, compile):
    optimizer = train(Ranger(parameters([(3, 4)] * 2, device), compile=compile), 2)
    last = params_of(optimizer)[1]
    state = optimizer.state[last]
    state["exp_avg"] = state["exp_avg"].clone()
    train(optimizer, 1)
    last.grad = None
    optimizer.step()
    state["exp_avg"].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="exp_avg of parameter 1 of group 0 has been freed"):
        train(optimizer, 1)


def test_tensors_that_stay_where_they_are_are_not_checked_again(device, compile, monkeypatch):
    optimizer = train(Ranger(parameters([(3, 4)] * 2, device), compile=compile), 2)
    state = optimizer.state[params_of(optimizer)[1]]
    state["exp_avg"] = state["exp_avg"].t().contiguous().t()  # a kernel steps a copy of this
    train(optimizer, 1)
    checked = []
    monkeypatch.setattr(memory, "is_freed", checked.append)
    params_of(optimizer)[0].grad = None
    optimizer.step()
    train(optimizer, 5)
    assert not checked


def test_an_expanded_buffer_is_refused(device, compile):
    optimizer = train(Ranger(parameters([(3, 4)], device), compile=compile), 7)
    (state,) = optimizer.state.values()
    state["exp_avg"] = state["exp_avg"][0].expand(3, 4)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="exp_avg of parameter 0 of group 0 is expanded"):
        optimizer.step()
    assert_same(optimizer, before)
