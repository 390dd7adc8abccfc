"""What must hold for a CUDA graph's replays of a step to be further steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def is_underway() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check(groups: list[dict[str, Any]], states: Mapping[Tensor, Any], capturable: bool) -> None:
    """Raise if a capture would freeze something that has to advance."""
    params = [param for group in groups for param in group["params"] if param.grad is not None]
    values = [x for group in groups for x in (*group.values(), *group["betas"])]
    if not capturable or len({x.device for x in params}) > 1 or not all(x.is_cuda for x in params):
        raise RuntimeError(
            "each replay would repeat this one step. To capture it, pass capturable=True "
            "to Ranger, and keep all its parameters on one GPU."
        )
    if not all(isinstance((states.get(x) or {}).get("step"), Tensor) for x in params):
        raise RuntimeError("each replay would reset the state. Take one step before capture.")
    if any(isinstance(x, Tensor) and x.is_cpu for x in values):
        raise RuntimeError("replays cannot follow a tensor lr on the CPU. Put it on the GPU.")
