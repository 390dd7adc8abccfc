"""Time to finish the first 12 steps in a new process, from building the optimizer."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench.workloads import SHAPES
from ranger_compiled import Ranger


def _first_steps(kind, workload, device):
    params = [torch.randn(x, device=device, requires_grad=True) for x in SHAPES[workload]]
    for param in params:
        param.grad = torch.randn_like(param)
    start = time.perf_counter()
    if kind == "one line":
        one_line = torch.compile(lambda x: x * 2 + 1)
        step = lambda: one_line(params[0].grad)  # noqa: E731
    elif kind == "RAdam":
        step = torch.compile(torch.optim.RAdam(params).step)
    else:
        step = Ranger(params, compile=True).step
        step = torch.compile(step, fullgraph=True) if kind == "ours, compiled" else step
    for _ in range(12):
        step()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def cold_and_warm(kind, workload, device, runs=2):
    with tempfile.TemporaryDirectory() as cache:
        # Precompiled headers go under TMPDIR, wherever the rest of the cache is.
        environment = {**os.environ, "TMPDIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        command = [sys.executable, "-m", "bench.startup", kind, workload, device]
        options = {"env": environment, "cwd": Path(__file__).parents[1], "text": True}
        return [float(subprocess.check_output(command, **options)) for _ in range(runs)]


def startup(device):
    """Seconds to finish the first 12 steps of ResNet-50, in a new process"""
    cases = {
        "Ranger": ("ours", "ResNet-50"),
        "Ranger, each tensor cut in ten": ("ours", "ResNet-50, cut in ten"),
        "Ranger, ten copies of the model": ("ours", "ResNet-50 x10"),
        "torch.compile(Ranger.step)": ("ours, compiled", "ResNet-50"),
        "torch.compile(RAdam.step)": ("RAdam", "ResNet-50"),
        "torch.compile of one line": ("one line", "ResNet-50"),
    }
    for name, case in cases.items():
        cold, warm = cold_and_warm(*case, device)
        yield {"what": name, "cold cache": cold, "warm cache": warm}


if __name__ == "__main__":
    print(_first_steps(*sys.argv[1:]))
