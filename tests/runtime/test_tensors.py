"""The engine steps the tensors that are there now, or refuses before it writes."""

import numpy as np
import pytest
import torch

from ranger_compiled import Ranger, options
from ranger_compiled.ir import spec
from ranger_compiled.runtime import cohorts, layout
from tests.training import assert_same, parameters, params_of, set_gradients, snapshot, train


@pytest.fixture
def make(device, compile):
    return lambda *shapes, **more: Ranger(
        parameters(*shapes, device=device), lr=0.1, compile=compile, **more
    )


@pytest.fixture
def described(monkeypatch):
    """The shapes of the leaves that have been laid out in full."""
    shapes, describe = [], layout.describe
    monkeypatch.setattr(layout, "describe", lambda *x: shapes.append(x[1].shape) or describe(*x))
    return shapes


def test_only_the_leaf_that_changed_is_described_again(make, described):
    optimizer = train(make([(3, 4), (5, 2), (7,)]), 7)
    plan, second = optimizer._engine.tracker.plan, params_of(optimizer)[1]
    described.clear()
    optimizer.state[second]["exp_avg"] = optimizer.state[second]["exp_avg"].clone()
    train(optimizer, 1, start=7)
    assert not described
    set_gradients(optimizer, 8)
    second.grad = second.grad.t().contiguous().t()
    optimizer.step()
    assert described == [(5, 2)]
    assert_same(
        train(optimizer, 4, start=9), train(make([(3, 4), (5, 2), (7,)]), 13), tolerance=1e-6
    )
    assert optimizer._engine.tracker.plan is plan


def test_a_first_gradient_touches_no_other_leaf(make, described):
    optimizer = make([(3, 4)] * 9)
    params = params_of(optimizer)
    for i, param in enumerate(params):
        optimizer.zero_grad()
        param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.state[param]["exp_avg"] = f"left alone while {i} has no gradient"
    assert described == [(3, 4)]


def test_a_load_describes_no_leaf_again(make, described):
    optimizer = train(make(), 7)
    described.clear()
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, 6, start=7)
    assert not described
    assert_same(optimizer, train(make(), 13))


def test_an_expanded_gradient_is_the_same_as_a_contiguous_one(make):
    pair = make([(4, 6)]), make([(4, 6)])
    for t in range(8):
        for optimizer, form in zip(pair, (torch.clone, lambda x: x), strict=True):
            (param,) = params_of(optimizer)
            param.grad = form(torch.arange(6.0, device=param.device).mul(t + 1).expand(4, 6))
            optimizer.step()
    assert_same(*pair)


def test_lazily_conjugated_and_shared_gradients_are_read_as_they_appear(device, compile):
    def run(form):
        params = parameters([(3, 4), (3, 4)], device, torch.complex64)
        optimizer = Ranger(params, compile=compile)
        params[0].grad = params[1].grad = form(params[0].detach().clone().conj())
        for _ in range(7):
            optimizer.step()
        return optimizer

    assert_same(run(lambda x: x), run(torch.resolve_conj), tolerance=1e-6)


@pytest.mark.parametrize("steps", [0, 7])
def test_a_sparse_gradient_is_refused_and_nothing_moves(make, steps):
    optimizer = train(make([(3, 4), (5, 2)], degenerated_to_sgd=True), steps)
    before = snapshot(optimizer)
    set_gradients(optimizer, 0)
    last = params_of(optimizer)[-1]
    last.grad = last.grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"sparse.*parameter 1 of group 0"):
        optimizer.step()
    assert_same(optimizer, before)


def test_weights_loaded_before_the_first_step_are_the_first_slow_weights(make):
    optimizer = make([(3, 4)])
    optimizer.state_dict()
    (param,) = params_of(optimizer)
    param.data.fill_(7)
    train(optimizer, 1)
    assert (optimizer.state[param]["slow_buffer"] == 7).all()


@pytest.mark.parametrize("name", ["exp_avg", "slow_buffer"])
@pytest.mark.parametrize("how", ["data", "entry", "entry's data", "dict", "transposed entry"])
def test_replaced_tensors_are_the_ones_stepped(make, how, name):
    optimizer = train(make([(3, 4)]), 7)
    (param,) = params_of(optimizer)
    state = optimizer.state[param]
    old = param.data if how == "data" else state[name].data
    kept = old.clone()
    if how == "data":
        param.data = old.clone()
    elif how == "entry's data":
        state[name].data = old.clone()
    elif how == "dict":
        optimizer.state[param] = {**state, name: old.clone(), "step": 7.0}
    else:
        state[name] = old.clone() if how == "entry" else old.t().contiguous().t()
    assert_same(train(optimizer, 6, start=7), train(make([(3, 4)]), 13))
    assert torch.equal(old, kept)


