"""Allocate the state, with small CPU buffers side by side in memory.

A step reads one buffer of every parameter, then the next. In that order, and with no data between
the tensors' own records, it misses the cache far less.
"""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ranger_compiled.engine import layout
from ranger_compiled.engine.batch import PLAIN
from ranger_compiled.engine.kernel import SLOTS
from ranger_compiled.functional import leaf, precision

_SMALL = 1 << 15  # elements
_CACHE_LINE = 64


def _is_pooled(param: Tensor) -> bool:
    plain = type(param) in PLAIN and param.is_cpu and param.layout == torch.strided
    return (
        plain and 0 < param.numel() <= _SMALL and layout.is_dense(param, layout.memory_order(param))
    )


def _pooled(wanted: list[tuple[Tensor, torch.dtype]]) -> Iterator[Tensor]:
    """Yield zeros like each (param, dtype), cut from one block that lasts as long as any of them.

    Each has a storage of its own. A mere view would take the whole block into a file or a pickle.
    """
    sizes = [param.numel() * dtype.itemsize for param, dtype in wanted]
    rooms = [size + -size % _CACHE_LINE for size in sizes]
    block, start = torch.zeros(sum(rooms), dtype=torch.uint8, device="cpu").untyped_storage(), 0
    for (param, dtype), size, room in zip(wanted, sizes, rooms, strict=True):
        empty = torch.empty(0, dtype=dtype, device="cpu")
        yield empty.set_(block[start : start + size], 0, param.shape, param.stride())
        start += room


@torch.inference_mode(False)  # the state has to outlive the mode in which it was made
def states(
    state_dtypes: Mapping[Tensor, torch.dtype | None],
    like: Callable[..., Tensor] = torch.zeros_like,
) -> dict[Tensor, leaf.State]:
    """Return each parameter's state at step 0. `like` makes the buffers that are not small."""
    leaves: list[tuple[Tensor, leaf.State, dict[str, torch.dtype], bool]] = [
        (param, {"step": 0}, precision.state_dtypes(param.dtype, x), _is_pooled(param))
        for param, x in state_dtypes.items()
    ]
    for name in SLOTS:
        column = [x for x in leaves if name in x[2]]
        pool = _pooled([(param, dtypes[name]) for param, _, dtypes, small in column if small])
        for param, state, dtypes, small in column:
            state[name] = next(pool) if small else like(param, dtype=dtypes[name])
    return {param: state for param, state, _, _ in leaves}
