"""Parameters, gradients and comparisons that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SHAPES = (5, 37), (37,), (4, 3, 3, 3), ()


def parameters(shapes=SHAPES, device="cpu", dtype=torch.float32):
    """Return the same random parameters at every call."""
    return [x.requires_grad_() for x in _random(shapes, device, dtype, seed=10**6)]


def gradients(params, t):
    """Return the gradients of step `t`: the same for any parameters of these shapes."""
    return [
        _random([p.shape], p.device, p.dtype, seed=1000 * t + p.numel() % 997)[0] for p in params
    ]


def _random(shapes, device, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return [torch.randn(x, dtype=wide, generator=generator).to(device, dtype) for x in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(optimizer, t):
    params = params_of(optimizer)
    for param, grad in zip(params, gradients(params, t), strict=True):
        param.grad = grad


def train(optimizer, steps, start=0, step=None):
    for t in range(start, start + steps):
        set_gradients(optimizer, t)
        (step or optimizer.step)()
    return optimizer


def snapshot(optimizer):
    """Return a copy, on the CPU, of each parameter with its state."""
    return [
        {
            name: torch.as_tensor(x).detach().to("cpu", copy=True)
            for name, x in {"param": param, **optimizer.state.get(param, {})}.items()
        }
        for param in params_of(optimizer)
    ]


def joined(states):
    """Add each residual to its weights, since a last bit can tip the rounding between them."""
    for state in states:
        state["param"] = state["param"] + state.pop("residual", 0)
    return states


def assert_same(*pair, tolerance=0.0):
    """Compare optimizers or snapshots, bit for bit unless there is a tolerance."""
    actual, expected = (x if isinstance(x, list) else snapshot(x) for x in pair)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def python(*arguments, cwd=ROOT, **environment):
    """Run a new interpreter that can import the package, and return what it printed."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