@pytest.mark.parametrize("name", ["param", "grad", "exp_avg"])
def test_a_tensor_that_changed_shape_is_refused(make, name):
    optimizer = train(make([(3, 4), (5, 2)]), 7)
    first, param = params_of(optimizer)
    before = first.clone()
    {"param": param, "grad": param.grad, **optimizer.state[param]}[name].data = param.new_ones(2, 2)
    with pytest.raises((ValueError, RuntimeError), match=r"parameter 1 of group 0 is .*\(2, 2\)"):
        optimizer.step()
    assert torch.equal(first, before)


def test_bad_slow_weights_are_refused_before_the_step_that_would_use_them(make):
    optimizer = train(make([(3, 4)]), 11)
    (state,) = optimizer.state.values()
    state["slow_buffer"] = state["slow_buffer"][:2]
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(ValueError, match="slow_buffer"):
            optimizer.step()
    assert_same(optimizer, before)


def with_the_last_a_step_ahead(make):
    """Return an optimizer of eight parameters, of which the last alone syncs at the next step."""
    optimizer = train(make([(3, 4)] * 8), 10)
    set_gradients(optimizer, 10)
    for param in params_of(optimizer)[:-1]:
        param.grad = None
    optimizer.step()
    set_gradients(optimizer, 11)
    return optimizer, optimizer.state[params_of(optimizer)[-1]]


@pytest.mark.parametrize("form", [torch.clone, lambda x: x.t().contiguous().t()])
def test_a_parameter_that_syncs_alone_uses_its_replaced_slow_weights(make, form):
    (optimizer, state), (wanted, _) = (with_the_last_a_step_ahead(make) for _ in range(2))
    old, state["slow_buffer"] = state["slow_buffer"], form(state["slow_buffer"])
    old.fill_(torch.nan)
    assert_same(train(optimizer, 2, start=11), train(wanted, 2, start=11))


@pytest.mark.parametrize(
    "change",
    [lambda x: x.pop("slow_buffer"), lambda x: x.update(slow_buffer=x["slow_buffer"][:2])],
)
def test_a_parameter_that_syncs_alone_has_bad_slow_weights_refused(make, change):
    optimizer, state = with_the_last_a_step_ahead(make)
    change(state)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="slow_buffer"):
        optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize(
    "form",
    [
        lambda i, x: x,
        lambda i, x: x.bfloat16() if i % 2 else x,
        lambda i, x: x.to(memory_format=torch.channels_last),
        lambda i, x: x.new_zeros(1 + x.numel())[1:].view_as(x).copy_(x),
    ],
    ids=["plain", "mixed dtypes", "channels_last", "unaligned"],
)
def test_gradients_that_come_and_go_describe_no_leaf_again(device, compile, form, described):
    params = [form(i, x.detach()) for i, x in enumerate(parameters([(4, 3, 2, 2)] * 5, device))]
    optimizer = Ranger(params, compile=compile)
    for t in range(14):
        for i, param in enumerate(params):
            param.grad = None if t and (t + i) % 3 == 0 else param.clone()
        optimizer.step()
        if t == 0:
            assert described
            described.clear()
    assert not described


def test_views_of_a_flat_gradient_that_come_and_go_describe_no_leaf_again(compile, described):
    sizes = [5, 7, 3, 9, 6, 2]
    params = parameters([(size,) for size in sizes])
    optimizer = Ranger(params, compile=compile)
    for t in range(8):
        for i, (param, grad) in enumerate(zip(params, torch.ones(32).split(sizes), strict=True)):
            param.grad = None if t and (t + i) % 3 == 0 else grad
        optimizer.step()
        if t == 0:
            assert described
            described.clear()
    assert not described


@pytest.mark.cpp
def test_a_gradient_that_moves_to_an_odd_address_is_read_there(compile):
    moved, wanted = (train(Ranger(parameters([(3, 4)]), compile=compile), 7) for _ in range(2))
    (param,) = params_of(moved)
    odd = torch.frombuffer(bytearray(param.nbytes + 1), dtype=param.dtype, offset=1)
    param.grad = odd.view_as(param).copy_(param.grad)
    moved.step(), wanted.step()
    assert_same(moved, wanted)


