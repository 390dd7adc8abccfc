"""The numbers that a step works out before it reads any element: coefficients and facts."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import precision
from ranger_compiled.ir import Rule, clipping, lower
from ranger_compiled.options import Options

CLIPPING = slice(-1 - len(clipping.COEFFICIENTS), -1)  # their place in `coefficient_names`


def coefficient_names(rule: Rule) -> tuple[str, ...]:
    return (*rule.program.coefficients, "noise_key")


def coefficients(rule: Rule, t: int, options: Options) -> tuple[float, ...]:
    """Return the rule's coefficients at step `t`, followed by the key for rounding noise."""
    key = precision.noise_key(t, options.seed) if options.state_dtype else 0
    return (*rule.program.schedule(t, *options.of_rule), key)


@torch.compiler.allow_in_graph
def float_as_tensor(x: float, device: torch.device | str) -> Tensor:
    """Pass a float on without fixing its value, in a node that AOTAutograd will not cache.

    If the caller also computes with the float, a hit in that cache loses its guard and freezes it.
    """
    # Dynamo keeps a float symbolic in a product, but recompiles for each value in `full`.
    return torch.ones((), dtype=torch.float64, device=device) * x


def _as_tensor(x: Any, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x.reshape(()).to(device).double()
    if isinstance(x, int):
        return torch.full((), float(x), dtype=torch.float64, device=device)
    return float_as_tensor(x, device)


def tensor_coefficients(rule: Rule, t: Tensor, options: Options) -> Tensor:
    """Return a float64 row of `coefficients` for each of the counts `t`, without reading them."""
    values = [_as_tensor(x, t.device) for x in options.of_rule]
    columns = rule.program.schedule.on_tensors(t.double(), *values)
    key = precision.noise_key(t, options.seed) if options.state_dtype else t * 0
    return torch.stack([x.double().expand_as(t) for x in (*columns, key)], dim=-1)


def clipped(rows: Tensor, squares: Tensor, max_grad_norm: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Complete a clipping rule's `tensor_coefficients`. Return them, the norm, and if to skip."""
    threshold = _as_tensor(max_grad_norm, rows.device)
    norm, *numbers = lower.clip.on_tensors(squares.to(rows.device).double(), threshold)
    columns = torch.stack([x.double() for x in numbers]).expand(len(rows), -1)
    rows = torch.cat([rows[:, : CLIPPING.start], columns, rows[:, CLIPPING.stop :]], dim=1)
    return rows, norm, numbers[-1] != 0


def facts(rule: Rule, param: Tensor, options: Options) -> tuple[bool, Sequence[Any]]:
    """Say whether the rule reduces the rows of `param`, and return the facts of its shape."""
    shape = param.shape
    width = math.prod(shape[1:]) if len(shape) > 1 else math.prod(shape)
    numbers = len(shape), width, math.prod(shape) * (2 if param.is_complex() else 1)
    if not any(isinstance(x, torch.SymInt) for x in numbers):
        by_rows, *results = rule.program.describe(*numbers, *options.flags)
        return bool(by_rows), results
    # An exported program must serve every size, rows of one element too.
    one = torch.ones((), dtype=torch.float64, device=param.device)
    _, *results = rule.program.describe.on_tensors(*[one * x for x in (*numbers, *options.flags)])
    return True, results
