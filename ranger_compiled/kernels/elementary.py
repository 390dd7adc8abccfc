"""`exp` and `log` of float32 as plain arithmetic, to within a few last places.

On the CPU, Inductor would call a library for each vector, and save every register around the call.
"""

import math
from typing import Any

import torch
from torch import Tensor

_LN2_HIGH = 0.693359375  # it has few bits, so that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROOT_OF_HALF = 0x3F3504F3  # the bits of √½
_MANTISSA, _BIAS = 23, 127


def _polynomial(x: Tensor, terms: list[Any]) -> Tensor:
    """Sum terms[i]·xⁱ in pairs. By Horner's rule each product would wait for the one before."""
    while len(terms) > 1:
        pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + _BIAS) << _MANTISSA).view(torch.float32)


def exp(x: Tensor) -> Tensor:
    """eˣ = 2ᵏ·eʳ, with r small enough for a Taylor series."""
    if x.dtype != torch.float32:
        return NotImplemented
    x = x.clamp(-104, 89)  # beyond which the result is 0 or infinite
    k = (x * math.log2(math.e)).round()
    series = _polynomial(
        x - k * _LN2_HIGH - k * _LN2_LOW, [1 / math.factorial(i) for i in range(8)]
    )
    half = k.int() >> 1  # 2ᵏ itself may be out of range
    return series * _power_of_two(half) * _power_of_two(k.int() - half)


def log(x: Tensor) -> Tensor:
    """log(2ᵏ·m) = k·log 2 + 2·atanh((m − 1) / (m + 1)), with m between √½ and √2."""
    if x.dtype != torch.float32:
        return NotImplemented
    is_subnormal = x < torch.finfo(x.dtype).tiny
    bits = torch.where(is_subnormal, x * 2**24, x).view(torch.int32)
    k = (bits - _ROOT_OF_HALF) >> _MANTISSA
    m = (bits - (k << _MANTISSA)).view(torch.float32)
    z = (m - 1) / (m + 1)
    exponent = torch.where(is_subnormal, k.float() - 24, k.float())
    result = z * _polynomial(z * z, [2 / i for i in (1, 3, 5, 7, 9)]) + exponent * math.log(2)
    result = torch.where(x < math.inf, result, x)
    return torch.where(x <= 0, torch.where(x == 0, -math.inf, math.nan), result)


DECOMPOSITIONS = {torch.ops.aten.exp.default: exp, torch.ops.aten.log.default: log}
