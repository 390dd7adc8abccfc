"""How each dtype is stored, and how results are rounded into 16 bits without losing them."""

import torch
from torch import Tensor

from ranger_compiled.ir import Rule

ROUNDING = {None: 1 + 2**-20, torch.bfloat16: 1 + 2**-7}  # how storing can scale, by `state_dtype`
NOISE_PERIOD = 1 << 15
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
SUPPORTED = (*_DROPPED_BITS, torch.float32, torch.float64, torch.complex64, torch.complex128)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real dtype in which a parameter's arithmetic is done."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def widest_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype in which the results of reductions are combined."""
    return torch.float32 if device.type == "mps" else torch.float64


def state_dtypes(
    rule: Rule, dtype: torch.dtype, state_dtype: torch.dtype | None
) -> dict[str, torch.dtype]:
    """Return the buffers that a parameter of `dtype` needs, with the dtype of each."""
    if dtype not in SUPPORTED:
        raise TypeError(f"Ranger cannot step a {dtype!r} parameter. Use one of {SUPPORTED}.")
    wide = torch.float32 if dtype in _DROPPED_BITS else dtype
    narrow = state_dtype if state_dtype is not None and wide == torch.float32 else wide
    dtypes = {}
    for name in rule.buffers:
        if name in rule.program.single:
            dtypes[name] = working_dtype(dtype)
        else:
            dtypes[name] = wide if name in rule.precise and dtype != state_dtype else narrow
    if dtype not in (wide, state_dtype):
        dtypes["residual"] = wide
    return dtypes


def _rounded(x: Tensor, dtype: torch.dtype, nudge: Tensor | None = None) -> Tensor:
    """Round float32 `x` to a value that `dtype` holds, after a `nudge` of under half a unit.

    Adding and removing a number whose last place is that unit does the rounding. Inductor would
    remove a cast to 16 bits and back.
    """
    size, scaled = x.abs(), x.detach() * 2 ** _DROPPED_BITS[dtype]
    unit = (scaled + scaled * (0.625 * 2**-23)) - scaled  # 0.625 to 1.25 last places round to 1
    if dtype == torch.float16:  # its subnormals are evenly spaced, and weights do get there
        unit = torch.where(size < 2**-14, 2**-24, unit)
    large = unit * (1.5 * 2**23)
    nudged = x if nudge is None else x + nudge * unit
    return torch.where(size < 2.0**100, (large + nudged) - large, x)


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Stop at the largest float16, or the residual would add small steps up to an overflow."""
    if dtype != torch.float16:
        return x
    largest = torch.finfo(dtype).max
    return torch.where(x.abs() == torch.inf, x, x.clamp(-largest, largest))


def split(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the nearest `dtype` value to `x`, and the residual that restores `x`."""
    is_infinite, x = x.abs() == torch.inf, saturated(x, dtype)
    rounded = _rounded(x, dtype)
    return rounded.to(dtype), torch.where(is_infinite, 0, x - rounded)


def join(param: Tensor, residual: Tensor) -> Tensor:
    """Undo `split`. A residual too large for its weight belongs to one since overwritten."""
    info, wide = torch.finfo(param.dtype), param.float()
    return wide + torch.where(residual.abs() <= (wide.abs() + info.tiny) * info.eps, residual, 0)


def noise_key[Integer: (int, Tensor)](t: Integer, seed: Integer | int) -> Integer:
    """Hash a step count and a seed to a place in the noise. No product overflows an int64."""
    key = t
    for salt in (0x2545F491, seed % 2**31, seed // 2**31):
        key = (key + salt) % 2**31 * 0x5BD1E995
        key = key ^ (key // 2**29)
    return key // 2**8 % NOISE_PERIOD


def noise(places: Tensor) -> Tensor:
    """Return 16 bits of noise for `places`: the elements' numbers, plus the step's key.

    The key makes each element's noise uniform, and fresh at every step. Stepping by the golden
    ratio spreads it evenly over neighbours.
    """
    return (places * 20251 % NOISE_PERIOD * 2 + 1).int()


def round_stochastically(x: Tensor, noise: Tensor) -> Tensor:
    """Round to bfloat16, up or down, so that the expected result is `x`."""
    bits = (x.view(torch.int32) + noise) & -(2**16)
    return torch.where(x == x, bits.view(torch.float32), x).to(torch.bfloat16)  # a NaN may carry


def round_differentiably(x: Tensor, noise: Tensor) -> Tensor:
    """Do the same in three times the arithmetic, but as autograd and MLIR can follow."""
    return _rounded(x, torch.bfloat16, noise.float() / 2**16 - 0.5).to(torch.bfloat16)
