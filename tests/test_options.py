import numpy as np
import pytest
import torch

from ranger_compiled import Ranger
from tests.training import assert_same, parameters, snapshot, train

BAD = [
    ("n_sma_threshold", 3),
    ("k", 0),
    ("k", 2.5),
    ("lr", float("nan")),
    ("lr", None),
    ("lr", "fast"),
    ("lr", torch.tensor(float("nan"))),
    ("lr", torch.ones(2)),
    ("betas", (0.9, 0.5)),
    ("betas", (1, 0.999)),
    ("betas", 0.9),
    ("betas", (0.9,)),
    ("alpha", 1.5),
    ("eps", float("inf")),
    ("weight_decay", -0.1),
    ("use_gc", "no"),
    ("state_dtype", torch.float16),
    ("seed", -1),
]


@pytest.mark.parametrize(("name", "value"), BAD)
def test_a_bad_value_is_named_wherever_it_is_given(name, value):
    with pytest.raises(ValueError, match=name):
        Ranger(parameters(), **{name: value})
    with pytest.raises(ValueError, match=name):
        Ranger([{"params": parameters(), name: value}])
    optimizer = train(Ranger(parameters(), compile=True), 7)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": parameters(), name: value})
    optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match=name):
        optimizer.step()
    assert_same(optimizer, before)


def test_a_negative_lr_is_refused_unless_a_schedule_ends_on_it():
    for lr in (-1, torch.tensor(-1.0)):
        with pytest.raises(ValueError, match="lr must be"):
            Ranger(parameters(), lr=lr)
    optimizer = Ranger(parameters(), compile=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.01, total_steps=20, anneal_strategy="linear"
    )
    train(optimizer, 20, step=lambda: (optimizer.step(), scheduler.step()))
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert {state["step"] for state in train(optimizer, 1).state.values()} == {21}


@pytest.mark.parametrize("name", ["N_sma_threshold", "adanrom", "weight_decy"])
def test_an_unknown_keyword_is_named(name):
    with pytest.raises(TypeError, match=name):
        Ranger(parameters(), **{name: 1})


def test_values_as_config_files_give_them_are_the_same_as_clean_ones():
    messy = Ranger(
        parameters(), lr="1e-2", betas=[0.9, np.float64(0.99)], k=4.0, use_gc=0, compile=True
    )
    clean = Ranger(parameters(), lr=0.01, betas=(0.9, 0.99), k=4, use_gc=False, compile=True)
    assert repr(messy) == repr(clean)
    assert_same(train(messy, 9), train(clean, 9))


def test_a_parameter_listed_twice_is_refused():
    with pytest.raises(ValueError, match="twice"), pytest.warns(UserWarning, match="duplicate"):
        Ranger(parameters() * 2)
