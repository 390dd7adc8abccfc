import copy
import io

import numpy as np
import pytest
import pytorch_optimizer
import pytorch_ranger
import torch

from ranger_compiled import Ranger
from tests import rules
from tests.training import ROOT, assert_same, parameters, params_of, snapshot, train

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:This overload of")


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resumed(optimizer, **options):
    fresh = Ranger([x.detach().clone() for x in params_of(optimizer)], **options)
    fresh.load_state_dict(through_a_file(optimizer.state_dict()))
    return fresh


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, None), (BF16, None), (BF16, BF16)]
)
def test_resuming_at_any_step_is_bit_equal(device, compile, dtype, state_dtype):
    def make():
        return Ranger(
            parameters(device=device, dtype=dtype),
            0.1,
            state_dtype=state_dtype,
            seed=3,
            compile=compile,
        )

    unbroken = train(make(), 19)
    for stop in range(13):
        assert_same(
            train(
                resumed(train(make(), stop), state_dtype=state_dtype, compile=compile),
                19 - stop,
                start=stop,
            ),
            unbroken,
        )


@pytest.mark.filterwarnings("ignore:The checkpoint's state_dtype")
def test_a_version_1_file_opens_whole():
    saved = torch.load(ROOT / "tests/optimizer/version_1.pt", weights_only=True)
    optimizer = Ranger([{"params": [x]} for x in saved["params"]], compile=True)
    optimizer.load_state_dict(saved["optimizer"])
    again = optimizer.state_dict()
    groups = [x | {"format_version": 2} for x in saved["optimizer"]["param_groups"]]
    assert again["param_groups"] == groups
    torch.testing.assert_close(again["state"], saved["optimizer"]["state"], rtol=0, atol=0)
    torch.testing.assert_close(
        params_of(train(optimizer, 6, start=8))[0], saved["first_after_6_more"]
    )


def test_the_mode_is_not_saved_and_the_loaded_state_is_a_copy():
    compiled, eager = (train(Ranger(parameters(), compile=mode), 8) for mode in (True, False))
    assert compiled.state_dict()["param_groups"] == eager.state_dict()["param_groups"]
    before = snapshot(compiled)
    eager.load_state_dict(compiled.state_dict())
    train(eager, 1)
    assert_same(compiled, before)
    assert eager.explain().eager == ["eager: compile=False"]


def test_frozen_parameters_take_no_room_and_unused_ones_get_no_state():
    params = parameters([(3,), (1000, 1000), (10,)])
    params[0].grad = torch.ones(3)
    params[1].requires_grad_(False)
    optimizer = Ranger(params, compile=True)
    optimizer.step()
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    assert file.tell() < 10_000
    assert len(resumed(optimizer).state) == 1


def test_a_tensor_lr_stays_the_same_tensor():
    lr = torch.tensor(0.5)
    optimizer = resumed(train(Ranger(parameters(), lr=torch.tensor(0.25), compile=True), 1), lr=lr)
    assert optimizer.param_groups[0]["lr"] is lr
    assert lr == 0.25


