"""Restart Lookahead in the rows that were overwritten, where no kernel does it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, overwritten
from ranger_compiled.ir import reach
from ranger_compiled.ir.printer import tensor
from ranger_compiled.runtime import blocks


def is_suspect(tensors: leaf.Tensors, limits: leaf.Values) -> bool:
    """Say quickly whether a weight may be beyond `limits`. It waits for no device."""
    fixed, *_, steps = (limits.get(name, 0) for name in reach.LIMITS)
    param = tensors["param"]
    if not param.numel() or not (isinstance(steps, Tensor) or steps):
        return False
    if not param.is_cpu or isinstance(steps, Tensor):
        return True
    low, high = (overwritten.weights(tensors) - tensors["slow_buffer"]).aminmax()
    return not -fixed <= low.item() <= high.item() <= fixed


def overwritten_rows(
    tensors: leaf.Tensors, limits: leaf.Values, ndim: int
) -> Iterator[tuple[leaf.Tensors, Tensor]]:
    """Yield the blocks that may have overwritten rows, each with a mask that marks those rows."""
    tensors = {slot: tensors[slot] for slot in overwritten.SLOTS if slot in tensors}
    for cut in blocks.cuts(tensors["param"]) if ndim > 1 else [...]:
        block = {slot: x[cut] for slot, x in tensors.items()}
        if is_suspect(block, limits):
            like = overwritten.weights({"param": block["param"].new_empty(0)})
            numbers = {name: tensor(limits[name], like) for name in reach.LIMITS}
            far = overwritten.elements(block, numbers) & (numbers["reach_steps"] != 0)
            yield block, far.any(list(range(1, far.ndim)), keepdim=True) if ndim > 1 else far.any()


def restart(tensors: leaf.Tensors, limits: leaf.Values, ndim: int) -> None:
    """Set φ to θ in each overwritten row, if `limits` are those of a sync."""
    steps = limits.get("reach_steps", 0)
    if isinstance(steps, Tensor) or steps:
        for block, rows in overwritten_rows(tensors, limits, ndim):
            slow = block["slow_buffer"]
            slow.copy_(torch.where(rows, overwritten.weights(block), slow))
