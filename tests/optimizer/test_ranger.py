"""It behaves as a `torch.optim` optimizer does."""

import copy
import pickle

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from ranger_compiled import Ranger, functional
from ranger_compiled.kernels import cache
from tests.training import assert_same, gradients, parameters, params_of, snapshot, train


@pytest.fixture
def make(device, compile):
    return lambda lr=0.1, dtype=torch.float32: Ranger(
        parameters(device=device, dtype=dtype), lr, compile=compile
    )


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_steps_the_same_and_shares_nothing(make, clone):
    original = train(make(), 4)
    twin, before = clone(original), snapshot(original)
    train(twin, 9, start=4)
    assert_same(original, before)
    assert_same(twin, train(original, 9, start=4))


def test_a_closure_runs_with_gradients_on_and_its_loss_is_returned(make):
    optimizer = make()
    param = params_of(optimizer)[0]

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure=closure) == param.square().sum()
    assert optimizer.state[param]["step"] == 1
    assert len(optimizer.state) == 1


def test_hooks_and_the_profiler_see_each_step_once(make):
    optimizer, seen = make(), []
    with optimizer.register_step_pre_hook(lambda *call: seen.append(("pre", *call))):
        optimizer.step(None)
    with register_optimizer_step_post_hook(lambda *call: seen.append(("post", *call))):
        optimizer.step(closure=None)
    assert seen == [
        ("pre", optimizer, (optimizer, None), {}),
        ("post", optimizer, (optimizer,), {"closure": None}),
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()] == ["Optimizer.step#Ranger.step"]


def test_a_group_added_in_mid_run_starts_its_own_warm_up(make, device):
    optimizer = train(make(), 7)
    optimizer.add_param_group({"params": parameters(device=device), "lr": 0.3})
    assert_same(snapshot(train(optimizer, 8))[4:], train(make(0.3), 8))


def test_a_change_of_use_gc_takes_effect(make):
    optimizer = train(make(), 1)
    optimizer.param_groups[0]["use_gc"] = False
    moment = optimizer.state[params_of(optimizer)[0]]["exp_avg"]
    assert moment.sum(1).abs().max() < 1e-6
    train(optimizer, 1)
    assert moment.sum(1).abs().max() > 0.1


def test_a_tensor_lr_is_read_at_each_step(make, device):
    lr = torch.tensor(0.5, device=device)
    ours, plain = train(make(lr), 7), train(make(0.5), 7)
    lr.fill_(0.25)
    plain.param_groups[0]["lr"] = 0.25
    assert_same(train(ours, 7), train(plain, 7), tolerance=1e-6)


@pytest.mark.filterwarnings("error::UserWarning")
def test_one_cycle_changes_lr_and_beta1_without_a_compile(make):
    train(make(), 1)
    kernels, optimizer = dict(cache._kernels), make()
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=21)
    params = [x.detach().clone() for x in params_of(optimizer)]
    state = functional.init(params)
    for t in range(20):
        options = {name: optimizer.param_groups[0][name] for name in ("lr", "betas")}
        params, state = functional.step(params, gradients(params, t), state, **options)
        train(optimizer, 1, start=t)
        scheduler.step()
    torch.testing.assert_close(params_of(optimizer), params)
    assert cache._kernels == kernels


def test_grad_scaler_skips_an_overflow_whole(make, device):
    optimizer, scaler = train(make(), 5), torch.amp.GradScaler(device, init_scale=8)
    weight = params_of(optimizer)[0]

    def step(size):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = (weight @ weight.t() * size).float().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    before = snapshot(optimizer)
    step(1e30)
    assert_same(optimizer, before)
    step(1)
    assert optimizer.state[weight]["step"] == 6
    assert not torch.equal(weight.cpu(), before[0]["param"])


