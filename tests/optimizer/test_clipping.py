"""`max_grad_norm`. On a simulated GPU, the compiled cases keep their counts on the device."""

import copy
import io
import math
from pathlib import Path

import pytest
import sympy
import torch
from torch.nn.utils import clip_grad_norm_
from torch.utils._python_dispatch import TorchDispatchMode

from ranger_compiled import Ranger, export_mlir, functional
from ranger_compiled.ir import spec
from tests import rules
from tests.training import (
    assert_same,
    gradients,
    joined,
    parameters,
    params_of,
    set_gradients,
    snapshot,
    train,
)


@pytest.fixture
def make(device, compile):
    def make(*shapes, dtype=torch.float32, **options):
        params = parameters(*shapes, device=device, dtype=dtype)
        return Ranger(params, **{"lr": 0.1, "compile": compile, **options})

    return make


def clipping_first(optimizer, max_grad_norm):
    """Clip with torch, in float64. Return the list that gets the norms."""
    norms = []

    def clip(*_):
        live = [x for x in params_of(optimizer) if x.grad is not None]
        wide = [
            torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float64)) for x in live
        ]
        for x, param in zip(wide, live, strict=True):
            x.grad = param.grad.to(x.dtype, copy=True)
        norms.append(clip_grad_norm_(wide, max_grad_norm).cpu())
        for x, param in zip(wide, live, strict=True):
            param.grad = x.grad.to(param.dtype)

    optimizer.register_step_pre_hook(clip)
    return norms


def spoil(optimizer, value=math.nan):
    set_gradients(optimizer, 99)
    params_of(optimizer)[0].grad[-1, -1] = value


@pytest.mark.parametrize("max_grad_norm", [0.5, 18.0, math.inf])  # always, at times, never
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "weight_decouple": False}], ids=len)
def test_it_equals_clipping_and_then_stepping(make, max_grad_norm, options):
    ours, plain = make(max_grad_norm=max_grad_norm, **options), make(**options)
    wanted, found = clipping_first(plain, max_grad_norm), []
    for t in range(14):
        for optimizer in ours, plain:
            set_gradients(optimizer, t)
            if t % 4 == 1:
                params_of(optimizer)[3].grad = None
            optimizer.step()
        found.append(ours.grad_norm)
    assert min(wanted) < 18 < max(wanted)
    assert_same(ours, plain, tolerance=1e-5)
    torch.testing.assert_close([x.cpu() for x in found], wanted, rtol=1e-6, atol=0)
    torch.testing.assert_close(params_of(ours)[0].grad, gradients(params_of(ours), 13)[0])


def test_one_norm_covers_every_group_dtype_and_layout(device, compile):
    def run(**options):
        params = parameters([(5, 37), (6, 40), (0, 3), (3, 2500)], device)
        params[1] = params[1].detach().t().contiguous().t().requires_grad_()
        params += parameters([(7, 9)], device, torch.float64)
        groups = [{"params": params[:2], "k": 4}, {"params": params[2:], "use_gc": False}]
        optimizer = Ranger(groups, lr=0.1, compile=compile, **options)
        if not options:
            clipping_first(optimizer, 2.0)
        for t in range(9):
            set_gradients(optimizer, t)
            params[0].grad = params[0].grad[:1].clone().expand(5, 37)
            optimizer.step()
        return optimizer

    assert_same(run(max_grad_norm=2.0), run(), tolerance=1e-5)


def test_complex_and_tied_parameters():
    def run(**options):
        params = parameters([(4, 5)] * 2) + parameters([(3, 4)], dtype=torch.complex64)
        params[1].data = params[0].data
        optimizer = Ranger(params, lr=0.1, compile=False, **options)
        if not options:
            clipping_first(optimizer, 2.0)
        return train(optimizer, 9)

    assert_same(run(max_grad_norm=2.0), run(), tolerance=1e-5)


