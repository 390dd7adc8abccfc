"""The time of an update on a GPU. The first sections tell the most."""

from functools import partial

import torch

from bench import family
from bench.clipping import after_clipping, clipping
from bench.startup import cold_and_warm
from bench.steps import bandwidth_probe, bytes_per_element, elements
from bench.timing import PEERS, Run, adamw, checked, interleave, ours
from bench.workloads import SHAPES

PROBE = 1 << 28  # elements
FLOAT, HALF = torch.float32, torch.bfloat16
LARGE = [(name, dtype) for dtype in (FLOAT, HALF) for name in ("GPT-2", "1B decoder")]
SMALL = [(name, FLOAT) for name in ("ResNet-50", "MobileNetV2", "LoRA r=8", "500 tiny")]
OTHERS = [(name, FLOAT) for name in ("ViT-B", "ConvNeXt-T", "DenseNet-121", "DLRM", "Long rows")]


def _label(name, dtype):
    return name + ", bf16" * (dtype == HALF)


def _times(name, dtype, device, builders, **timers):
    """Return each run's milliseconds, with the host running ahead and "alone"."""
    torch.cuda.empty_cache()
    source = None  # shared, or three runs of the decoder would not fit
    for key, build in builders.items():
        run = build(SHAPES[name], device, dtype=dtype, source=source)
        source = run.source
        timers |= {key: run.queued_cycle, f"{key} alone": run.cycle}
    return interleave(timers, seconds=0.5, rounds=3)


def step(device):
    """A step, against fused AdamW and the foreach peer: queued (events) and alone (wall clock)"""
    probe, probe_bytes = bandwidth_probe(device, PROBE)
    builders = {"ours": partial(checked, ours), "AdamW": partial(Run, adamw)}
    builders["peer"] = partial(Run, PEERS["pytorch_optimizer, foreach"])
    for name, dtype in LARGE + SMALL + OTHERS:
        ms = _times(name, dtype, device, builders, probe=probe)
        floor = elements(name) * bytes_per_element(dtype) / probe_bytes * ms["probe"]
        yield {
            "workload": _label(name, dtype),
            "ms": ms["ours"],
            "% of copy bandwidth": 100 * floor / ms["ours"],
            "time / AdamW": ms["ours"] / ms["AdamW"],
            "x faster than peer": ms["peer"] / ms["ours"],
            "alone: time / AdamW": ms["ours alone"] / ms["AdamW alone"],
            "alone: x faster": ms["peer alone"] / ms["ours alone"],
        }


def clipped(device):
    """max_grad_norm, against clip_grad_norm_ and then fused AdamW or the foreach peer"""
    builders = {"ours": partial(checked, clipping)}
    for key, make in {"AdamW": adamw, "peer": PEERS["pytorch_optimizer, foreach"]}.items():
        builders[key] = partial(Run, make, wrap=after_clipping)
    for name, dtype in LARGE + SMALL:
        ms = _times(name, dtype, device, builders)
        yield {
            "workload": _label(name, dtype),
            "ms": ms["ours"],
            "time / clip and AdamW": ms["ours"] / ms["AdamW"],
            "x faster than clip and peer": ms["peer"] / ms["ours"],
            "alone: time / clip and AdamW": ms["ours alone"] / ms["AdamW alone"],
        }


def ranger21(device):
    """Ranger21, against the foreach peer and fused AdamW"""
    builders = {"ours": partial(checked, family.ours), "AdamW": partial(Run, adamw)}
    builders["peer"] = partial(Run, family.PEERS["foreach"])
    for name, dtype in LARGE[:1] + SMALL:
        ms = _times(name, dtype, device, builders)
        yield {
            "workload": name,
            "ms": ms["ours"],
            "time / AdamW": ms["ours"] / ms["AdamW"],
            "x faster than peer": ms["peer"] / ms["ours"],
        }


def narrow_state(device):
    """bf16 weights with state_dtype=torch.bfloat16"""
    builders = {"ours": partial(checked, partial(ours, state_dtype=HALF))}
    builders |= {"float32 state": partial(Run, ours), "AdamW": partial(Run, adamw)}
    for name in "GPT-2", "1B decoder":
        ms = _times(name, HALF, device, builders)
        yield {
            "workload": name,
            "ms": ms["ours"],
            "time / AdamW in bf16": ms["ours"] / ms["AdamW"],
            "time / float32 state": ms["ours"] / ms["float32 state"],
        }


def tensor_lr(device):
    """An lr that is a tensor on the GPU, against a float"""

    def on_gpu(params, **options):
        return ours(params, lr=torch.tensor(1e-3, device=device), **options)

    builders = {"ours": partial(checked, on_gpu), "float": partial(Run, ours)}
    for name, dtype in LARGE[:1] + SMALL:
        ms = _times(name, dtype, device, builders)
        yield {"workload": name, "ms": ms["ours"], "time / float lr": ms["ours"] / ms["float"]}


def _replaying(make, *workload, **how):
    run = Run(make, *workload, **how)
    run.assign(run.source)
    run.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run.step()
    run.step, run.assign = graph.replay, lambda grads: None
    return run


def replayed(device):
    """capturable=True: a replay of a CUDA graph, against one of fused AdamW"""
    makers = {"ours": ours, "AdamW": partial(torch.optim.AdamW, fused=True)}
    builders = {x: partial(_replaying, partial(y, capturable=True)) for x, y in makers.items()}
    for name, dtype in LARGE[:1] + SMALL:
        ms = _times(name, dtype, device, builders)
        yield {"workload": name, "ms": ms["ours"], "time / AdamW": ms["ours"] / ms["AdamW"]}


def startup(device):
    """Seconds to finish the first 12 steps of ResNet-50, in a new process"""
    for name, kind in ("Ranger", "ours"), ("torch.compile(RAdam.step)", "RAdam"):
        (cold,) = cold_and_warm(kind, "ResNet-50", device, runs=1)
        yield {"what": name, "cold cache": cold}
