"""What the rest of a training program does around the optimizer."""

import signal
import threading
from unittest import mock

import pytest
import safetensors.torch
import torch

from ranger_compiled import Ranger, functional, options
from ranger_compiled.functional import precision
from ranger_compiled.runtime import memory
from tests.training import (
    assert_same,
    parameters,
    params_of,
    python,
    set_gradients,
    snapshot,
    train,
)


def flatten(optimizer):
    """Do to each group what DeepSpeed's ZeRO does."""
    for group in optimizer.param_groups:
        flat = torch.nn.utils.parameters_to_vector(group["params"])
        group["params"] = [flat.detach().requires_grad_()]
    return optimizer


def test_flattened_matrices_are_refused(compile):
    optimizer = flatten(Ranger(parameters(), compile=compile))
    with pytest.raises(ValueError, match="flat tensor, as DeepSpeed's ZeRO"):
        train(optimizer, 1)
    checkpoint = train(Ranger(params_of(optimizer), compile=compile), 1).state_dict()
    with pytest.raises(ValueError, match="flat tensor"):
        optimizer.load_state_dict(checkpoint)
    assert not len(optimizer.state)


def test_matrices_that_deepspeed_emptied_beforehand_are_known_by_their_mark():
    param = torch.zeros(0, requires_grad=True)
    param.ds_shape = torch.Size([4, 5])
    optimizer = Ranger([param], compile=False)
    optimizer.param_groups[0]["params"] = parameters([(10,)])
    with pytest.raises(ValueError, match="flat tensor"):
        train(optimizer, 1)


@pytest.mark.parametrize("given", [{"use_gc": False}, {"gc_conv_only": True}])
def test_flattening_is_right_where_gc_is_off(compile, given):
    flat, plain = (Ranger(parameters([(5, 7), (7,)]), compile=compile, **given) for _ in "ab")
    (vector,) = params_of(flatten(flat))
    for t in range(13):
        vector.grad = torch.cat([x.grad.view(-1) for x in params_of(train(plain, 1, t))])
        flat.step()
    torch.testing.assert_close(vector, torch.nn.utils.parameters_to_vector(params_of(plain)))


def test_a_group_may_lose_its_matrices():
    optimizer = Ranger(parameters([(5, 7), (7,)]), compile=False)
    del optimizer.param_groups[0]["params"][0]
    assert snapshot(train(optimizer, 1))[0]["step"] == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("given", [{}, {"weight_decay": 0.1}, {"weight_decouple": False}])
def test_a_masked_logit_stays_masked(device, compile, dtype, given):
    param = torch.tensor([[0, -torch.inf, 1]], dtype=dtype, device=device, requires_grad=True)
    param.grad = torch.tensor([[1, 0, 2]], dtype=dtype, device=device)
    optimizer = Ranger([param], compile=compile, **given)
    pure, state = param.detach().clone(), functional.init(param)
    for _ in range(13):
        optimizer.step()
        pure, state = functional.step(pure, param.grad, state, **given)
    assert param[0, 1] == pure[0, 1] == -torch.inf
    assert not any(x.isnan().any() for x in (*snapshot(optimizer)[0].values(), *state.values()))


def test_the_largest_float16_does_not_overflow(device, compile):
    param = torch.tensor([65504, -65504], dtype=torch.float16, device=device, requires_grad=True)
    param.grad = -param.detach().sign()
    optimizer = Ranger([param], lr=100, compile=compile)
    for _ in range(60):
        optimizer.step()
    with optimizer.slow_weights():
        assert param.tolist() == [65504, -65504]
    assert param.tolist() == [65504, -65504]


@pytest.mark.parametrize("steps", [0, 8])
def test_the_users_own_entries_in_the_state_are_saved_and_loaded(steps):
    first, second = (Ranger(parameters(), compile=False) for _ in "ab")
    first.state["epoch"], first.state["best"] = 3, {"losses": torch.ones(2)}
    with train(first, steps).slow_weights():
        first.explain()
    first.reset_slow_weights()
    second.load_state_dict(first.state_dict())
    assert second.state["epoch"] == 3 and second.state["best"]["losses"].tolist() == [1, 1]


