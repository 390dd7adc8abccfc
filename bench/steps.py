"""The time of `optimizer.step()`. Each section yields the rows of one table."""

import math
from functools import partial
from statistics import geometric_mean, median

import torch

from bench.timing import (
    CYCLE,
    PEERS,
    RIVALS,
    Run,
    adamw,
    checked,
    in_turn,
    interleave,
    ours,
    spread,
    timer,
)
from bench.workloads import MAIN, OTHERS, SHAPES, tiny


def bytes_per_element(dtype=torch.float32):
    """What a step must move on average: θ, m, v and any residual twice, g once, φ on syncs."""
    buffers = 3 if dtype.itemsize == 2 else 2  # float32, as φ is
    return 3 * dtype.itemsize + 8 * buffers + 8 / CYCLE


def elements(name):
    return sum(map(math.prod, SHAPES[name]))


def bandwidth_probe(device, size=1 << 26):
    """Return a timer of a large stream through memory, and the bytes that it moves."""
    source = torch.rand(size, device=device)
    target = source.clone()

    # A CPU copy also reads its target, so there the stream is in place.
    stream, passes = (target.copy_, 2) if device == "cuda" else (target.add_, 3)
    return timer(lambda: stream(source), device, 4), source.nbytes * passes


def _against_rivals(shapes, probe, turn):
    """Return the milliseconds of ours, AdamW, the fastest peer and any `probe`."""
    rivals = {key: partial(Run, make, shapes, "cpu") for key, make in RIVALS.items()}
    runs = in_turn({"ours": partial(checked, ours, shapes, "cpu"), **rivals}, turn)
    ms = interleave({key: run.cycle for key, run in runs.items()} | probe, seconds=2)
    calls = len(runs["ours"].optimizer._engine.tracker.plan.batches)
    return ms | {"peer": min(ms[key] for key in PEERS), "calls": calls}


def step(device, passes=5):
    """Ours against the fastest peer and fused AdamW: medians of passes minutes apart"""
    probe, probe_bytes = bandwidth_probe(device)
    workloads, results = MAIN | OTHERS, {}
    for turn in range(passes):
        for name, (shapes, kind) in workloads.items():
            probes = {"probe": probe} if kind == "large" else {}
            results.setdefault(name, []).append(_against_rivals(shapes, probes, turn))

    def ratios(name, top, bottom):
        return [ms[top] / ms[bottom] for ms in results[name]]

    speed_ups = {name: ratios(name, "peer", "ours") for name in workloads}
    for name, (_, kind) in workloads.items():
        floor = elements(name) * bytes_per_element() / probe_bytes
        yield {
            "workload": name,
            "ms": median(ms["ours"] for ms in results[name]),
            "x faster than peer": median(speed_ups[name]),
            "range": spread(speed_ups[name]),
            "time / AdamW": median(ratios(name, "ours", "AdamW")),
            "time / memory floor": (
                median(ratios(name, "ours", "probe")) / floor if kind == "large" else ""
            ),
            "kernel calls": results[name][0]["calls"],
        }
    yield {
        "workload": "Geometric mean of the first nine",
        "x faster than peer": geometric_mean(median(speed_ups[name]) for name in MAIN),
    }


def _in_groups(params, **options):
    return ours([{"params": params[i::50], "lr": 1e-3 * 0.98**i} for i in range(50)], **options)


def _replacing_weights(optimizer):
    def replace():
        for param in optimizer.param_groups[0]["params"]:
            param.data = param.data.clone()

    return replace


def _passes(builders, seconds):
    """Return the milliseconds of each run in several passes. Each is built first in one of them."""
    return [
        interleave({key: run.cycle for key, run in in_turn(builders, turn).items()}, seconds)
        for turn in range(len(builders))
    ]