def test_it_edits_a_rule_of_the_users(make):
    rule = rules.TOTALS.edit(buffers={"last_gradient": (rules.last, spec.g)})
    ours, plain = make(rule=rule, max_grad_norm=0.5), make(rule=rule)
    clipping_first(plain, 0.5)
    train(ours, 4), spoil(ours), ours.step()
    assert_same(train(ours, 4, start=4), train(plain, 8), tolerance=1e-5)
    assert ours.rule is rule
    assert "grad_squares = Model.sum(g**2)" in str(ours.explain())


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 6e4), (torch.float32, 3e38)], ids=str)
def test_the_largest_gradients_do_not_overflow(make, dtype, size):
    large, small = (make([(5, 40)], dtype=dtype, max_grad_norm=1.0) for _ in range(2))
    for t in range(8):
        signs = gradients(params_of(large), t)[0].sign()
        params_of(large)[0].grad, params_of(small)[0].grad = signs * size, signs
        large.step(), small.step()
    assert large.grad_norm.item() == pytest.approx(size * 200**0.5, rel=1e-3)
    assert_same(joined(snapshot(large)), joined(snapshot(small)), tolerance=1e-4)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_batch_before_every_step_changes_nothing(make, value):
    ours, clean = make(max_grad_norm=1.0), make(max_grad_norm=1.0)
    for t in range(13):
        spoil(ours, value)
        ours.step()
        assert not ours.grad_norm.isfinite()
        assert_same(train(ours, 1, start=t), train(clean, 1, start=t))
    assert (ours.skipped_steps, clean.skipped_steps) == (13, 0)
    assert ours.state_dict()["param_groups"] == clean.state_dict()["param_groups"]


def test_a_skipped_step_leaves_idle_and_late_parameters_their_own_counts(make):
    ours, clean = make(max_grad_norm=1.0), make(max_grad_norm=1.0)
    for t in range(20):
        for optimizer in ours, clean:
            set_gradients(optimizer, t)
            params_of(optimizer)[1].grad = None if t % 3 < 1 else params_of(optimizer)[1].grad
            params_of(optimizer)[2].grad = None if t < 5 else params_of(optimizer)[2].grad
        if t % 5 == 0:
            params_of(ours)[0].grad[0, 0] = math.nan
        else:
            clean.step()
        ours.step()
    assert [int(ours.state[x]["step"]) for x in params_of(ours)] == [16, 11, 12, 16]
    assert_same(ours, clean)


def test_a_skipped_step_does_not_hide_a_change_of_groups(device, compile):
    def run(skips):
        a, b, moved = params = [torch.zeros(4, device=device) for _ in range(3)]
        groups = [{"params": [a, moved], "lr": 1.0}, {"params": [b], "lr": 1e-5}]
        optimizer = Ranger(groups, max_grad_norm=1.0, compile=compile)
        for t, value in enumerate([1.0] * 10 + [math.nan] * skips + [1.0] * 2):
            if t == 10:
                groups[1]["params"].append(groups[0]["params"].pop())
            for param in params:
                param.grad = torch.full_like(param, value)
            optimizer.step()
        return moved

    assert torch.equal(run(skips=1), run(skips=0))


def test_the_smallest_gradients_have_a_norm(make):
    optimizer = make([(4,)], max_grad_norm=1.0)
    (param,) = params_of(optimizer)
    param.grad = torch.full_like(param, 1e-25)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2e-25, rel=1e-6, abs=0)


@pytest.mark.parametrize("resumed", [False, True])
def test_overwritten_weights_are_still_kept(make, resumed):
    optimizer = train(make(max_grad_norm=1.0, lr=1e-3), 11)
    if resumed:
        optimizer.load_state_dict(optimizer.state_dict())
    params_of(optimizer)[0].data.fill_(9)
    before = snapshot(optimizer)
    spoil(optimizer), optimizer.step()
    assert_same(optimizer, before)
    train(optimizer, 1)
    assert params_of(optimizer)[0].min() > 8.99


@pytest.mark.parametrize("how", ["file", "copy"])
@pytest.mark.parametrize("built_with", [None, 7.0])
def test_a_resumed_run_is_bit_equal(make, how, built_with):
    first = train(make(max_grad_norm=1.0), 8)
    if how == "file":
        torch.save(first.state_dict(), file := io.BytesIO())
        second = make(max_grad_norm=built_with)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for param, saved in zip(params_of(second), params_of(first), strict=True):
            param.data.copy_(saved)
    else:
        second = copy.deepcopy(first)
    assert_same(train(second, 6, start=8), train(make(max_grad_norm=1.0), 14))


def test_a_version_1_checkpoint_keeps_the_constructors_value():
    saved = torch.load(Path(__file__).with_name("version_1.pt"), weights_only=True)
    optimizer = Ranger([{"params": [x]} for x in saved["params"]], max_grad_norm=0.25)
    optimizer.load_state_dict(saved["optimizer"])
    assert {group["max_grad_norm"] for group in optimizer.param_groups} == {0.25}