def test_a_count_that_is_a_tensor_is_advanced_in_place(compile):
    plain, shared = (train(Ranger(parameters(), compile=compile), 2) for _ in "ab")
    counts = [torch.tensor(2).share_memory_() for _ in shared.state]
    for state, count in zip(shared.state.values(), counts, strict=True):
        state["step"] = count
    assert_same(train(shared, 6, 2), train(plain, 6, 2))
    assert counts == [8] * 4


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_function_reads_the_state_of_the_right_step(backend):
    optimizer = train(Ranger(parameters(), compile=True), 1)
    param = params_of(optimizer)[0]

    def step():
        state = optimizer.state[param]
        before = state["exp_avg"] * 2
        optimizer.step()
        return before, state["exp_avg"] * 2, optimizer.state[param]["exp_avg"] * 2

    def step_first():
        optimizer.step()
        return optimizer.state[param]["exp_avg"] * 2

    torch.compiler.reset()
    step, step_first = (torch.compile(x, backend=backend) for x in (step, step_first))
    for _ in range(3):
        old, got = optimizer.state[param]["exp_avg"] * 2, step()
        new = optimizer.state[param]["exp_avg"] * 2
        torch.testing.assert_close(got, (old, new, new))
        torch.testing.assert_close(step_first(), optimizer.state[param]["exp_avg"] * 2)
    only_read = torch.compile(lambda: optimizer.state[param]["exp_avg"] * 2, fullgraph=True)
    torch.testing.assert_close(only_read(), optimizer.state[param]["exp_avg"] * 2)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_weights_that_are_tied_after_compiling_are_stepped_rightly_or_refused(backend):
    torch.compiler.reset()
    plain, traced = (Ranger(parameters([(4, 5)] * 2), lr=0.5, compile=True) for _ in "ab")
    step = torch.compile(traced.step, backend=backend)
    train(plain, 6), train(traced, 6, step=step)
    for first, second in map(params_of, (plain, traced)):
        second.data = first.data
    try:
        train(traced, 2, 6, step)
    except RuntimeError as error:
        assert "tied after this step was compiled" in str(error)
    else:
        train(plain, 2, 6)
    assert_same(traced, plain)


@pytest.mark.parametrize("staged", [False, True])
def test_an_interrupted_step_is_counted_if_and_only_if_it_is_applied(compile, staged):
    params = parameters([(200, 300)] * 3) + parameters([(100, 300)], dtype=torch.float64)
    optimizer = train(Ranger(params, betas=(1 - 2**-14, 0.999), use_gc=False, compile=compile), 1)
    for param in params:
        param.grad = torch.ones(param.shape[::-1]).t().to(param) if staged else param.grad * 0 + 1
        optimizer.state[param]["exp_avg"].fill_(2**-14)

    before = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for trial in range(40):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (1 + trial % 20))
                while True:
                    optimizer.step()
    finally:
        signal.signal(signal.SIGALRM, before), signal.signal(signal.SIGINT, interrupt)
    (count,) = {state["step"] for state in optimizer.state.values()}
    for state in optimizer.state.values():
        applied = torch.log1p(-state["exp_avg"].double()) / torch.tensor(-(2**-14)).log1p()
        assert count > 10 and (applied.round() == count).all()


