"""Allocate the state, with many small CPU buffers side by side in memory.

A step reads one buffer of every parameter, then the next. In that order, and with no data between
the tensors' own records, a step on hundreds of tiny tensors takes a seventh less time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import Rule
from ranger_compiled.runtime.live import PLAIN

_SMALL = 1 << 10  # elements
_MANY = 100  # fewer small tensors do not repay the time that it takes
_CACHE_LINE = 64


def _is_small(param: Tensor) -> bool:
    is_plain = type(param) in PLAIN and param.is_cpu and param.layout == torch.strided
    return is_plain and 0 < param.numel() <= _SMALL and param.is_contiguous()


def _side_by_side(params: list[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield zeros like each of `params`, cut from one block that lasts as long as any of them.

    Each has a storage of its own. A mere view would take the whole block into a file or a pickle.
    """
    sizes = [param.numel() * dtype.itemsize for param in params]
    rooms = [size + -size % _CACHE_LINE for size in sizes]
    block, start = torch.zeros(sum(rooms), dtype=torch.uint8, device="cpu").untyped_storage(), 0
    for param, size, room in zip(params, sizes, rooms, strict=True):
        empty = torch.empty(0, dtype=dtype, device="cpu")
        yield empty.set_(block[start : start + size], 0, param.shape, param.stride())
        start += room


@torch.inference_mode(False)  # the state has to outlive the mode in which it was made
def states(
    rule: Rule,
    params: Sequence[Tensor],
    state_dtypes: Sequence[torch.dtype | None],
    like: Callable[..., Tensor] = torch.zeros_like,
) -> list[leaf.State]:
    """Return each parameter's state at step 0. `like` makes the other buffers."""
    result: list[leaf.State] = [{"step": 0} for _ in params]
    kinds = defaultdict(list)
    for i, (param, state_dtype) in enumerate(zip(params, state_dtypes, strict=True)):
        kinds[param.dtype, state_dtype, _is_small(param)].append(i)
    for (param_dtype, state_dtype, is_small), members in kinds.items():
        some = [params[i] for i in members]
        for name, dtype in precision.state_dtypes(rule, param_dtype, state_dtype).items():
            buffers: Iterable[Tensor]
            if name in rule.program.single:
                buffers = [torch.zeros((), dtype=dtype, device=x.device) for x in some]
            elif is_small and len(some) >= _MANY:
                buffers = _side_by_side(some, dtype)
            else:
                buffers = [like(x, dtype=dtype) for x in some]
            for i, buffer in zip(members, buffers, strict=True):
                result[i][name] = buffer
    return result


@torch.no_grad()
def add_buffers(old: Rule, new: Rule, group: dict[str, Any], held: dict[Any, Any]) -> None:
    """Give a group's states the buffers that only `new` has. Slow weights start as the weights."""
    if names := [name for name in new.buffers if name not in old.buffers]:
        for param in filter(held.get, group["params"]):
            (made,) = states(new, [param], [group["state_dtype"]])
            if "slow_buffer" in names:
                made["slow_buffer"].copy_(param)
            held[param] |= {name: made[name] for name in names}
