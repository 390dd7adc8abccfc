"""The time of a whole update: clipping by the gradients' norm, and then the step."""

import copy
from functools import partial
from statistics import geometric_mean, median

import torch

from bench.timing import (
    CYCLE,
    PEERS,
    Run,
    adamw,
    checked,
    compiled_pytorch_optimizer,
    in_turn,
    interleave,
    ours,
    spread,
)
from bench.workloads import SHAPES

LARGE = "ResNet-50", "DistilBERT", "ViT-B", "DLRM"
SMALLER = "MobileNetV2", "DenseNet-121", "ConvNeXt-Atto", "LoRA r=4", "500 tiny", "MLP"
clipping = partial(ours, max_grad_norm=1.0)


def after_clipping(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]

    def update():
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return update


def _cycles(runs):
    return {key: run.queued_cycle if run.cuda else run.cycle for key, run in runs.items()}


def clipped(device):
    """max_grad_norm, against clip_grad_norm_ and then fused AdamW or the fastest eager peer"""
    for name in *LARGE, *SMALLER:
        builders = {
            key: partial(Run, make, SHAPES[name], device, wrap=after_clipping)
            for key, make in {"AdamW": adamw, **PEERS}.items()
        }
        builders["ours"] = partial(checked, clipping, SHAPES[name], device)
        builders["plain"] = partial(Run, ours, SHAPES[name], device)
        passes = [interleave(_cycles(in_turn(builders, -turn)), 1, rounds=3) for turn in range(3)]
        ratios = [ms["ours"] / ms["AdamW"] for ms in passes]
        yield {
            "workload": name,
            "ms": median(ms["ours"] for ms in passes),
            "time / clip and AdamW": median(ratios),
            "range": spread(ratios, digits=2),
            "x faster than clip and peer": median(
                min(ms[x] for x in PEERS) / ms["ours"] for ms in passes
            ),
            "time / our step alone": median(ms["ours"] / ms["plain"] for ms in passes),
        }


def compiled_peer(device):
    """Against pytorch_optimizer's compiled mode, which needs torch 2.16 and starts slowly"""
    rows = []
    for name in ("DistilBERT", "ResNet-50", "ConvNeXt-Atto", "LoRA r=8"):
        torch.compiler.reset()
        runs = {"ours": checked(ours, SHAPES[name], device)}
        runs["clipping"] = checked(clipping, SHAPES[name], device)
        peer = Run(compiled_pytorch_optimizer, SHAPES[name], device)
        start = CYCLE * (peer.cycle() + peer.cycle())
        runs["peer"], runs["clip and peer"] = peer, copy.copy(peer)
        runs["clip and peer"].step = after_clipping(peer.optimizer)
        passes = [interleave(_cycles(runs), 2) for _ in range(5)]
        speed_ups = [ms["clip and peer"] / ms["clipping"] for ms in passes]
        rows.append(
            {
                "workload": name,
                "step: x faster": median(ms["peer"] / ms["ours"] for ms in passes),
                "clip and step: x faster": median(speed_ups),
                "range": spread(speed_ups),
                "its first 12 steps, s": start,
            }
        )
        yield rows[-1]
    means = {x: geometric_mean(row[x] for row in rows) for x in rows[0] if x.endswith("faster")}
    yield {"workload": "Geometric mean", **means}