def test_user_hooks_see_the_whole_checkpoint():
    optimizer, seen = train(Ranger(parameters(), compile=True), 3), []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda x: seen.append(len(x.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [4]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x["state"][2].update(exp_avg=torch.ones(2)), r"exp_avg is .*\(2,\)"),
        (lambda x: x["state"][3].pop("slow_buffer"), "lacks slow_buffer"),
        (lambda x: x["state"][3].pop("step"), "lacks step"),
        (lambda x: x["state"][3].update(step=2.5), "whole number"),
        (lambda x: x["state"].update({9: x["state"][0]}), "none of its groups"),
        (lambda x: x["param_groups"][0].update(format_version=3), "version 3"),
        (lambda x: x["param_groups"][0].update(format_version=(2, (3, 0.0))), "damaged"),
        (lambda x: x["param_groups"][0].update(k=0), "k must be"),
        (lambda x: x["param_groups"][0].pop("alpha"), "lacks alpha"),
        (lambda x: x["param_groups"][0]["params"].pop(), r"\[3\] parameters"),
        (lambda x: x.pop("state"), "'state'"),
        (lambda x: x.update(train(torch.optim.AdamW(parameters()), 1).state_dict()), "not from"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(damage, message):
    checkpoint = train(Ranger(parameters(dtype=BF16), lr=0.5, compile=True), 3).state_dict()
    optimizer = train(Ranger(parameters(dtype=BF16), compile=True), 8)
    before, groups = snapshot(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(optimizer, before)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("stop", [0, 3, 8])
@pytest.mark.parametrize(
    ("peer", "theirs", "ours", "taken"),
    [
        (
            pytorch_optimizer.Ranger,
            {"degenerated_to_sgd": True},
            {"degenerated_to_sgd": True},
            "use_gc=True",
        ),
        (pytorch_ranger.Ranger, {"N_sma_threshhold": 7}, {"use_gc": False}, "use_gc=False"),
    ],
)
def test_another_rangers_run_goes_on_along_the_same_path(stop, peer, theirs, ours, taken):
    other = train(peer(parameters(), lr=0.1, k=4, alpha=0.3, weight_decay=0.1, **theirs), stop)
    with pytest.warns(UserWarning, match=taken) as warnings:
        optimizer = resumed(other, compile=True, **ours)
    assert len(warnings) == 1
    torch.testing.assert_close(
        params_of(train(optimizer, 20, start=stop)), params_of(train(other, 20, start=stop))
    )
    assert_same(resumed(optimizer), optimizer)


def test_groups_that_shared_a_tensor_lr_get_their_own_rates_back():
    def make(*rates):
        return Ranger([{"params": parameters(), "lr": lr} for lr in rates])

    optimizer = make(*[torch.tensor(1.0)] * 2)
    optimizer.load_state_dict(make(0.25, 0.5).state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.25, 0.5]


def test_asking_a_new_optimizer_for_its_state_binds_it_to_nothing():
    params = [*parameters([(2,), (2,)]), torch.nn.UninitializedParameter()]
    optimizer = Ranger(params, compile=True)
    optimizer.state_dict()
    wanted = parameters([(3,), (4,)])
    params[0].data = wanted[0].detach().clone()
    optimizer.param_groups[0]["params"] = [params[0], wanted[1]]
    assert len(train(optimizer, 7).state_dict()["state"]) == 2
    assert_same(optimizer, train(Ranger(parameters([(3,), (4,)]), compile=True), 7))


def test_a_checkpoint_loaded_in_inference_mode_trains(compile):
    original = train(Ranger(parameters(), compile=compile), 7)
    optimizer = resumed(original, compile=compile)
    with torch.inference_mode():
        optimizer.load_state_dict(original.state_dict())
    assert_same(train(optimizer, 6), train(original, 6))


def test_a_change_of_state_dtype_is_announced():
    with pytest.warns(UserWarning, match="state_dtype=None replaces torch.bfloat16"):
        resumed(train(Ranger(parameters(), compile=True), 1), state_dtype=BF16)


def test_keys_that_another_ranger_ignored_stay_ignored():
    groups = [{"params": parameters(), "use_gc": False, "N_sma_threshhold": 9}]
    other = train(pytorch_optimizer.Ranger(groups, weight_decouple=False), 3)
    with pytest.warns(UserWarning, match="use_gc=True"):
        (group,) = resumed(other).param_groups
    assert (group["use_gc"], group["n_sma_threshold"], group["weight_decouple"]) == (True, 5, False)


def test_group_options_that_pytorch_ranger_ignored_are_announced():
    groups = [{"params": parameters()}, {"params": parameters(), "alpha": 0.9}]
    checkpoint = pytorch_ranger.Ranger(groups).state_dict()
    with pytest.warns(UserWarning, match="groups differ in alpha"):
        Ranger([{"params": parameters()} for _ in groups]).load_state_dict(checkpoint)


def test_checkpoints_do_not_mix_with_slow_weights():
    optimizer = train(Ranger(parameters(), compile=True), 8)
    checkpoint = optimizer.state_dict()
    with optimizer.slow_weights():
        with pytest.warns(UserWarning, match="will not resume the same run"):
            optimizer.state_dict()
        with pytest.raises(RuntimeError, match="inside slow_weights"):
            optimizer.load_state_dict(checkpoint)


def test_a_relative_of_ranger_is_refused():
    with pytest.raises(ValueError, match="not from"):
        resumed(train(pytorch_ranger.RangerVA(parameters()), 3))


def test_options_and_counts_are_saved_as_plain_values():
    optimizer = train(Ranger(parameters(), lr=torch.tensor(0.25), compile=True), 3)
    optimizer.param_groups[0]["eps"] = np.float64(0.5)
    optimizer.state[params_of(optimizer)[0]]["step"] = torch.tensor(3.0)
    saved = optimizer.state_dict()
    (group,) = saved["param_groups"]
    values = group["lr"], group["eps"], saved["state"][0]["step"]
    assert [(type(x), x) for x in values] == [(float, 0.25), (float, 0.5), (int, 3)]


def test_options_and_counts_are_loaded_as_plain_values():
    optimizer = train(Ranger(parameters(), compile=True), 3)
    saved = optimizer.state_dict()
    saved["param_groups"][0].update(lr="0.25", k=4.0)
    saved["state"][0]["step"] = torch.tensor(3.0)
    optimizer.load_state_dict(saved)
    (group,) = optimizer.param_groups
    values = group["lr"], group["k"], optimizer.state[params_of(optimizer)[0]]["step"]
    assert [(type(x), x) for x in values] == [(float, 0.25), (int, 4), (int, 3)]


def test_an_unused_parameter_has_an_entry_like_a_used_one_and_a_frozen_one_has_none():
    used, _, frozen = params = parameters([(3, 4)] * 3)
    frozen.requires_grad_(False)
    used.grad = torch.ones_like(used)
    optimizer = Ranger(params, rule=rules.TOTALS, compile=False)
    optimizer.step()
    shapes = {
        key: {name: torch.as_tensor(x).shape for name, x in state.items()}
        for key, state in optimizer.state_dict()["state"].items()
    }
    assert shapes == {0: shapes[0], 1: shapes[0]}


def test_a_checkpoint_whose_states_are_all_empty_is_refused():
    optimizer = train(Ranger(parameters(), compile=True), 3)
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="every state in the checkpoint is empty"):
        optimizer.load_state_dict({**saved, "state": {key: {} for key in saved["state"]}})


def test_a_checkpoint_of_another_precision_gains_a_zero_residual_or_loses_its_own(monkeypatch):
    wide, narrow = (
        train(Ranger(parameters(dtype=x), compile=False), 8) for x in (torch.float32, BF16)
    )
    from_wide, from_narrow = wide.state_dict(), narrow.state_dict()
    monkeypatch.setattr(torch, "empty_like", torch.ones_like)  # new memory is often 0 by chance
    narrow.load_state_dict(from_wide)
    wide.load_state_dict(from_narrow)
    assert [bool(state["residual"].any()) for state in narrow.state.values()] == [False] * 4
    assert ["residual" in state for state in wide.state.values()] == [False] * 4


def test_the_users_own_entries_are_loaded_and_share_no_memory():
    optimizer = train(Ranger(parameters([(3, 4)]), compile=True), 3)
    (param,), mask = params_of(optimizer), torch.rand(3, 4) > 0.5
    optimizer.state[param].update(mask=mask, note="pruned")
    optimizer.load_state_dict(optimizer.state_dict())
    state = optimizer.state[param]
    assert state["note"] == "pruned"
    torch.testing.assert_close(state["mask"], mask)
    assert state["mask"].data_ptr() != mask.data_ptr()


def test_a_load_fills_every_option_that_is_a_tensor():
    decay, beta1 = torch.tensor(0.0), torch.tensor(0.0)
    optimizer = Ranger(parameters(), weight_decay=decay, betas=(beta1, 0.9))
    optimizer.load_state_dict(
        Ranger(parameters(), weight_decay=0.5, betas=(0.25, 0.9)).state_dict()
    )
    (group,) = optimizer.param_groups
    assert group["weight_decay"] is decay and group["betas"][0] is beta1
    assert (decay, beta1) == (0.5, 0.25)
