"""Ranger21, against `pytorch_optimizer`'s, and where that one is at fault."""

import copy
import inspect
import io
import math
import pickle

import pytest
import pytorch_optimizer
import torch

from ranger_compiled import Ranger, Ranger21, functional
from ranger_compiled.ir import ranger21, spec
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

F64 = torch.float64
SHAPES = (5, 37), (37,), (4, 3, 3, 3), (), (2,)
OFF = {name: off for name, (off, _) in ranger21.PARTS.items()}


def assert_weights(ours, theirs, tolerance=1e-9):
    weights = [[x.detach().cpu() for x in params_of(y)] for y in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_the_signature_is_the_peers():
    ours, theirs = (inspect.signature(x).parameters for x in (Ranger21, pytorch_optimizer.Ranger21))
    wanted = [(x.name, x.default, x.kind) for x in theirs.values()][:-1]
    assert [(x.name, x.default, x.kind) for x in ours.values()][: len(wanted)] == wanted


CASES = [{}, OFF, *({name: off} for name, off in OFF.items() if name != "weight_decouple")]
CASES += [
    {"beta0": 0.0, "maximize": True, "adam_debias": True, "lookahead_merge_time": 3},
    {"disable_lr_scheduler": True, "fixed_decay": True, "agc_clipping_value": 1.0},
    {"num_warm_up_iterations": 0, "num_warm_down_iterations": 0, "beta_softplus": 5.0},
    {"num_warm_up_iterations": 80, "num_warm_down_iterations": 50},
    {"betas": (0.8, 0.9)},
]


@pytest.mark.parametrize("case", CASES, ids=lambda x: "all off" if x is OFF else " ".join(x))
def test_it_matches_the_peer(device, compile, case):
    options = {
        "num_iterations": 95,
        "lr": 0.05,
        "weight_decay": 0.1,
        "norm_loss_factor": 0.1,
    } | case
    ours = Ranger21(parameters(SHAPES, device, F64), compile=compile, **options)
    theirs = pytorch_optimizer.Ranger21(parameters(SHAPES, dtype=F64), **options)
    assert_weights(train(ours, 100), train(theirs, 100))


def test_groups_differ_in_their_parts(device, compile):
    def make(kind, **options):
        first, *rest = parameters(SHAPES, options.pop("device", "cpu"), F64)
        groups = [{"params": [first], "weight_decay": 0}, {"params": rest, "betas": (0.5, 0.9)}]
        return train(kind(groups, 30, lr=0.05, weight_decay=0.1, **options), 30)

    assert_weights(make(Ranger21, device=device, compile=compile), make(pytorch_optimizer.Ranger21))


@pytest.mark.parametrize("steps", [7, 12])
def test_the_peers_checkpoint_goes_on_along_the_same_path(compile, steps):
    theirs = train(pytorch_optimizer.Ranger21(parameters(SHAPES, dtype=F64), 40, lr=0.05), steps)
    ours = Ranger21([x.detach().clone() for x in params_of(theirs)], 40, compile=compile)
    with pytest.warns(UserWarning, match="num_iterations=40"):
        ours.load_state_dict(theirs.state_dict())
    assert_weights(train(ours, 30, start=steps), train(theirs, 30, start=steps))


def test_the_peers_faults_are_not_copied():
    params = parameters([(8, 1), (3, 4, 5), (3, 20), (3, 4)], dtype=F64)
    params[2].data.copy_(params[1].view(3, 20))
    column, cube, flat, frozen = params
    before = [x.detach().clone() for x in params]
    groups = [{"params": params[:3]}, {"params": [frozen], "lr": 0}]
    optimizer = Ranger21(groups, 20, weight_decay=0, norm_loss_factor=0, compile=False)
    for t in range(20):
        set_gradients(optimizer, t)
        optimizer.step()
    assert all(map(torch.equal, [x.grad for x in params], gradients(params, 19)))
    assert (column != before[0]).all()
    torch.testing.assert_close(cube.view(3, 20), flat)
    assert torch.equal(frozen, before[3])


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": math.inf}], ids=len)
def test_a_late_parameter_warms_down_with_the_run(device, compile, options):
    params = [torch.ones(2, device=device, dtype=F64) for _ in range(2)]
    options |= OFF | {"lr": 0.01, "num_warm_down_iterations": 9, "warm_down_min_lr": 0}
    optimizer = Ranger21(params, 20, compile=compile, **options)
    pure = [x.clone() for x in params]
    state = functional.init(pure, rule=ranger21.RANGER21)
    for t in range(20):
        before = params[1].clone()
        for param in params[: 1 + (t >= 8)]:
            param.grad = torch.ones_like(param)
        optimizer.step()
        grads = [x.grad for x in params]
        pure, state = functional.step(
            pure, grads, state, rule=ranger21.RANGER21, num_iterations=20, **options
        )
        assert torch.equal(params[1], before) == (t < 8 or t == 19)
    torch.testing.assert_close(pure, params)


def test_a_group_of_its_own_length_has_its_own_schedule():
    optimizer = Ranger21([{"params": parameters(), "num_iterations": 100}], 10**4)
    lengths = [optimizer.param_groups[0][f"num_warm_{x}_iterations"] for x in ("up", "down")]
    assert lengths == [22, 28]


def test_a_graph_leaves_parts_off():
    torch.compiler.reset()
    optimizer = Ranger21(parameters(), 20, compile=False, **OFF)
    rule, optimizer.param_groups[0]["agc_clipping_value"] = optimizer.rule, None
    train(optimizer, 2, step=torch.compile(optimizer.step, fullgraph=True, backend="eager"))
    assert optimizer.rule is rule
    assert "differs" not in str(optimizer.explain())
    with pytest.raises(ValueError, match="leaves out the part"):
        Ranger21(parameters(), 20, rule=rule)


def test_coupled_decay_is_added_to_the_gradient():
    options = {"num_iterations": 20, "lr": 0.05, "compile": False}
    ours = Ranger21(parameters(), weight_decay=0.5, weight_decouple=False, **options)
    plain = Ranger21(parameters(), weight_decay=0, **options)

    def step():
        for param in params_of(plain):
            param.grad += 0.5 * param.detach()
        plain.step()

    assert_same(train(ours, 12), train(plain, 12, step=step), tolerance=1e-5)


def test_a_constant_gradient_takes_steps_of_the_usual_size():
    param = torch.ones(8)
    param.grad = torch.ones(8)
    optimizer = Ranger21([param], 100, disable_lr_scheduler=True, compile=False)
    for _ in range(10):
        optimizer.step()
    assert 0.98 < param.min() < 1


@pytest.mark.parametrize(
    ("options", "passes", "buffers"),
    [({}, 2, 5), (OFF, 1, 4), ({"weight_decay": 0, "normalize_gradients": False}, 1, 5)],
)
def test_a_part_that_is_off_costs_no_pass_and_no_buffer(options, passes, buffers):
    optimizer = train(Ranger21(parameters(), 10, compile=False, **options), 1)
    assert len(optimizer.rule.program.kernel_sweeps) == passes
    assert {len(state) - 1 for state in optimizer.state.values()} == {buffers}
    assert bool(optimizer.rule.program.reductions) == (options is not OFF)


def test_parts_can_be_turned_on_in_mid_run():
    def run(**options):
        optimizer = train(Ranger21(parameters(dtype=F64), 30, lr=0.05, compile=False, **options), 5)
        optimizer.param_groups[0] |= {"weight_decay": 0.1, "lookahead_blending_alpha": 0.5}
        return train(optimizer, 12, start=5)

    nearly_off = run(weight_decay=1e-30, lookahead_blending_alpha=1 - 1e-15)
    assert_same(run(weight_decay=0, lookahead_blending_alpha=1), nearly_off, tolerance=1e-12)


@pytest.mark.parametrize("how", ["file", "pickle"])
@pytest.mark.parametrize("options", [{}, OFF], ids=len)
def test_a_resumed_run_is_bit_equal(device, compile, options, how):
    def make(**options):
        return Ranger21(parameters(device=device), 20, lr=0.05, compile=compile, **options)

    first = train(make(**options), 7)
    if how == "file":
        torch.save(first.state_dict(), file := io.BytesIO())
        second = make()
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for param, saved in zip(params_of(second), params_of(first), strict=True):
            param.data.copy_(saved)
    else:
        second = pickle.loads(pickle.dumps(first))
    assert_same(train(second, 9, start=7), train(first, 9, start=7))


def test_checkpoints_of_the_other_optimizer_are_refused():
    ranger, other = train(Ranger(parameters(), compile=False), 1), Ranger21(parameters(), 5)
    for target, source in (other, ranger), (ranger, other):
        with pytest.raises(ValueError, match="another rule"):
            target.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="not from Ranger21"):
        other.load_state_dict(pytorch_optimizer.Ranger(parameters()).state_dict())
    with pytest.raises(TypeError, match=r"edit of ranger21\.RANGER21"):
        Ranger21(parameters(), 5, rule=spec.RANGER)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"normalize_gradients": False, "betas": (0.5, 0.9)},
        {"norm_loss_factor": 0.5, "weight_decay": 0.1, "use_softplus": False},
        {"max_grad_norm": 1.0},
    ],
    ids=" ".join,
)
def test_an_unedited_run_is_the_pure_step(device, options):
    options = {"num_iterations": 40, "lr": 0.05, **options}
    optimizer = Ranger21(parameters(device=device, dtype=F64), compile=False, **options)
    params = [x.detach().clone() for x in params_of(optimizer)]
    state = functional.init(params, rule=ranger21.RANGER21)
    for t in range(40):
        set_gradients(optimizer, t // 12)  # steady gradients move weights the furthest
        grads = [x.grad.mul_(1.5 ** (t % 12)) for x in params_of(optimizer)]
        params, state = functional.step(params, grads, state, rule=ranger21.RANGER21, **options)
        optimizer.step()
    pure = [{"param": x.cpu()} for x in params]
    assert_same([{"param": x["param"]} for x in snapshot(optimizer)], pure, tolerance=1e-9)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 1.0}], ids=len)
