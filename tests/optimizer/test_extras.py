"""The options, call sites and checkpoints of other Rangers."""

import copy

import pytest
import pytorch_optimizer
import ranger_adabelief
import torch

from ranger_compiled import Ranger, functional
from ranger_compiled.ir import spec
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
SGD = {"lr": 0.05, "degenerated_to_sgd": True}
CASES = [{"adam_debias": True}, {"adanorm": True}, {"adanorm": True, "adanorm_r": 0.5}]
pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is from another")


def fading(optimizer, steps, start=0):
    """Train on gradients that often shrink, which is when adanorm acts."""
    for t in range(start, start + steps):
        set_gradients(optimizer, t)
        for param in params_of(optimizer):
            param.grad *= 0.5 ** (t % 7)
        optimizer.step()
    return optimizer


def weights(optimizer):
    return [{"param": x["param"]} for x in snapshot(optimizer)]


def continuing(theirs, **options):
    ours = Ranger([x.detach().clone() for x in params_of(theirs)], **options)
    ours.load_state_dict(theirs.state_dict())
    return ours


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_each_matches_pytorch_optimizer_in_one_group_of_two(device, compile, case):
    def make(kind, device, **options):
        params = parameters(device=device, dtype=F64)
        groups = [{"params": params[:1]}, {"params": params[1:], **case}]
        decay = {"weight_decay": 0.1, "weight_decouple": False}
        return weights(fading(kind(groups, **SGD, **decay, **options), 100))

    ours = make(Ranger, device, compile=compile)
    assert_same(ours, make(pytorch_optimizer.Ranger, "cpu"), tolerance=1e-10)


@pytest.mark.parametrize("case", CASES, ids=" ".join)
def test_their_checkpoints_go_on_along_the_same_path(case):
    theirs = fading(pytorch_optimizer.Ranger(parameters(dtype=F64), **SGD, **case), 9)
    ours = continuing(theirs, degenerated_to_sgd=True, compile=False)
    assert_same(*(weights(fading(x, 30, start=9)) for x in (ours, theirs)), tolerance=1e-10)


def ranger2020(**options):
    """Past its warm-up, in which it corrupts m. It computes in float32."""
    return train(
        ranger_adabelief.RangerAdaBelief(parameters(), 0.05, adabelief=False, **options), 8
    )


def test_gc_loc_centres_the_update_as_ranger2020_does(compile):
    theirs = ranger2020(gc_loc=False)
    ours, plain = continuing(theirs, gc_loc=False, compile=compile), continuing(theirs)
    ours, plain, theirs = (weights(train(x, 100, start=8)) for x in (ours, plain, theirs))
    assert_same(ours, theirs, tolerance=1e-5)
    assert (plain[0]["param"] - theirs[0]["param"]).abs().max() > 1e-3


def test_the_rule_that_the_load_names_continues_ranger2020s_decay():
    theirs = ranger2020(weight_decay=0.1)
    with pytest.warns(UserWarning, match="ranger2020 scales decay") as caught:
        continuing(theirs)
    rule = eval(str(caught[0].message).partition("rule=")[2].removesuffix("."), {"spec": spec})
    ours = continuing(theirs, rule=rule, compile=False)
    assert_same(*(weights(train(x, 100, start=8)) for x in (ours, theirs)), tolerance=1e-5)


@pytest.mark.parametrize("case", [*CASES[:2], {"gc_loc": False}], ids=" ".join)
@pytest.mark.parametrize("wrap", [lambda f: f, torch.compile(fullgraph=True, backend="eager")])
def test_functional_takes_them(case, wrap):
    torch.compiler.reset()
    rule = spec.RANGER.edit({spec.g_bar: spec.row_sum / spec.row_width})  # with none lowered yet
    params, step = [x.detach() for x in parameters(dtype=F64)], wrap(functional.step)
    state = functional.init(params, adanorm="adanorm" in case)
    for t in range(20):
        grads = [x * 0.5 ** (t % 7) for x in gradients(params, t)]
        params, state = step(params, grads, state, rule=rule, **SGD, **case)
    optimizer = fading(Ranger(parameters(dtype=F64), compile=False, **SGD, **case), 20)
    assert_same([{"param": x} for x in params], weights(optimizer), tolerance=1e-10)