def variants(device):
    """Time against the plain case (bf16: per byte moved)"""
    half = {"dtype": torch.bfloat16}
    cases = {
        "plain": (ours, {}),
        "bf16": (ours, half),
        "channels_last": (ours, {"channels_last": True}),
        "weight decay": (partial(ours, weight_decay=0.01), {}),
        "50 groups": (_in_groups, {}),
        "OneCycleLR": (
            ours,
            {"after": lambda x: torch.optim.lr_scheduler.OneCycleLR(x, 0.01, 10**6).step},
        ),
        "a third None": (ours, {"missing": True}),
    }
    for name in ("ResNet-50", "MobileNetV2", "500 tiny"):
        builders = {
            key: partial(checked, make, SHAPES[name], device, **how)
            for key, (make, how) in cases.items()
        }
        passes = _passes(builders, 2 if device == "cpu" else 0.2)
        row = {key: median(ms[key] / ms["plain"] for ms in passes) for key in cases}
        row["bf16"] *= bytes_per_element() / bytes_per_element(torch.bfloat16)
        del row["plain"]
        yield {"workload": name, **row}


def narrow_state(device):
    """bf16 weights with state_dtype=torch.bfloat16"""
    for name in ("ResNet-50", "DistilBERT", "MobileNetV2", "LoRA r=8", "500 tiny"):
        half = {"shapes": SHAPES[name], "device": device, "dtype": torch.bfloat16}
        builders = {
            "ours": partial(checked, partial(ours, state_dtype=torch.bfloat16), **half),
            "float32 state": partial(Run, ours, **half),
            "AdamW": partial(Run, adamw, **half),
        }
        passes = _passes(builders, 1)
        yield {
            "workload": name,
            "ms": median(ms["ours"] for ms in passes),
            "time / AdamW in bf16": median(ms["ours"] / ms["AdamW"] for ms in passes),
            "time / float32 state": median(ms["ours"] / ms["float32 state"] for ms in passes),
        }


def replaced(device):
    """With `p.data` replaced before each step, as SAM and some pruning code do"""
    for name in ("ResNet-50", "MobileNetV2", "500 tiny"):
        moving = {"shapes": SHAPES[name], "device": device, "after": _replacing_weights}
        builders = {key: partial(Run, make, **moving) for key, make in RIVALS.items()}
        passes = _passes(builders | {"ours": partial(checked, ours, **moving)}, 1)
        yield {
            "workload": name,
            "ms": median(ms["ours"] for ms in passes),
            "x faster than peer": median(min(ms[x] for x in PEERS) / ms["ours"] for ms in passes),
            "time / AdamW": median(ms["ours"] / ms["AdamW"] for ms in passes),
        }


def _eager_passes(shapes, device, **how):
    """Return the milliseconds of `compile=False` and its ratio to the peer."""
    builders = {key: partial(Run, make, shapes, device, **how) for key, make in PEERS.items()}
    builders["ours"] = partial(checked, partial(ours, compile=False), shapes, device, **how)
    passes = _passes(builders, 2)
    ratios = (ms["ours"] / min(ms[x] for x in PEERS) for ms in passes)
    return median(ms["ours"] for ms in passes), median(ratios)


def eager(device):
    """compile=False: time against the fastest peer"""
    for name in ("ResNet-50", "MobileNetV2", "LoRA r=8", "500 tiny", "MLP"):
        ms, ratio = _eager_passes(SHAPES[name], device)
        yield {
            "workload": name,
            "ms": ms,
            "time / peer": ratio,
            "with a third None": _eager_passes(SHAPES[name], device, missing=True)[1],
            "in bf16": _eager_passes(SHAPES[name], device, dtype=torch.bfloat16)[1],
        }


def growth(device):
    """Time at ten times the size"""
    pairs = {
        "10x the tensors (500 tiny)": (tiny(500), tiny(5000)),
        "10x the tensors (5,000 tiny)": (tiny(5000), tiny(50000)),
        "10x the tensors (MobileNetV2)": (SHAPES["MobileNetV2"], SHAPES["MobileNetV2"] * 10),
        "10x the elements (25M to 250M)": ([(1000, 2500)] * 10, [(10000, 2500)] * 10),
    }
    for name, pair in pairs.items():
        builders = {
            (key, i): partial(build, make, shapes, device)
            for key, build, make in (("ours", checked, ours), ("AdamW", Run, adamw))
            for i, shapes in enumerate(pair)
        }
        passes = _passes(builders, 2)
        ratios = {x: median(ms[x, 1] / ms[x, 0] for ms in passes) for x in ("ours", "AdamW")}
        yield {"growth": name, **ratios}