def test_it_can_be_turned_on_and_off_in_the_groups(make):
    ours, plain = make(), make()
    assert "max_grad_norm" not in ours.state_dict()["param_groups"][0]
    for t, threshold in enumerate([None] * 3 + [1.0, 2.0, 3.0, 3.0] + [None] * 6):
        ours.param_groups[0]["max_grad_norm"] = threshold
        set_gradients(plain, t)
        clip_grad_norm_(params_of(plain), threshold or math.inf)
        train(ours, 1, start=t), plain.step()
    assert_same(ours, plain, tolerance=1e-5)
    assert {type(state["step"]) for state in ours.state.values()} == {int}


def test_state_that_is_moved_or_added_keeps_its_count(make):
    optimizer = train(make([(3, 4)] * 2, max_grad_norm=1.0), 2)
    first, second = params_of(optimizer)
    second.grad = None
    optimizer.step()
    optimizer.state[first], optimizer.state[second] = (
        optimizer.state[second],
        optimizer.state[first],
    )
    train(optimizer, 1).add_param_group({"params": parameters([(3,)], first.device)})
    train(optimizer, 1)
    assert [int(optimizer.state[x]["step"]) for x in params_of(optimizer)] == [4, 5, 1]


def test_the_host_reads_nothing_from_a_gpu(device, request):
    if device == "cpu" and not request.config.getoption("simulate_gpu"):
        pytest.skip("on the CPU there is nothing to wait for")

    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            assert op is not torch.ops.aten._local_scalar_dense.default
            return op(*arguments, **keywords or {})

    optimizer = train(Ranger(parameters(device=device), max_grad_norm=1.0, compile=True), 1)
    for t in range(7):
        spoil(optimizer) if t == 2 else set_gradients(optimizer, t)
        with NoReads(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", None)
            optimizer.step()
    assert all(x["step"].device.type == device and x["step"] == 7 for x in optimizer.state.values())


def test_grad_scaler(make, device):
    ours, plain = make(max_grad_norm=1.0), make(max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(device)
    for t in range(9):
        for optimizer in ours, plain:
            optimizer.zero_grad()
            loss = sum(x.square().sum() for x in params_of(optimizer))
            if optimizer is ours:
                scaler.scale(loss * (math.inf if t == 3 else 1)).backward()
                scaler.step(ours), scaler.update()
            elif t != 3:
                loss.backward(), plain.step()
    assert_same(ours, plain)
    assert ours.grad_norm == plain.grad_norm


@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")])
def test_functional_clips_and_skips(wrap):
    rule = spec.RANGER.edit({spec.g_bar: spec.row_sum / spec.row_width})  # not yet lowered to clip
    optimizer = Ranger(parameters(), lr=0.1, max_grad_norm=1.0, compile=False)
    params = [x.detach() for x in parameters()]
    state, step = functional.init(params), wrap(functional.step)
    for t in range(9):
        spoil(optimizer) if t in (0, 4) else set_gradients(optimizer, t)
        grads = [x.grad for x in params_of(optimizer)]
        params, state = step(params, grads, state, lr=0.1, max_grad_norm=1.0, rule=rule)
        optimizer.step()
    ours = [{"param": x, **y} for x, y in zip(params, state, strict=True)]
    assert_same(ours, optimizer, tolerance=1e-5)


@pytest.mark.parametrize(("size", "slope"), [(0.0, 0.0), (3.0, -0.1)])
def test_the_threshold_has_a_derivative(size, slope):
    def moved(threshold, grad):
        state = functional.init(param := torch.zeros(()))
        options = {"lr": 0.1, "degenerated_to_sgd": True, "max_grad_norm": threshold}
        return functional.step(param, grad, state, **options)[0]

    slopes = torch.func.grad(moved, (0, 1))(torch.tensor(1.0), torch.tensor(size))
    assert slopes[0].item() == pytest.approx(slope, abs=1e-6)
    assert slopes[1].isfinite()


@pytest.mark.parametrize("value", [0, -1.0, math.nan, True, "large", [1.0]])
def test_a_bad_threshold_is_refused(value):
    with pytest.raises(ValueError, match="max_grad_norm must be"):
        Ranger(parameters(), max_grad_norm=value)


def test_other_refusals():
    first, second, *_ = parameters()
    with pytest.raises(ValueError, match="every group must have the same"):
        Ranger([{"params": [first]}, {"params": [second], "max_grad_norm": 1}])
    norm = sympy.Symbol("grad_norm")
    with pytest.raises(ValueError, match="needs the symbol grad_norm"):
        Ranger([first], max_grad_norm=1, rule=spec.RANGER.edit({norm: 1, spec.g_bar: norm}))
    with pytest.raises(TypeError, match="needs every gradient"):
        export_mlir((3,), max_grad_norm=1)
    optimizer = Ranger([first], max_grad_norm="1e0")
    first.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match="inside backward"):
        first.sum().backward()
