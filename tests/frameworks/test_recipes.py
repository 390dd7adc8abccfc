"""The recipes in docs/frameworks.md, each beside the Ranger that it reproduces."""

import copy

import hydra
import lightning
import numpy as np
import omegaconf
import pandas as pd
import pytest
import pytorch_forecasting
import pytorch_ranger
import ranger_adabelief
import timm.optim
import torch
from fastai.basics import DataLoaders, Learner, ranger
from fastai.callback import schedule  # noqa: F401 (it gives Learner fit_flat_cos)

from ranger_compiled import Ranger
from tests.test_docs import blocks
from tests.training import ROOT, parameters, params_of, train

PAGE = ROOT / "docs/frameworks.md"


@pytest.fixture(scope="module")
def recipes():
    names = {}
    for _, _, code in blocks(PAGE, "python"):
        exec(code, names)
    return names


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2)
    ).double()


def assert_same_weights(*pair, tolerance=1e-9):
    torch.testing.assert_close(*[list(x.parameters()) for x in pair], rtol=0, atol=tolerance)


def test_fastai(recipes):
    data = torch.utils.data.TensorDataset(*torch.randn(64, 8, dtype=torch.float64).split(6, 1))
    loader = torch.utils.data.DataLoader(data, batch_size=4)

    def loss(output, target):
        return (output - target).square().mean().float()

    def fit(opt_func):
        learner = Learner(DataLoaders(loader, loader), network(), loss, opt_func, wd_bn_bias=True)
        with learner.no_bar(), learner.no_logging():
            learner.fit_flat_cos(3, 0.05)
        return learner.model

    assert_same_weights(fit(recipes["fastai_ranger"]), fit(ranger))


def test_timm(recipes):
    ours, theirs = network(), network()
    for optimizer in (
        recipes["timm_ranger"](ours, 0.05, 0.1),
        timm.optim.create_optimizer_v2(theirs, "lookahead_radam", 0.05, 0.1),
    ):
        train(optimizer, 20).sync_lookahead()
        train(optimizer, 20, start=20)
    assert_same_weights(ours, theirs)


def test_pytorch_forecasting(recipes):
    frame = pd.DataFrame({"time": range(60), "series": 0, "value": np.sin(np.arange(60) / 3)})
    dataset = pytorch_forecasting.TimeSeriesDataSet(
        frame,
        "time",
        "value",
        ["series"],
        max_encoder_length=6,
        time_varying_unknown_reals=["value"],
        add_relative_time_idx=True,  # or rows would have one element, which theirs freezes
    )
    loader = dataset.to_dataloader(train=False, batch_size=4)

    def fit(options):
        torch.manual_seed(0)
        model = pytorch_forecasting.RecurrentNetwork.from_dataset(dataset, **options)
        start = copy.deepcopy(model.state_dict())
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
        trainer.fit(model, loader, loader)
        assert max((x - start[name]).abs().max() for name, x in model.state_dict().items()) > 1e-3
        return model

    ours = recipes["forecasting_options"](2 * len(loader))
    assert_same_weights(fit(ours), fit(ours | {"optimizer": "ranger"}), tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:This checkpoint is from another")
def test_lessw2020s_files(recipes):
    options = {"lr": 0.05, "weight_decay": 0.1, "N_sma_threshhold": 4}
    ours = train(recipes["original"](parameters(), use_gc=False, **options), 40)
    theirs = train(pytorch_ranger.Ranger(parameters(), **options), 40)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=1e-5)

    theirs = train(ranger_adabelief.RangerAdaBelief(parameters(), adabelief=False, **options), 8)
    ours = recipes["ranger2020"]([x.detach().clone() for x in params_of(theirs)])
    ours.load_state_dict(theirs.state_dict())
    ours, theirs = (params_of(train(x, 40, start=8)) for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_hydra():
    ((_, _, text),) = blocks(PAGE, "yaml")
    ours = hydra.utils.instantiate(omegaconf.OmegaConf.create(text))(parameters())
    wanted = Ranger(parameters(), betas=(0.9, 0.99), max_grad_norm=1.0, state_dtype=torch.bfloat16)
    assert ours.state_dict()["param_groups"] == wanted.state_dict()["param_groups"]