PUT_AWAY = {
    "quantised": lambda p: setattr(p, "data", p.data.to(torch.int8)),
    "emptied": lambda p: setattr(p, "data", torch.empty(0)),
    "freed": lambda p: p.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("how", PUT_AWAY)
def test_a_frozen_parameter_may_be_put_away(compile, how):
    params = [x.detach().clone().requires_grad_() for x in parameters()]
    optimizer, plain = (train(Ranger(x, compile=compile), 8) for x in (params, parameters()))
    kept = snapshot(optimizer)[0]["exp_avg"]
    params[0].requires_grad_(False).grad = params_of(plain)[0].grad = None
    PUT_AWAY[how](params[0])
    for one in optimizer, plain:
        one.step()
        with one.slow_weights():
            one.explain()
        one.load_state_dict(one.state_dict())
        one.reset_slow_weights()
        for _ in range(5):
            one.step()
    torch.testing.assert_close(params[1:], params_of(plain)[1:], rtol=0, atol=0)
    assert torch.equal(optimizer.state[params[0]]["exp_avg"], kept)


def test_the_entries_of_an_unstepped_parameter_are_ordinary_tensors(tmp_path):
    optimizer = Ranger(parameters(), compile=False)
    set_gradients(optimizer, 0)
    params_of(optimizer)[0].grad = None
    optimizer.step()
    state = optimizer.state_dict()["state"][0]
    del state["step"]
    state["exp_avg"].add_(1)
    safetensors.torch.save_file(state, tmp_path / "state.safetensors")
    assert safetensors.torch.load_file(tmp_path / "state.safetensors")["exp_avg"].sum() == 5 * 37


@pytest.mark.parametrize("name", ["bfloat16", "torch.bfloat16"])
def test_state_dtype_may_be_given_by_name(name):
    optimizer = train(Ranger(parameters(), state_dtype=name, compile=False), 1)
    assert optimizer.param_groups[0]["state_dtype"] is torch.bfloat16
    assert snapshot(optimizer)[0]["exp_avg"].dtype == torch.bfloat16
    state = functional.init(torch.ones(2), state_dtype=name)
    assert state["exp_avg"].dtype == torch.bfloat16


@pytest.mark.cpp
def test_a_forked_child_can_step():
    script = """
import os, signal, torch
from ranger_compiled import Ranger
from tests.training import parameters, train
torch.set_num_threads(2)
optimizer = train(Ranger(parameters([(40, 40)] * 48), compile=True), 2)
if not os.fork():
    signal.alarm(20)
    train(optimizer, 6)
    os._exit(0)
assert os.wait()[1] == 0
train(optimizer, 6)
assert torch.get_num_threads() == 2
"""
    python("-c", script)


def test_addresses_may_be_as_high_as_an_xpus():
    real = torch.Tensor.data_ptr
    plain = train(Ranger(parameters(), compile=False), 7)
    with mock.patch.object(torch.Tensor, "data_ptr", lambda x: real(x) | 0xFF << 56):
        high = train(Ranger(parameters(), compile=False), 7)
    assert_same(high, plain)


def test_handles_such_as_those_of_mps_are_not_taken_for_shared_memory():
    plain, handles = train(Ranger(parameters([(20, 30)] * 3), compile=False), 7), {}
    real = torch.UntypedStorage.data_ptr

    def handle(storage):
        return handles.setdefault(real(storage), 4096 + 16 * len(handles))

    def data_ptr(x):
        return handle(x.untyped_storage()) + x.storage_offset() * x.element_size()

    with (
        mock.patch.object(torch.Tensor, "is_mps", True),
        mock.patch.object(torch.Tensor, "data_ptr", data_ptr),
        mock.patch.object(torch.UntypedStorage, "data_ptr", handle),
    ):
        optimizer = train(Ranger(parameters([(20, 30)] * 3), compile=False), 7)
        assert not optimizer._engine.tracker.plan.tied
        whole = torch.zeros(8)
        starts = [memory.address(x) for x in (whole[:5], whole[4:])]
        assert memory.overlapping(starts, [20, 16]) == {0, 1}
    assert_same(optimizer, plain)


def test_the_schedule_leaves_a_device_that_has_no_float64():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not (torch.is_tensor(result) and result.is_meta and result.itemsize == 8)
            return result

    param = torch.ones(3, 4, device="meta")
    state = functional.init(param) | {"step": torch.tensor(0, dtype=torch.int32)}
    with mock.patch.object(precision, "widest_dtype", lambda _: torch.float32), Watch():
        assert functional.step(param, param, state, lr=torch.tensor(0.1))[0].is_meta
    rate = mock.Mock(torch.Tensor, is_cpu=False, is_mps=True, numel=lambda: 1)
    assert options._is_readable(rate)


def test_a_step_runs_outside_the_main_thread():
    optimizer = Ranger(parameters(), compile=False)
    thread = threading.Thread(target=train, args=(optimizer, 7))
    thread.start(), thread.join()
    assert snapshot(optimizer)[0]["step"] == 7