@pytest.mark.parametrize("offset", [0, 64])
def test_a_gradient_whose_memory_was_freed_is_refused(make, offset):
    optimizer = train(make([(3, 4)]), 2)
    (param,) = params_of(optimizer)
    param.grad = param.new_ones(offset + 12)[offset:].view(3, 4)
    optimizer.step()
    param.grad.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        optimizer.step()


def test_state_that_two_parameters_share_is_refused(make):
    optimizer = train(make([(3, 4), (3, 4)]), 7)
    first, second = params_of(optimizer)
    optimizer.state[second] = {**optimizer.state[first]}
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 1 .* shares memory with .* parameter 0"):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_refused_step_does_not_round_the_state(make):
    optimizer = train(make(), 7)
    before = snapshot(optimizer)
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    param = params_of(optimizer)[2]
    param.grad = param.grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_same(optimizer, before)


def test_weights_made_in_inference_mode_step_only_in_it(device, compile):
    with torch.inference_mode():
        params = [torch.ones(4, 4, device=device), torch.ones(4, 8, device=device)[:, ::2]]
        optimizer = train(Ranger(params, compile=compile), 7)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="parameter 0 of group 0 was made in inference mode"):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_step_is_usual_unless_a_live_leaf_begins_or_syncs():
    def is_usual(*counts):
        settings = [options.parse(spec.RANGER, {})]
        return cohorts.Scheduler(spec.RANGER).cohorts([*counts], [0] * len(counts), settings).usual

    assert [is_usual(count) for count in (0, 1, 16, 17)] == [False, True, True, False]
    assert [is_usual(3, count) for count in (0, 1, 16, 17)] == [False, True, True, False]


@pytest.mark.parametrize(("offset", "left"), [(64, 0), (0, 16)])
def test_state_in_a_buffer_that_has_shrunk_is_refused(make, offset, left):
    optimizer = train(make([(3, 4)]), 7)
    (state,) = optimizer.state.values()
    state["exp_avg"] = state["exp_avg"].new_zeros(offset + 12)[offset:].view(3, 4)
    train(optimizer, 1)
    state["exp_avg"].untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="freed"):
        optimizer.step()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"step": -5}, "whole number"),
        (lambda p: {"step": torch.tensor([7, 7])}, "whole number"),
        (lambda p: {"exp_avg": p.data}, "shares memory"),
    ],
)
def test_state_that_makes_no_sense_is_refused(make, change, message):
    optimizer = train(make(), 7)
    param = params_of(optimizer)[1]
    optimizer.state[param].update(change(param))
    before = snapshot(optimizer)
    with pytest.raises((ValueError, RuntimeError), match=message):
        optimizer.step()
    assert_same(optimizer, before)


@pytest.mark.parametrize("kind", [float, np.int64])
@pytest.mark.parametrize("count", [7, 10])
@pytest.mark.parametrize("place", [0, 1])
def test_a_count_of_another_type_becomes_an_int(make, place, count, kind):
    def run(kind):
        optimizer = make()
        optimizer.add_param_group({"params": params_of(make([(3,)])), "lr": 0.5})
        train(optimizer, 7).state[params_of(optimizer)[place]]["step"] = kind(count)
        return train(optimizer, 6, start=7)

    optimizer = run(kind)
    assert_same(optimizer, run(int))
    assert optimizer.state[params_of(optimizer)[place]]["step"] == count + 6
    assert {type(state["step"]) for state in optimizer.state.values()} == {int}


def test_state_copied_in_inference_mode_trains(make):
    optimizer = train(make(), 7)
    with torch.inference_mode():
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].clone()
    assert_same(train(optimizer, 6, start=7), train(make(), 13))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-5), (torch.bfloat16, 1e-2)])
def test_training_goes_on_after_the_model_changes_dtype(make, dtype, tolerance):
    optimizer = train(make([(3, 4)]), 7)
    (param,) = params_of(optimizer)
    optimizer.zero_grad()
    param.data = param.data.to(dtype)
    train(optimizer, 20, start=7)
    (wanted,) = params_of(train(make([(3, 4)]), 27))
    torch.testing.assert_close(param.float(), wanted, rtol=tolerance, atol=tolerance)


