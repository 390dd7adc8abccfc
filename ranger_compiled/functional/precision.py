"""How each dtype is stored, and how results are rounded into 16 bits without losing them."""

from typing import TypeVar

import torch
from torch import Tensor

from ranger_compiled.ir import lower

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_SUPPORTED = (*_DROPPED_BITS, torch.float32, torch.float64, torch.complex64, torch.complex128)
_Integer = TypeVar("_Integer", int, Tensor)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real dtype in which a parameter's arithmetic is done."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def state_dtypes(dtype: torch.dtype, state_dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    """Return the buffers that a parameter of `dtype` needs, with the dtype of each."""
    if dtype not in _SUPPORTED:
        raise TypeError(f"Ranger cannot step a {dtype} parameter. Use one of {_SUPPORTED}.")
    buffers = lower.STORED[1:]
    if dtype == state_dtype:
        return dict.fromkeys(buffers, dtype)
    wide = torch.float32 if dtype in _DROPPED_BITS else dtype
    dtypes = dict.fromkeys(buffers if wide == dtype else (*buffers, "residual"), wide)
    if state_dtype is not None and wide == torch.float32:
        # The slow weights overwrite the weights, so they must be at least as precise.
        dtypes |= {"exp_avg": state_dtype, "exp_avg_sq": state_dtype}
    return dtypes


def _rounding_error(x: Tensor, dtype: torch.dtype, nudge: Tensor | int) -> Tensor:
    """Return what float32 `x` loses when its bits, plus `nudge`, are cut down to `dtype`.

    This works on the bits because Inductor removes a cast to 16 bits and back.
    """
    x = x.detach()
    cut = (x.view(torch.int32) + nudge) & -(1 << _DROPPED_BITS[dtype])
    error = x - cut.view(torch.float32)
    if dtype == torch.float16:  # its subnormals are evenly spaced, and weights do get there
        error = torch.where(x.abs() < 2**-14, x - (x * 2**24).round() * 2**-24, error)
    return error


def split(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the nearest `dtype` value to `x`, and the residual that restores `x`."""
    residual = _rounding_error(x, dtype, 1 << (_DROPPED_BITS[dtype] - 1))
    return (x - residual).to(dtype), residual


def join(param: Tensor, residual: Tensor) -> Tensor:
    """Undo `split`. A residual too large for its weight belongs to one since overwritten."""
    info, wide = torch.finfo(param.dtype), param.float()
    return wide + torch.where(residual.abs() <= (wide.abs() + info.tiny) * info.eps, residual, 0)


def noise_key(t: _Integer, seed: _Integer) -> _Integer:
    """Hash a step count and a seed to 16 bits. No product overflows an int64."""
    key = t
    for salt in (0x2545F491, seed & 0x7FFFFFFF, seed >> 31):
        key = ((key ^ salt) & 0x7FFFFFFF) * 0x5BD1E995
        key = key ^ (key >> 29)
    return (key >> 8) & 0xFFFF


def round_stochastically(x: Tensor, position: Tensor, key: Tensor | int) -> Tensor:
    """Round to bfloat16 without bias. `position` numbers the elements, as int32.

    The key makes each element's noise uniform and fresh at every step. Stepping by the golden
    ratio spreads it evenly over neighbours.
    """
    noise = ((position & 0x7FFF) * 40503 + key) & 0xFFFF
    return (x - _rounding_error(x, torch.bfloat16, noise)).to(torch.bfloat16)