def test_a_step_in_backward_gives_the_same_weights_and_compiles_nothing(make, compile):
    whole = train(make(), 13)
    kernels, params = dict(cache._kernels), params_of(make())
    optimizers = {p: Ranger([p], lr=0.1, compile=compile) for p in params}
    for param in params:
        param.register_post_accumulate_grad_hook(
            lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[0]
        )
    for t in range(13):
        torch.autograd.backward(params, gradients(params, t))
    assert_same([snapshot(x)[0] for x in optimizers.values()], whole)
    assert cache._kernels == kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_slow_weights_are_shown_and_then_undone_even_after_an_exception(make, dtype):
    optimizer = train(make(dtype=dtype), 9)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside slow_weights"), optimizer.slow_weights():
        with optimizer.slow_weights():
            pass
        for param, old in zip(params_of(optimizer), before, strict=True):
            assert torch.equal(param.cpu(), old["slow_buffer"].to(dtype))
        assert not torch.equal(params_of(optimizer)[0].cpu(), before[0]["param"])
        optimizer.step()
    assert_same(optimizer, before)
    assert_same(train(optimizer, 4, start=9), train(make(dtype=dtype), 13))


def test_before_the_first_step_the_slow_weights_are_the_weights(make, device):
    optimizer = make()
    optimizer.state_dict()
    with optimizer.slow_weights():
        torch.testing.assert_close(params_of(optimizer), parameters(device=device), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resetting_slow_weights_keeps_pruned_weights_pruned(make, dtype):
    optimizer = train(make(dtype=dtype), 9)
    param = params_of(optimizer)[0]
    param.data.zero_()
    optimizer.reset_slow_weights()
    optimizer.param_groups[0]["lr"] = 0
    train(optimizer, 4)
    assert not param.any()


def test_slow_weights_survive_a_cast_of_the_model_and_reach_into_autocast(device):
    model = torch.nn.Linear(37, 5).to(device)
    optimizer = train(Ranger(model.parameters(), lr=10, compile=True), 9)
    optimizer.zero_grad()
    before, x = snapshot(optimizer), torch.ones(1, 37, device=device)
    with torch.autocast(device):
        fast = model(x)
        with optimizer.slow_weights():
            assert not torch.equal(model(x), fast)
            model.half().float()
        assert torch.equal(model(x), fast)
    assert_same(optimizer, before)


def _forget_a_parameter(optimizer):
    del optimizer.state[params_of(optimizer)[0]]


def _mend_a_bad_option(optimizer):
    optimizer.param_groups[0].update(lr=0.3, k=0)
    with pytest.raises(ValueError, match="k must"):
        optimizer.step()
    optimizer.param_groups[0]["k"] = 3


EDITS = {
    "betas in place": lambda x: x.param_groups[0]["betas"].__setitem__(0, 0.5),
    "groups reversed": lambda x: x.param_groups.reverse(),
    "group removed": lambda x: x.param_groups.pop(0),
    "named group grown": lambda x: x.param_groups[0]["params"].extend(parameters([(2, 3)])),
    "state deleted": _forget_a_parameter,
    "bad option mended": _mend_a_bad_option,
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_between_steps_leaves_nothing_stale(compile, edit):
    named = [(f"weight{i}", x) for i, x in enumerate(parameters())]
    groups = [{"params": named[:2], "lr": 0.1}, {"params": named[2:], "k": 4}]
    optimizer = Ranger(groups, compile=compile)
    optimizer.param_groups[0]["betas"] = [0.9, 0.99]
    edit(train(optimizer, 7))
    fresh = copy.deepcopy(optimizer)  # a copy has no plan, and has read no options
    assert_same(train(optimizer, 7, start=7), train(fresh, 7, start=7))


def test_state_may_be_cleared_after_an_early_checkpoint(compile):
    optimizer = Ranger(parameters(), compile=compile)
    optimizer.state_dict()
    optimizer.state[params_of(optimizer)[0]].clear()
    assert_same(train(optimizer, 7), train(Ranger(parameters(), compile=compile), 7))


def test_after_a_reset_a_sync_has_no_residual_to_pull_the_slow_weights_towards(make):
    optimizer = train(make(dtype=torch.bfloat16), 9)
    optimizer.reset_slow_weights()
    optimizer.param_groups[0]["lr"] = 0
    for param, state in train(optimizer, 4).state.items():
        assert torch.equal(state["slow_buffer"], param.float())


def test_seeds_that_differ_only_in_their_high_bits_round_differently():
    first, second = (
        snapshot(train(Ranger(parameters(), state_dtype=torch.bfloat16, seed=x, compile=False), 3))
        for x in (1, 1 + 2**40)
    )
    assert not torch.equal(first[0]["exp_avg"], second[0]["exp_avg"])
