"""Read `max_grad_norm` from the groups, and refuse it where the norm would be of a part."""

import inspect
import sys
from typing import Any

from ranger_compiled import options, private

KEY = "max_grad_norm"  # absent unless it was given, as distributed checkpoints must match in keys


def threshold(groups: list[dict[str, Any]]) -> float | None:
    """Return the value that all the groups have."""
    found = {options.max_grad_norm(group.get(KEY)) for group in groups}
    if len(found) > 1:
        raise ValueError(
            "max_grad_norm limits the norm of all the gradients together, so every group must have "
            f"the same value, but they have {[group.get(KEY) for group in groups]}"
        )
    return found.pop() if found else None


def refuse_inside_zero() -> None:
    """ZeRO tells its inner optimizer nothing, so only the callers show that it is one."""
    if not (module := sys.modules.get("torch.distributed.optim")):
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(frame.f_locals.get("self"), module.ZeroRedundancyOptimizer):
            raise ValueError(
                "under ZeroRedundancyOptimizer each Ranger holds a part of the model, so "
                "max_grad_norm would go by the wrong norm. Call clip_grad_norm_ before step() "
                "instead, or use fully_shard (FSDP2)."
            )


def refuse_inside_backward() -> None:
    if private.backward_pass() != -1:
        raise RuntimeError(
            "max_grad_norm needs all of the gradients, so the step cannot run inside backward(). "
            "Step after it."
        )
