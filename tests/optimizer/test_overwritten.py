"""Weights that the user sets in mid-run are kept, and no other run changes."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ranger_compiled import Ranger, options
from ranger_compiled.ir import reach
from ranger_compiled.runtime.ledger import Ledger
from tests import rules
from tests.training import assert_same, gradients, parameters, params_of, snapshot, train

WRITES = {
    "copy_": lambda p, x: p.detach().copy_(x),
    "data": lambda p, x: p.data.copy_(x),
    "new tensor": lambda p, x: setattr(p, "data", x.clone()),
}
PRECISIONS = (
    (torch.float32, None),
    (torch.float32, torch.bfloat16),
    (torch.bfloat16, None),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, None),
    (torch.float64, None),
)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_near(params, values, atol=0.05):
    for param, value in zip(params, values, strict=True):
        torch.testing.assert_close(param.detach(), value, rtol=0, atol=atol)


def test_a_weight_with_no_gradient_stays_exactly_as_it_was_set(compile):
    param = torch.zeros(3, requires_grad=True)
    optimizer, param.grad = Ranger([param], compile=compile), torch.zeros(3)
    optimizer.step()
    param.data.fill_(1)
    for _ in range(5):
        optimizer.step()
    assert param.tolist() == [1, 1, 1]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("at", [1, 6, 8, 11])
def test_loaded_weights_are_kept(device, compile, write, at):
    optimizer = train(Ranger(parameters(device=device), compile=compile), at)
    loaded = [x + 3 for x in gradients(params_of(optimizer), 99)]
    for param, value in zip(params_of(optimizer), loaded, strict=True):
        WRITES[write](param, value)
    assert_near(params_of(train(optimizer, 12, at)), loaded)


LAYOUTS = {
    "narrow": lambda x: x(40, 3),
    "wide": lambda x: x(4, 2500),
    "one column": lambda x: x(9, 1),
    "channels last": lambda x: x(6, 4, 3, 3).contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x(7, 12).t(),
    "permuted": lambda x: x(3, 5, 4).permute(1, 0, 2),
    "with gaps": lambda x: x(6, 10)[:, ::2],
}


@pytest.mark.parametrize("use_gc", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_row_restarts_whole_and_alone(device, compile, layout, use_gc):
    runs = []
    for is_by_hand in False, True:
        torch.manual_seed(0)
        params = [LAYOUTS[layout](lambda *x: torch.randn(x).to(device)) for _ in range(3)]
        optimizer = Ranger([x.requires_grad_() for x in params], use_gc=use_gc, compile=compile)
        train(optimizer, 11)
        params[1].data[2] += 10
        if layout != "permuted":  # whose rows lie in several runs, each judged alone
            params[1].data[(2, *[0] * (params[1].ndim - 1))] -= 10 * (layout != "one column")
        if is_by_hand:
            optimizer.state[params[1]]["slow_buffer"][2] = params[1].data[2]
        runs.append(train(optimizer, 2, 11))
    assert_same(*runs)


@pytest.mark.parametrize(("dtype", "state_dtype"), [*PRECISIONS, (torch.complex64, None)])
def test_they_are_kept_in_every_precision(device, compile, dtype, state_dtype):
    params = parameters(device=device, dtype=dtype)
    optimizer = train(Ranger(params, state_dtype=state_dtype, compile=compile), 8)
    for param in params:
        param.data.fill_(8)
    assert_near(params_of(train(optimizer, 6, 8)), [torch.full_like(x, 8) for x in params], 0.2)


def test_a_grown_weight_keeps_its_new_row(compile):
    (old,) = parameters([(3, 5)])
    optimizer = train(Ranger([old], compile=compile), 8)
    new = torch.cat([old.detach(), torch.full((1, 5), 10.0)]).requires_grad_()
    optimizer.state[new] = {
        name: x if name == "step" else torch.cat([x, torch.zeros(1, 5)])
        for name, x in optimizer.state.pop(old).items()
    }
    optimizer.param_groups[0]["params"] = [new]
    assert_near([params_of(train(optimizer, 6, 8))[0][3]], [torch.full((5,), 10.0)])


def test_good_weights_replace_those_of_a_run_that_diverged(compile):
    optimizer = train(Ranger(parameters(), compile=compile), 8)
    for bad, (param, state) in zip(
        ["nan", "inf", "-inf", "0"], optimizer.state.items(), strict=True
    ):
        state["slow_buffer"].fill_(float(bad))
        param.data.fill_(2)
    params = params_of(train(optimizer, 6, 8))
    assert_near(params, [torch.full_like(x, 2) for x in params])


def test_the_best_model_is_exported_after_a_decayed_run(compile):
    optimizer = Ranger(parameters(), lr=0.01, compile=compile)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=100)
    for t in range(100):
        train(optimizer, 1)  # the same gradients, so that the weights travel
        schedule.step()
        if t == 69:
            best = [x.detach().clone() for x in params_of(optimizer)]
    before = snapshot(optimizer)
    for param, value in zip(params_of(optimizer), best, strict=True):
        param.requires_grad_(False).copy_(value)
    with optimizer.slow_weights():
        assert_near(params_of(optimizer), best, atol=0)
    for param, state in zip(params_of(optimizer), before, strict=True):
        param.copy_(state["param"])
    assert_same(optimizer, before)


def test_a_checkpoint_that_was_not_copied_does_not_undo_the_weights_restored_with_it(compile):
    param = torch.ones(4, requires_grad=True)
    optimizer = train(Ranger([param], compile=compile), 2)
    checkpoint = optimizer.state_dict()
    param.data.fill_(9)
    train(optimizer, 12, 2)
    param.data.fill_(1)
    optimizer.load_state_dict(checkpoint)
    assert_near(params_of(train(optimizer, 6, 2)), [torch.ones(4)])


def test_the_work_of_another_optimizer_is_kept(compile):
    optimizer = train(Ranger(parameters(), compile=compile), 8)
    train(torch.optim.SGD(params_of(optimizer), lr=0.1), 20)
    theirs = [x.detach().clone() for x in params_of(optimizer)]
    assert_near(params_of(train(optimizer, 6, 8)), theirs, atol=0.01)


@pytest.mark.parametrize("how", ["state_dict", "pickle", "deepcopy"])
def test_an_edit_is_judged_alike_after_a_resume(compile, how):
    first = train(Ranger(parameters(), lr=0.1, compile=compile), 9)
    for param in params_of(first):
        param.data.add_(gradients([param], 99)[0] * 0.02)  # some rows are within reach
    if how == "state_dict":
        second = Ranger(copy.deepcopy(params_of(first)), compile=compile)
        second.load_state_dict(saved(first))
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    assert_same(train(first, 9, 9), train(second, 9, 9))
    assert saved(first)["param_groups"] == saved(second)["param_groups"]


def test_an_edit_is_kept_with_the_rate_on_a_device(compile, monkeypatch):
    plain = train(Ranger(parameters(), lr=0.01, compile=compile), 8)
    monkeypatch.setattr(options, "_is_readable", lambda _: False)
    held = train(Ranger(parameters(), lr=torch.tensor(0.01), compile=compile), 8)
    for optimizer in plain, held:
        params_of(optimizer)[0].data[1] = 5
        train(optimizer, 6, 8)
    assert_same(held, plain, tolerance=1e-6)
    reaches = [saved(x)["param_groups"][0]["format_version"][1] for x in (held, plain)]
    assert reaches[0] == pytest.approx(reaches[1])


def test_a_parameter_that_moves_to_a_slower_group_brings_its_reach(compile):
    def run():
        fast, *rest = parameters()
        groups = [{"params": [fast], "lr": 1.0}, {"params": rest, "lr": 1e-6}]
        optimizer = train(Ranger(groups, compile=compile), 10)
        optimizer.param_groups[1]["params"].insert(0, optimizer.param_groups[0]["params"].pop())
        return train(optimizer, 4, 10)

    with unguarded():
        plain = run()
    assert_same(run(), plain)


def test_explain_says_whether_they_are_kept():
    assert "weights are kept" in str(Ranger(parameters(), compile=False).explain())
    report = Ranger(parameters(), rule=rules.CAUTIOUS, compile=False).explain()
    assert "not noticed under this rule, as it changes theta_fast" in str(report)


def test_the_ledger_does_not_grow_with_the_steps():
    optimizer = train(Ranger(parameters(), compile=False), 1)
    params_of(optimizer)[0].grad = None
    for _ in range(300):
        optimizer.step()
    assert len(optimizer._ledger().entries) < 100


def unguarded():
    """Give every step the limits of one that is not a sync."""

    def advance(self, cohorts, live):
        cohorts.coefficients = [x + (0,) * len(reach.LIMITS) for x in cohorts.coefficients]

    return mock.patch.object(Ledger, "advance", advance)


def clamp(param, t):
    param.clamp_(-0.5, 0.8)


def mask(param, t):
    param.view(-1)[::2] = 0


def perturb_and_restore(param, t):
    change = gradients([param], t)[0] * 0.005
    param.add_(change).sub_(change)


CHANGES = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from([0, 1e-8, 1e-3, 0.5]),
        "betas": st.sampled_from([(0.95, 0.999), (0, 0.9), (0.5, 0.99), (0.99, 0.9)]),
        "alpha": st.sampled_from([0, 0.1, 0.5, 1]),
        "k": st.sampled_from([1, 2, 6, 11]),
        "weight_decay": st.sampled_from([0, 0.1]),
        "weight_decouple": st.booleans(),
        "fixed_decay": st.booleans(),
        "degenerated_to_sgd": st.booleans(),
        "eps": st.sampled_from([1e-12, 1e-5]),
    },
)
PHASES = st.fixed_dictionaries(
    {
        "change": CHANGES,
        "steps": st.integers(1, 14),
        "growth": st.sampled_from([0.1, 1, 1.05, 2]),  # of the gradients, from step to step
        "idle": st.sets(st.integers(0, 3), max_size=2),
        "resume": st.sampled_from([None, None, 1, 2]),  # from this format version
    }
)


@torch.no_grad()
def run(phases, edit, precision, compile):
    params = parameters(dtype=precision[0])
    optimizer, t = Ranger(params, lr=0.1, state_dtype=precision[1], compile=compile), 0
    for phase in phases:
        optimizer.param_groups[0] |= phase["change"]
        for step in range(phase["steps"]):
            for i, (param, grad) in enumerate(zip(params, gradients(params, 0), strict=True)):
                is_idle = i in phase["idle"] and step % 4
                param.grad = None if is_idle else grad * phase["growth"] ** step / 100
                if edit:
                    edit(param, t)
            optimizer.step()
            t += 1
        if phase["resume"]:
            checkpoint = saved(optimizer)
            if phase["resume"] == 1:
                checkpoint["param_groups"][0]["format_version"] = 1
            optimizer = Ranger(params, state_dtype=precision[1], compile=compile)
            optimizer.load_state_dict(checkpoint)
    with optimizer.slow_weights():
        return snapshot(optimizer)


@settings(max_examples=100)
@given(
    phases=st.lists(PHASES, min_size=2, max_size=5),
    edit=st.sampled_from([None, clamp, mask, perturb_and_restore]),
    precision=st.sampled_from(PRECISIONS),
    compile=st.booleans(),
)
def test_no_other_run_changes(phases, edit, precision, compile):
    with unguarded(), mock.patch.object(Ledger, "find", lambda *_: None):
        plain = run(phases, edit, precision, compile)
    assert_same(run(phases, edit, precision, compile), plain)
