"""Check where tensors lie. A kernel takes bare addresses, so nothing else would."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain

from torch import Tensor

Columns = dict[str, list[Tensor]]  # each slot's local tensors, by leaf


def address(x: Tensor) -> int:
    """Return a number for the first byte of `x`, by which to tell what memory is shared.

    On MPS, `data_ptr` counts from a small handle and not from the data, so handles are set apart.
    """
    if x.is_mps:
        handle = x.untyped_storage().data_ptr()
        return (handle << 48) + x.data_ptr() - handle
    return x.data_ptr()


def extent(x: Tensor) -> int:
    """Return the bytes from the first element of `x` to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (last + 1) * x.element_size()


def is_freed(x: Tensor) -> bool:
    """Say whether the storage of `x` has shrunk, so that some of its elements are gone."""
    end = x.storage_offset() * x.element_size() + extent(x)
    return x.untyped_storage().nbytes() < end and x.numel() > 0


def check_not_freed(
    slot: str, column: list[Tensor], which: Iterable[int], label: Callable[[int], str]
) -> None:
    for i in which:
        if is_freed(column[i]):
            raise RuntimeError(f"the memory of the {slot} of {label(i)} has been freed")


def may_be_freed(tensors: Sequence[Tensor], addresses: Sequence[int]) -> list[int]:
    """Find quickly the tensors that may have no memory at all. Their address is their offset."""
    if min(addresses) >= 2**40:
        return []
    pairs = enumerate(zip(addresses, map(Tensor.storage_offset, tensors), strict=True))
    return [i for i, (address, offset) in pairs if address <= 16 * offset]


def overlapping(starts: Sequence[int], extents: Sequence[int]) -> set[int]:
    """Find the parameters that share memory, as tied weights can. A kernel would race on them."""
    ends = list(map(operator.add, starts, extents))
    if all(map(operator.le, sorted(ends), sorted(starts)[1:])):
        return set()
    shared, reach, holder = set(), 0, 0
    for start, end, i in sorted(zip(starts, ends, range(len(ends)), strict=True)):
        if start and start < end:
            if start < reach:
                shared |= {holder, i}
            if end > reach:
                reach, holder = end, i
    return shared


def check_apart(
    columns: Columns, addresses: Mapping[str, list[int]], label: Callable[[int], str]
) -> None:
    """Raise if a buffer starts where another does, or a parameter. Parameters may be tied."""
    buffers = [slot for slot in columns if slot not in ("grad", "param")]
    starts = list(filter(None, chain.from_iterable(map(addresses.__getitem__, buffers))))
    if len(distinct := set(starts)) == len(starts) and distinct.isdisjoint(addresses["param"]):
        return
    owners: dict[int, tuple[str, int]] = {}
    for i in range(len(columns["param"])):
        for slot in ("param", *buffers):
            if columns[slot][i].numel() and (start := addresses[slot][i]):
                other, j = owners.setdefault(start, (slot, i))
                if (other, j) != (slot, i) and {slot, other} != {"param"}:
                    raise RuntimeError(
                        f"the {slot} of {label(i)} shares memory with the {other} of {label(j)}. "
                        "Clone it."
                    )
