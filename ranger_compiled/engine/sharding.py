"""DTensors: each process steps its local shard, and only the sums of split rows are exchanged."""

import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ranger_compiled.functional import leaf


class Rows(NamedTuple):
    """A parameter's rows, as a whole."""

    width: int
    groups: tuple[Any, ...]  # the process groups among which each row is split


def is_sharded(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and rarely needed
    return module is not None and isinstance(x, module.DTensor)


def is_flattened(x: Tensor) -> bool:
    """Say whether FSDP1 manages `x`."""
    return getattr(x, "_fsdp_flattened", False)


def local(x: Any) -> Tensor:
    """Return the part of `x` that this process holds."""
    return getattr(x, "_local_tensor", x)


def settled(grad: Any, param: Any) -> Tensor:
    """Return the local gradient of `param`, after any reduction that is still pending."""
    if hasattr(grad, "placements") and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    grad = local(grad)
    return grad.wait() if hasattr(grad, "wait") else grad


def rows(param: Any) -> Rows:
    groups = []
    for axis, placement in enumerate(getattr(param, "placements", ())):
        if placement.is_partial():
            raise ValueError(f"Ranger cannot step a {placement} parameter. Shard or replicate it.")
        if (
            not placement.is_replicate()
            and placement.dim % param.ndim
            and param.device_mesh.size(axis) > 1
        ):
            groups.append(param.device_mesh.get_group(axis))
    return Rows(math.prod(param.shape[1:]), tuple(groups))


def start_row_means(grads: Mapping[int, tuple[Tensor, Rows]]) -> Callable[[], dict[int, Tensor]]:
    """Start one reduction for each process group. The result waits for the means of whole rows."""
    sums = {i: leaf.row_sums(grad) for i, (grad, _) in grads.items()}
    members: dict[Any, list[Tensor]] = {}
    for i, (_, whole) in grads.items():
        for group in whole.groups:
            members.setdefault(group, []).append(sums[i].view(-1))
    pending: list[Any] = []

    def wait() -> None:
        for work, total, parts in pending:
            work.wait()
            torch._foreach_copy_(parts, total.split([len(part) for part in parts]))
        pending.clear()

    for group, parts in members.items():
        wait()  # a row that is split along two axes of the mesh is summed along one, then the other
        total = torch.cat(parts)
        pending.append((dist.all_reduce(total, group=group, async_op=True), total, parts))

    def finish() -> dict[int, Tensor]:
        wait()
        return {i: leaf.row_means(sums[i], x.width).contiguous() for i, (_, x) in grads.items()}

    return finish