def test_overwritten_weights_are_kept_and_slow_weights_shown(device, compile, options):
    optimizer = train(Ranger21(parameters(device=device), 30, compile=compile, **options), 12)
    param = params_of(optimizer)[0]
    param.data[1] += 0.2 if options else 0.04
    wanted = param.detach().clone()
    with optimizer.slow_weights():
        assert torch.equal(param[1], wanted[1])
        assert torch.equal(param[0], optimizer.state[param]["slow_buffer"][0])
    train(optimizer, 3, start=12)
    torch.testing.assert_close(param.detach(), wanted, rtol=0.01, atol=0.01)
    assert "Overwritten weights are kept" in str(optimizer.explain())


def test_16_bit_weights_follow_float32_ones(device, compile):
    def run(dtype):
        params = [x.detach().bfloat16().to(dtype) for x in parameters(device=device)]
        optimizer = Ranger21(params, 20, compile=compile)
        for t in range(12):
            for param, grad in zip(params, gradients(params, t), strict=True):
                param.grad = grad.bfloat16().to(dtype)
            optimizer.step()
        return joined(snapshot(optimizer))

    assert_same(run(torch.bfloat16), run(torch.float32), tolerance=1e-5)


def test_it_steps_inside_a_graph_and_skips_a_bad_batch(device):
    torch.compiler.reset()
    ours = Ranger21(parameters(device=device), 20, lr=0.05, max_grad_norm=math.inf, compile=True)
    plain, step = copy.deepcopy(ours), torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    set_gradients(ours, 0), params_of(ours)[0].grad.fill_(math.nan), step()
    assert_same(train(ours, 12, step=step), train(plain, 12))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_iterations": 0}, ValueError),
        ({"beta0": 1}, ValueError),
        ({"num_warm_up_iterations": 2.5}, ValueError),
        ({"lookahead_merge_time": 0}, ValueError),
        ({"use_sofplus": False}, TypeError),
    ],
)
def test_a_bad_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        Ranger21(parameters(), **{"num_iterations": 10} | options)
