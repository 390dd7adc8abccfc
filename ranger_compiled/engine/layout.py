"""How a parameter lies in memory, and how it is cut into rows that a kernel can step."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ranger_compiled.engine.kernel import ALIGNMENT, LONG_ROW, LONGEST_ROW, Means, Variant

_PACK = 4  # narrow rows to step at once; alone, each waits for the last one's masked store
_TALLEST = 1 << 20  # rows in a piece; a GPU call keeps a sum for each
_ENOUGH_ROWS = 16  # to keep the threads busy when each takes a whole long row
_FLAT_WIDTH = 1024


class Layout(NamedTuple):
    """One parameter's tensors, as the kernels see them."""

    variant: Variant
    size: int  # in real elements
    span: int  # elements in a row of memory, or 0 if it is not centred
    order: tuple[int, ...]  # dimensions, from the outermost in memory
    staged: tuple[str, ...]  # slots that are not dense in that order, and go through a copy
    skew: int  # the weights' address, modulo their size


class Piece(NamedTuple):
    """Consecutive rows of one parameter."""

    offset: int
    rows: int
    width: int
    pack: int = 1  # each of these rows is this many of the parameter's


def is_dense(x: Tensor, order: tuple[int, ...]) -> bool:
    """Say whether `x` has no gaps or overlaps when its dimensions are taken in `order`."""
    return x.permute(order).is_contiguous()


def extent(x: Tensor) -> int:
    """Return the bytes from the first element of `x` to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()


def sharing_memory(params: Sequence[Tensor]) -> set[int]:
    """Find parameters that overlap, as tied weights can. One kernel call would race on them."""
    extents = []
    for i, x in enumerate(params):
        if x.numel() and (start := x.data_ptr()):
            extents.append((start, start + extent(x), i))
    shared, reach, holder = set(), 0, 0
    for start, end, i in sorted(extents):
        if start < reach:
            shared |= {holder, i}
        if end > reach:
            reach, holder = end, i
    return shared


def memory_order(x: Tensor) -> tuple[int, ...]:
    """Return the dimensions of `x`, from the largest stride to the smallest."""
    return tuple(sorted(range(x.ndim), key=x.stride, reverse=True))


def describe(tensors: Mapping[str, Tensor], centred: bool, split: bool) -> Layout:
    """Choose a layout. `split` says that other processes hold parts of each row."""
    param = tensors["param"]
    lanes = 2 if param.is_complex() else 1
    order = memory_order(param)
    real_order = [d for d in order if param.shape[d] > 1]
    means: Means = "row" if split else "inline"
    span = math.prod(param.shape[1:]) * lanes if centred else 0
    if centred and 0 in real_order[1:]:
        if real_order[-1] == 0:
            means, span = "column", param.shape[0] * lanes
        else:
            order = tuple(range(param.ndim))
    long = means == "inline" and span > LONG_ROW
    if long and not (param.is_cpu and span <= LONGEST_ROW and len(param) >= _ENOUGH_ROWS):
        means, long = "row", False

    # A kernel can follow skewed weights, unless they have to stand in for the slow weights.
    skews = {name: x.data_ptr() % (x.element_size() // lanes) for name, x in tensors.items()}
    can_skew = param.is_cpu and tensors["exp_avg"].dtype == tensors["slow_buffer"].dtype
    skew = skews.pop("param") if can_skew else 0
    staged = tuple(
        name
        for name, x in tensors.items()
        if not is_dense(x, order)
        or x.is_conj()
        or x.is_neg()
        or x._is_zerotensor()  # autograd's zeros that have no memory
        or skews.get(name)
    )
    aligned = param.is_cuda and not any(
        x.data_ptr() % ALIGNMENT for name, x in tensors.items() if name not in staged
    )
    dtypes = tuple(x.dtype.to_real() for x in tensors.values())
    summed_lanes = lanes if centred and means != "column" else 1
    variant = Variant(param.device, dtypes, means, summed_lanes, long=long, aligned=aligned)
    return Layout(
        variant, param.numel() * lanes, span, order, staged, 0 if "param" in staged else skew
    )


def _cut(variant: Variant, offset: int, size: int) -> Iterator[Piece]:
    """Cut a run of elements into rows. Few widths occur, unless one call can take them all."""
    for width in (_FLAT_WIDTH,) if variant.ragged else (_FLAT_WIDTH, ALIGNMENT):
        if rows := size // width:
            yield Piece(offset, rows, width)
            offset, size = offset + rows * width, size % width
    if size:
        yield Piece(offset, 1, size)


def pieces(layout: Layout, widths: Collection[int]) -> list[Piece]:
    """Cover a parameter with rows. One not centred prefers `widths`, to share a GPU call."""
    size, span, variant = layout.size, layout.span, layout.variant
    if not size:
        return []
    if span > LONG_ROW and not variant.long:
        return [piece for offset in range(0, size, span) for piece in _cut(variant, offset, span)]
    if not span:
        whole = size in widths and size <= LONG_ROW
        return [Piece(0, 1, size)] if whole else list(_cut(variant, 0, size))
    rows = size // span
    vector = 64 // variant.slots["param"].itemsize
    plain = variant.device.type == "cpu" and variant.means == "inline" and variant.lanes == 1
    pack = _PACK if plain and rows >= 64 and span < 2 * vector and span % vector else 1
    rows, rest = divmod(rows, pack)
    starts = range(0, rows, _TALLEST)
    body = [Piece(i * span * pack, min(_TALLEST, rows - i), span * pack, pack) for i in starts]
    return [*body, Piece(size - rest * span, rest, span)] if rest else body


def variant_for(layout: Layout, piece: Piece) -> Variant:
    """Return the variant that steps `piece`. The block sizes were measured on an H100."""
    variant = layout.variant
    if variant.device.type != "cuda":
        return variant._replace(pack=piece.pack)
    aligned = variant.aligned and piece.width > ALIGNMENT
    aligned &= not (piece.width % ALIGNMENT or piece.offset % ALIGNMENT)
    if variant.means != "inline":
        blocks, aligned = {"XBLOCK": 256, "num_warps": 8}, False
    elif piece.width <= 128:
        blocks = {"XBLOCK": 8, "R0_BLOCK": 64 if aligned else 16, "num_warps": 4}
    elif piece.width <= 1024:
        blocks = {"XBLOCK": 1, "R0_BLOCK": 256, "num_warps": 2}
    else:
        blocks = {"XBLOCK": 1, "R0_BLOCK": 1024, "num_warps": 8}
    return variant._replace(aligned=aligned, blocks=tuple(blocks.items()))


def forms(variant: Variant) -> list[Variant]:
    """Return the variants for any step and for a usual one."""
    return [variant, variant._replace(usual=variant.device.type == "cpu")]


def stage(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """Return a copy of `x` that is dense in `order`."""
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
