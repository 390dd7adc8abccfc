"""DTensors: each process steps its own shard, and only the results of reductions are exchanged."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ranger_compiled import private


class Split(NamedTuple):
    """The process groups among which a parameter is split."""

    rows: tuple[Any, ...]  # those that split each of its rows
    param: tuple[Any, ...]  # all of them


class Partial(NamedTuple):
    """This process's part of a sum or a maximum."""

    result: Tensor
    operation: str
    groups: tuple[Any, ...]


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


def placement(param: Tensor) -> Any:
    """Return something that changes whenever the sharding or the global shape of `param` does."""
    return getattr(param, "_spec", None)


def split(param: Any) -> Split:
    rows, groups = [], []
    for axis, how in enumerate(getattr(param, "placements", ())):
        if how.is_partial():
            raise ValueError(f"Ranger cannot step a {how} parameter. Shard or replicate it.")
        if not how.is_replicate() and param.device_mesh.size(axis) > 1:
            groups.append(param.device_mesh.get_group(axis))
            if param.ndim == 1 or how.dim % param.ndim:
                rows.append(groups[-1])
    return Split(tuple(rows), tuple(groups))


def complete(partials: Iterable[Partial]) -> None:
    """Finish the reductions in place, with one all-reduce for each process group and operation."""
    members: dict[tuple[Any, str], list[Tensor]] = {}
    for result, operation, groups in partials:
        for group in groups:
            members.setdefault((group, operation), []).append(result.view(-1))
    for (group, operation), parts in members.items():
        joined = torch.cat(parts)
        dist.all_reduce(joined, getattr(dist.ReduceOp, operation.upper()), group)
        private.copy_each(parts, joined.split([len(part) for part in parts]))


def drop_gathered_weights() -> None:
    """Reshard every FSDP2 module. A root keeps its gathered weights after a forward pass."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        from torch.distributed._composable_state import _module_state_mapping

        for module in list(_module_state_mapping):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
