"""Lower the spec to functions.

Whatever does not depend on an element becomes a *coefficient*: the schedule computes it once, in
float64, and the update takes it as an argument. Conditions become coefficients of 0 or 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from sympy.codegen.cfunctions import expm1

from ranger_compiled.ir import spec
from ranger_compiled.ir.printer import (
    FLOAT_NAMES,
    TENSOR_NAMES,
    FloatPrinter,
    TensorPrinter,
    accumulation,
    define,
)

_INPUTS = (*(before for before, _ in spec.STORED.values()), spec.g, spec.g_bar)
_RESULTS = tuple(after for _, after in spec.STORED.values())
_PER_ELEMENT = {*_INPUTS, *spec.UPDATE}
_coefficients: dict[sympy.Basic, sympy.Symbol] = {}


def _hoist(expression: sympy.Basic) -> sympy.Basic:
    """Replace each largest scalar part of `expression` with a coefficient."""
    if not expression.free_symbols:
        return expression
    if not expression.free_symbols & _PER_ELEMENT:
        name = expression if expression.is_Symbol else sympy.Symbol(f"c{len(_coefficients)}")
        return _coefficients.setdefault(expression, name)
    if isinstance(expression, sympy.Piecewise):
        cases = (
            (_hoist(x), c if c is sympy.true else sympy.Ne(_hoist(c), 0))
            for x, c in expression.args
        )
        return sympy.Piecewise(*cases)
    return expression.func(*map(_hoist, expression.args)) if expression.args else expression


def _without_cancellation(expression: sympy.Basic) -> sympy.Basic:
    """Rewrite 1 − βᵗ, which loses most of its digits when β is near 1."""
    beta = sympy.Wild("beta", properties=[lambda x: x.is_Symbol])
    match = expression.match(1 - beta**spec.t) if expression.is_Add else None
    return -expm1(spec.t * sympy.log(match[beta])) if match else expression


def _sqrt_with_finite_slope(x: torch.Tensor) -> torch.Tensor:
    """The slope of √v is infinite at 0, where autograd would multiply it by m = 0."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


_update = {symbol: _hoist(value) for symbol, value in spec.UPDATE.items()}
_needed = {name: _hoist(condition) for name, condition in spec.NEEDED_WHEN.items()}
_schedule = {symbol: _without_cancellation(value) for symbol, value in spec.SCHEDULE.items()}
_schedule |= {symbol: value for value, symbol in _coefficients.items() if symbol != value}
_used = set().union(*(value.free_symbols for value in (*_schedule.values(), *_coefficients)))
_options = sorted(_used - {spec.t, *_schedule}, key=str)

COEFFICIENTS = tuple(_coefficients.values())
OPTIONS = tuple(map(str, _options))
STORED = tuple(spec.STORED)
NEEDED_WHEN = {name: COEFFICIENTS.index(symbol) for name, symbol in _needed.items()}


def scalars(*results: sympy.Symbol) -> Callable[..., Any]:
    """Return f(t, *OPTIONS) -> the given symbols of the schedule, on Python numbers."""
    return define("schedule", (spec.t, *_options), _schedule, results, FloatPrinter(), FLOAT_NAMES)


def _on_tensors(
    name: str, arguments: Any, equations: Any, results: Any, **names: Any
) -> Callable[..., Any]:
    return define(name, arguments, equations, results, TensorPrinter(), TENSOR_NAMES | names)


# (t, *OPTIONS) -> COEFFICIENTS
schedule = scalars(*COEFFICIENTS)
tensor_schedule = _on_tensors("schedule", (spec.t, *_options), _schedule, COEFFICIENTS)

# beta2 -> rho_inf
rho_inf = define("rho_inf", [spec.beta2], {}, [_schedule[spec.rho_inf]], FloatPrinter(), {})

# (row_sum, row_width) -> g_bar
row_mean = _on_tensors("row_mean", (spec.row_sum, spec.row_width), spec.ROW_MEAN, spec.ROW_MEAN)

# (*STORED, g, g_bar, *COEFFICIENTS) -> STORED
update = _on_tensors("update", (*_INPUTS, *COEFFICIENTS), _update, _RESULTS)
differentiable_update = _on_tensors(
    "update", (*_INPUTS, *COEFFICIENTS), _update, _RESULTS, sqrt=_sqrt_with_finite_slope
)


def _fold(values: dict[sympy.Basic, sympy.Basic]) -> tuple[dict[Any, Any], list[sympy.Basic]]:
    """Return the update's equations and results, simplified for the known `values`."""
    values, equations = dict(values), {}
    for symbol, value in _update.items():
        value = value.xreplace(values)
        if value.is_Atom:
            values[symbol] = value
        else:
            equations[symbol] = value
    results = [symbol.xreplace(values) for symbol in _RESULTS]
    return equations, [sympy.Symbol(f"full_like(g, {x})") if x.is_Number else x for x in results]


_usual = {
    symbol: sympy.Integer(bool(known))
    for value, symbol in _coefficients.items()
    if not (known := value.xreplace({s: sympy.S(x) for s, x in spec.USUAL.items()})).free_symbols
}

# `update` where each coefficient at an index in USUAL has the value given there.
USUAL = {COEFFICIENTS.index(symbol): int(value) for symbol, value in _usual.items()}
usual_update = _on_tensors("update", (*_INPUTS, *COEFFICIENTS), *_fold(_usual))


@functools.cache
def eager_update(known: tuple[int | None, ...]) -> Callable[..., Any]:
    """Return `update` for coefficients that are numbers. It may overwrite the stored tensors.

    `known` has the values of (g_bar, *COEFFICIENTS) to fold in, and None for the others.
    """
    pairs = zip((spec.g_bar, *COEFFICIENTS), known, strict=True)
    equations, results = _fold({s: sympy.Integer(x) for s, x in pairs if x is not None})
    values = [*equations.values(), *results]
    for i, (symbol, value) in enumerate(equations.items()):
        spare = [x for x in _INPUTS[: len(STORED)] if not any(y.has(x) for y in values[i + 1 :])]
        equations[symbol] = accumulation(value, spare, _PER_ELEMENT)
    return _on_tensors("update", (*_INPUTS, *COEFFICIENTS), equations, results)
