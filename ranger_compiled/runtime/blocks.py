"""Cut a large tensor into blocks of whole rows, so that eager ops make only small temporaries."""

from types import EllipsisType

from torch import Tensor

_CPU_BLOCK, _ACCELERATOR_BLOCK = 1 << 19, 1 << 22  # the most elements to take at once


def cuts(param: Tensor) -> list[slice | EllipsisType]:
    block = _CPU_BLOCK if param.is_cpu else _ACCELERATOR_BLOCK
    if param.numel() <= block:
        return [...]
    height = max(1, block * len(param) // param.numel())
    return [slice(start, start + height) for start in range(0, len(param), height)]
