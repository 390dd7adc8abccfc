"""How a leaf lies in memory, and what steps it. Leaves that are alike share one layout."""

import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, schedule
from ranger_compiled.ir import Rule
from ranger_compiled.kernels import cache, table
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.variant import LONG_ROW, PIECE, Rows, Target, Variant
from ranger_compiled.options import Options
from ranger_compiled.runtime import memory, sharding


@dataclass(frozen=True, slots=True)
class Layout:
    variant: Variant
    kernel: Kernel | None
    eager: str  # why it has no kernel
    geometry: table.Geometry
    by_rows: bool  # whether the rule reduces its rows
    is_scattered: bool  # whether a kernel's tiles mix parts of different rows
    facts: tuple[float, ...]
    split: sharding.Split
    extent: int  # the bytes that its weights reach over


@dataclass(frozen=True, slots=True)
class Staging:
    """The slots that a kernel must reach through a copy, which is dense in `order`."""

    slots: tuple[str, ...]
    order: tuple[int, ...]  # dimensions, from the outermost in memory

    def copy(self, x: Tensor) -> Tensor:
        return torch.empty_permuted(x.shape, self.order, dtype=x.dtype, device=x.device).copy_(x)


FAILED = "compiling failed"
SUBCLASS = "it is a tensor subclass"
TIED = "it shares memory with another parameter"


def _rows(
    param: Tensor, order: tuple[int, ...], split: sharding.Split, target: Target
) -> tuple[Rows, int, int]:
    """Return how a kernel gets the row values, the width of a run in memory, and the rows."""
    lanes, rows, run = 2 if param.is_complex() else 1, 1, param.numel()
    if param.ndim > 1 and len(param) > 1:
        rows, run = len(param), math.prod(param.shape[d] for d in order[order.index(0) + 1 :])
    is_one_run = rows * run == param.numel()
    if is_one_run and lanes == 1 and not split.rows and run <= target.longest_row(rows):
        return "whole", max(1, run), rows
    if run == 1:
        return "columns", rows * lanes, rows
    return "pairs" if lanes == 2 else "runs", max(1, run * lanes), rows


def _kernel(variant: Variant, tensors: leaf.Tensors, compile: bool | None) -> Kernel | str:
    """Return the kernel for `variant`, or the reason why these tensors get none."""
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return "TORCH_COMPILE_DISABLE=1"
    if any(type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in tensors.values()):
        return SUBCLASS
    if compile is False:
        return "compile=False"
    try:
        return cache.kernel(variant)
    except cache.CompileError as error:
        if compile:
            raise
        return f"{FAILED} ({error})"


def describe(
    rule: Rule, whole: Any, tensors: leaf.Tensors, options: Options, compile: bool | None
) -> tuple[Layout, Staging | None]:
    """Lay out a leaf's local tensors of elements. This compiles its kernel, if need be."""
    param, split = tensors["param"], sharding.split(whole)
    order = tuple(sorted(range(param.ndim), key=param.stride, reverse=True))
    size = param.numel() * (2 if param.is_complex() else 1)
    by_rows, facts = schedule.facts(rule, whole, options)
    target = cache.TARGETS.get(param.device.type, cache.TARGETS["cpu"])
    rows, width, count = _rows(param, order, split, target)
    is_scattered = rows == "columns"
    if not by_rows:  # tiles of about a piece, which keep to the rows if those are runs of memory
        keeps_to_rows = count > 1 and width * count == size and width <= LONG_ROW
        is_scattered = count > 1 and not keeps_to_rows
        rows, width = "whole", width * max(1, PIECE // width) if keeps_to_rows else PIECE

    dtypes = tuple((slot, x.dtype.to_real()) for slot, x in tensors.items())
    addresses = [x.data_ptr() for x in tensors.values()]
    variant = target.specialised(
        Variant(rule, target, param.device, dtypes, rows), size, width, addresses
    )
    found = _kernel(variant, tensors, compile)
    kernel, eager = (None, found) if isinstance(found, str) else (found, "")
    geometry = table.geometry(variant, size, width, count)
    extent = memory.extent(param)
    layout = Layout(
        variant, kernel, eager, geometry, by_rows, is_scattered, tuple(facts), split, extent
    )

    staged = tuple(
        slot
        for slot, x in tensors.items()
        if not x.permute(order).is_contiguous()
        or x.is_conj()
        or x.is_neg()
        or (slot == "grad" and size and not x.data_ptr())  # autograd's zeros have no memory
    )
    return layout, Staging(staged, order) if staged and kernel else None