def test_a_step_between_forward_and_backward_is_noticed_by_autograd(make):
    optimizer = train(make([(3, 4)]), 7)
    loss = params_of(optimizer)[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_that_share_memory_both_take_their_step(device, compile):
    weights = torch.zeros(200, 300, device=device)
    params = [weights, weights.view(200, 300)]
    for param in params:
        param.grad = torch.ones_like(param)
    Ranger(params, lr=1, use_gc=False, degenerated_to_sgd=True, compile=compile).step()
    torch.testing.assert_close(weights, torch.full_like(weights, -2))


def test_mixed_dtypes_share_an_optimizer(device, compile):
    def some():
        return [
            parameters([(5, 37)], device, x)[0]
            for x in (torch.float32, torch.bfloat16, torch.float64)
        ]

    apart = [snapshot(train(Ranger([x], compile=compile), 13))[0] for x in some()]
    assert_same(train(Ranger(some(), compile=compile), 13), apart)


def test_ambient_modes_change_nothing(make, device):
    optimizer = make()
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        train(optimizer, 3)
    assert_same(train(optimizer, 5, start=3), train(make(), 8))


def test_autograds_memoryless_zero_gradient_is_zero(make):
    pair = train(make([(4, 16)]), 7), train(make([(4, 16)]), 7)
    for optimizer, function in zip(pair, (torch.sgn, lambda x: x * 0), strict=True):
        optimizer.zero_grad()
        function(params_of(optimizer)[0]).sum().backward()
        optimizer.step()
    assert_same(*pair)


@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_a_gradient_may_have_another_dtype(device, compile, dtypes):
    def run(grad_dtype):
        param = parameters([(16, 4)], device, dtypes[0])[0].detach().t().requires_grad_()
        param.grad_dtype = grad_dtype
        param.grad = (param.detach().float() + 3).to(grad_dtype)
        optimizer = Ranger([param], compile=compile)
        optimizer.step()
        return optimizer

    assert_same(run(dtypes[1]), run(dtypes[0]), tolerance=1e-6)


@pytest.mark.cpp
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_at_odd_addresses_as_in_mapped_safetensors(dtype, state_dtype):
    def skewed(x, skew):
        flat = torch.frombuffer(bytearray(x.nbytes + skew), dtype=dtype, offset=skew)
        return flat.view(x.shape).copy_(x.detach())

    params = parameters([(500, 37), (500, 37), (67, 9), (5,)], dtype=dtype)
    odd = [skewed(x, skew) for x, skew in zip(params, (1, 0, 3, 2), strict=True)]
    pair = [
        train(Ranger(x, lr=0.1, state_dtype=state_dtype, compile=True), 13) for x in (odd, params)
    ]
    assert_same(*pair)
    assert "copies" not in str(pair[0].explain())


def test_a_capture_in_progress_is_refused(monkeypatch):
    optimizer = train(Ranger(parameters(), compile=True), 7)
    before = snapshot(optimizer)
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_schedule_can_move_between_host_and_device(monkeypatch):
    wanted = train(Ranger(parameters(), lr=0.5, compile=True), 13)
    optimizer = train(Ranger(parameters(), lr=0.5, compile=True), 3)
    with monkeypatch.context() as patch:
        read, device = options.Reader.read, torch.device("cpu")
        patch.setattr(options.Reader, "read", lambda *x: read(*x)._replace(device=device))
        train(optimizer, 2, start=3)
    assert_same(train(optimizer, 8, start=5), wanted, tolerance=1e-6)


def test_the_schedule_can_run_where_a_tensor_lr_is(compile, monkeypatch):
    def run(lr):
        params = parameters()
        groups = [{"params": params[:2], "lr": lr}, {"params": params[2:], "k": 4}]
        return train(Ranger(groups, compile=compile), 13)

    wanted = run(0.5)
    # Leave the tensor unread, as one on a GPU is.
    monkeypatch.setattr(options, "_is_readable", lambda _: False)
    monkeypatch.setattr(cohorts.schedule, "coefficients", lambda *_: 1 / 0)
    assert_same(run(torch.tensor(0.5)), wanted, tolerance=1e-6)


def test_options_leave_the_device_with_their_last_tensor(monkeypatch):
    monkeypatch.setattr(options, "_is_readable", lambda _: False)
    reader, defaults, lr = (
        options.Reader(spec.RANGER),
        options.defaults(spec.RANGER),
        torch.ones(()),
    )
    assert reader.read({**defaults, "lr": lr}).device is not None
    assert reader.read({**defaults, "lr": lr, "eps": 0.1}).device is not None
    assert reader.read({**defaults, "lr": 0.5}) == options.parse(spec.RANGER, {"lr": 0.5})
