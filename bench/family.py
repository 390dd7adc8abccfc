"""Ranger21, against `pytorch_optimizer`'s and fused AdamW."""

from functools import partial
from statistics import median

import pytorch_optimizer
import torch

from bench.timing import Run, adamw, checked, in_turn, interleave
from bench.workloads import SHAPES
from ranger_compiled import Ranger21

RUN = {"num_iterations": 10**6, "num_warm_up_iterations": 0}
PEERS = {
    "loop": partial(pytorch_optimizer.Ranger21, foreach=False, **RUN),
    "foreach": partial(pytorch_optimizer.Ranger21, foreach=True, **RUN),
}


def ours(params, **options):
    return Ranger21(params, **{"compile": True, **RUN, **options})


def ranger21(device):
    """Ranger21, against the peer's faster eager mode and fused AdamW"""
    for name in "ResNet-50", "DistilBERT", "MobileNetV2", "LoRA r=8", "500 tiny":
        builders = {x: partial(Run, y, SHAPES[name], device) for x, y in PEERS.items()}
        builders["AdamW"] = partial(Run, adamw, SHAPES[name], device)
        builders["ours"] = partial(checked, ours, SHAPES[name], device)
        runs = in_turn(builders, 0)
        ms = interleave({key: run.cycle for key, run in runs.items()}, 3)
        yield {
            "workload": name,
            "ms": ms["ours"],
            "x faster than peer": min(ms[x] for x in PEERS) / ms["ours"],
            "time / AdamW": ms["ours"] / ms["AdamW"],
        }


def _compiled_peer(params):
    model = torch.nn.ParameterList(params)
    params[:] = model
    return pytorch_optimizer.create_optimizer(model, "ranger21", compile=True, **RUN)


def compiled_ranger21(device):
    """Ranger21, against the peer's compiled mode, which needs torch 2.16 and starts slowly"""
    for name in "DistilBERT", "ConvNeXt-Atto":
        torch.compiler.reset()
        runs = checked(ours, SHAPES[name], device), Run(_compiled_peer, SHAPES[name], device)
        passes = [interleave({i: x.cycle for i, x in enumerate(runs)}, 1, 2) for _ in range(3)]
        yield {"workload": name, "x faster than peer": median(ms[1] / ms[0] for ms in passes)}
