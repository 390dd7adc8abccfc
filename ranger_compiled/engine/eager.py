"""The same step without a compiler. Small tensors are packed and large ones cut, to fit the cache."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.engine.kernel import SLOTS
from ranger_compiled.functional import leaf
from ranger_compiled.ir import lower

_BLOCK = {"cpu": 1 << 18}  # elements
_ACCELERATOR_BLOCK = 1 << 22


class Work(NamedTuple):
    """One parameter to step."""

    tensors: dict[str, Tensor]
    cohort: int
    centred: bool
    mean: Tensor | None  # if it is known already
    alone: bool  # it must not be packed with others


def _step(
    tensors: dict[str, Tensor], centred: bool, mean: Tensor | None, row: Any
) -> dict[str, Tensor]:
    grad = tensors["grad"]
    if centred and mean is None:
        mean = leaf.row_means(leaf.row_sums(grad), math.prod(grad.shape[1:]))
    if isinstance(row, Tensor):
        update, row = lower.update, row.to(leaf.precision.working_dtype(grad.dtype)).unbind()
    else:
        known = (None if centred else 0, *[int(x) if x in (0, 1) else None for x in row[:-1]])
        update = lower.folded_update(known)
    stored = {name: leaf.as_real(x) for name, x in tensors.items() if name != "grad"}
    new = leaf.advance(update, stored, leaf.as_real(grad), mean, row)
    # A result can be another slot's old value, so that one is written last.
    return {
        name: x.clone() if any(x is old for old in stored.values()) else x
        for name, x in new.items()
    }


def _step_in_blocks(work: Work, names: Sequence[str], row: Any, block: int) -> None:
    columns = [work.tensors[name] for name in names] + ([] if work.mean is None else [work.mean])
    parts: Iterable[Sequence[Tensor]] = [columns]
    if (size := columns[0].numel()) > block:
        height = max(1, block * len(columns[0]) // size)
        parts = zip(*[x.split(height) for x in columns], strict=True)
    for part in parts:
        tensors = dict(zip(names, part, strict=False))
        mean = None if work.mean is None else part[-1]
        for name, x in _step(tensors, work.centred, mean, row).items():
            leaf.as_real(tensors[name]).copy_(x)


def _step_packed(pack: Sequence[Work], names: Sequence[str], row: Any) -> None:
    columns = {name: [work.tensors[name] for work in pack] for name in names}
    heights = [x.shape[0] for x in columns["param"]]
    packed = {name: torch.cat(column) for name, column in columns.items()}
    for name, x in _step(packed, pack[0].centred, None, row).items():
        torch._foreach_copy_(columns[name], x.split_with_sizes(heights))


@torch.no_grad()
def step(works: Iterable[Work], rows: Sequence[Any]) -> None:
    """Step each of `works` in place. `rows` has the coefficients of each cohort."""
    packs: dict[Any, list[Work]] = {}
    for i, work in enumerate(works):
        param = work.tensors["param"]
        alone = work.alone or work.mean is not None or not param.ndim or param.is_complex()
        dtypes = param.dtype, work.tensors["grad"].dtype
        key = i if alone else (work.cohort, work.centred, param.shape[1:], param.device, dtypes)
        packs.setdefault(key, []).append(work)

    for similar in packs.values():
        row, tensors = rows[similar[0].cohort], similar[0].tensors
        block = _BLOCK.get(tensors["param"].device.type, _ACCELERATOR_BLOCK)
        idle = (
            []
            if isinstance(row, Tensor)
            else [x for x, i in lower.NEEDED_WHEN.items() if not row[i]]
        )
        names = [name for name in SLOTS if name in tensors and name not in idle]
        pack: list[Work] = []
        room = block
        for work in similar:
            size = work.tensors["param"].numel()
            if size > block // 8 or len(similar) == 1:
                _step_in_blocks(work, names, row, block)
                continue
            if size > room:
                _step_packed(pack, names, row)
                pack, room = [], block
            pack.append(work)
            room -= size
        if pack:
            _step_packed(pack, names, row)
