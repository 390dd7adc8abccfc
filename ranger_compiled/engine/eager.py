"""The same step without a compiler. Small tensors are packed, and large ones cut into blocks."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.functional import leaf
from ranger_compiled.functional.precision import working_dtype
from ranger_compiled.ir import lower

# In elements: the most to step at once, and the largest tensor that is worth packing.
_CPU_SIZES = 1 << 19, 1 << 14
_ACCELERATOR_SIZES = 1 << 22, 1 << 19


class Work(NamedTuple):
    """One parameter to step."""

    tensors: dict[str, Tensor]
    cohort: int
    centred: bool
    mean: Tensor | None  # if it is known already
    alone: bool  # it must not be packed with others


@functools.lru_cache(maxsize=64)
def _update_for(row: tuple[float, ...], centred: bool) -> Callable[..., Any]:
    known = [int(x) if x in (0, 1) else None for x in row[:-1]]
    return lower.eager_update((None if centred else 0, *known))


def _step(tensors: dict[str, Tensor], centred: bool, mean: Tensor | None, row: Any) -> None:
    grad = tensors["grad"]
    if centred and mean is None:
        mean = leaf.row_means(leaf.row_sums(grad), math.prod(grad.shape[1:]))
    if isinstance(row, Tensor):
        update, row = (
            lower.update,
            row.to(grad.device, working_dtype(tensors["param"].dtype)).unbind(),
        )
    else:
        update = _update_for(row, centred)
    if grad.is_complex():
        tensors = {name: leaf.as_real(x) for name, x in tensors.items()}
    stored = {name: x for name, x in tensors.items() if name != "grad"}
    new = leaf.advance(update, stored, tensors["grad"], mean, row)
    for name, x in reversed(new.items()):  # a buffer's result can be the old weights themselves
        if x is not stored[name]:
            stored[name].copy_(x)


def _step_in_blocks(work: Work, row: Any, block: int) -> None:
    param = work.tensors["param"]
    if param.numel() <= block:
        return _step(work.tensors, work.centred, work.mean, row)
    height = max(1, block * len(param) // param.numel())
    for start in range(0, len(param), height):
        rows = slice(start, start + height)
        mean = None if work.mean is None else work.mean[rows]
        _step({name: x[rows] for name, x in work.tensors.items()}, work.centred, mean, row)


def _step_packed(pack: Sequence[Work], row: Any) -> None:
    columns = {name: [work.tensors[name] for work in pack] for name in pack[0].tensors}
    heights = [x.shape[0] for x in columns["param"]]
    packed = {name: torch.cat(column) for name, column in columns.items()}
    _step(packed, pack[0].centred, None, row)
    for name in packed.keys() - {"grad"}:
        torch._foreach_copy_(columns[name], packed[name].split_with_sizes(heights))


@torch.no_grad()
def step(works: Iterable[Work], rows: Any) -> None:
    """Step each of `works` in place. `rows` has the coefficients of each cohort."""
    packs: dict[Any, list[Work]] = {}
    for work in works:
        tensors, row = work.tensors, rows[work.cohort]
        for name, index in lower.NEEDED_WHEN.items():
            if type(row) is tuple and not row[index]:
                del tensors[name]
        param = tensors["param"]
        block, small = _CPU_SIZES if param.is_cpu else _ACCELERATOR_SIZES
        if work.alone or work.mean is not None or not param.ndim or param.numel() > small:
            _step_in_blocks(work, row, block)
        else:
            kind = param.shape[1:], param.device, param.dtype, tensors["grad"].dtype
            packs.setdefault((work.cohort, block // small, kind), []).append(work)
    for (cohort, most, _), similar in packs.items():
        if len(similar) == 1:
            _step(similar[0].tensors, similar[0].centred, None, rows[cohort])
            continue
        for start in range(0, len(similar), most):
            _step_packed(similar[start : start + most], rows[cohort])