def test_those_that_are_off_leave_the_rule_and_the_groups_alone():
    off = {"adam_debias": False, "adanorm": False, "gc_loc": True}
    assert Ranger([{"params": parameters(), **off}]).rule is spec.RANGER
    assert repr(Ranger(parameters(), **off)) == repr(Ranger(parameters()))


@pytest.mark.parametrize("case", [*CASES[:2], {"gc_loc": False}], ids=" ".join)
@pytest.mark.parametrize("how", ["step", "graph", "load", "copy"])
def test_one_can_be_turned_on_in_mid_run(case, how):
    torch.compiler.reset()
    ours = Ranger(parameters(dtype=F64), compile=False, **SGD)
    wanted = Ranger(parameters(dtype=F64), compile=False, **SGD, **case)
    wanted.param_groups[0] |= {name: not value for name, value in case.items()}
    if how == "graph":
        ours.step = torch.compile(ours.step, fullgraph=True, backend="eager")
    for optimizer in ours, wanted:
        fading(optimizer, 4).param_groups[0].update(case)
    if how == "load":
        ours = continuing(ours, compile=False)
    elif how == "copy":
        ours = copy.deepcopy(ours)
    assert_same(*(fading(x, 12, start=4) for x in (ours, wanted)), tolerance=1e-12)


def test_a_load_takes_those_that_were_off_and_keeps_their_state():
    first = fading(Ranger(parameters(), adanorm=True, compile=False, **SGD), 5)
    first.param_groups[0]["adanorm"] = False
    second = continuing(first, gc_loc=False, adam_debias=True, compile=False)
    for optimizer in first, second:
        fading(optimizer, 2, start=5).param_groups[0]["adanorm"] = True
    assert_same(fading(second, 7, start=7), fading(first, 7, start=7))


def test_overwritten_weights_are_kept_when_the_update_is_centred():
    optimizer = train(Ranger(parameters(), gc_loc=False, adam_debias=True, compile=False), 10)
    params_of(optimizer)[0].data.fill_(9)
    assert params_of(train(optimizer, 2))[0].min() > 8.99


def test_call_sites_of_other_rangers_run():
    ours = Ranger(parameters(), N_sma_threshhold=7, foreach=True, fused=False)
    assert repr(ours) == repr(Ranger(parameters(), n_sma_threshold=7))
    ours.add_param_group({"params": [torch.ones(2)], "N_sma_threshhold": 9})
    assert ours.param_groups[1]["n_sma_threshold"] == 9
    with pytest.raises(ValueError, match="by position"):
        Ranger(parameters(), 1e-3, 0.5, 6)
    with pytest.raises(TypeError, match="not both"):
        Ranger(parameters(), N_sma_threshhold=7, n_sma_threshold=8)
    with pytest.raises(ValueError, match="adanorm must be"):
        ours.add_param_group({"params": [torch.ones(2)], "adanorm": "yes"})
    assert ours.rule is spec.RANGER


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_sync_lookahead_does_what_a_sync_would_have(device, dtype):
    def make(k):
        params = parameters(device=device, dtype=dtype)
        return train(Ranger(params, k=k, alpha=torch.tensor([0.25]), compile=False, **SGD), 4)

    early = make(k=6)
    early.sync_lookahead()
    assert_same(joined(snapshot(early)), joined(snapshot(make(k=4))), tolerance=1e-6)
    params_of(early)[0].data.fill_(900)
    early.sync_lookahead()
    assert (params_of(early)[0] == 900).all()
