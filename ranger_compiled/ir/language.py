"""What a rule may say. Anything else is refused here, so lowering meets no surprise."""

import graphlib
from collections.abc import Collection, Iterable, Mapping

import sympy
from sympy.core.relational import Relational
from sympy.logic.boolalg import ITE, BooleanAtom

from ranger_compiled.ir.reductions import Reduction

Equations = Mapping[sympy.Symbol, sympy.Basic]

# Every rule has these inputs, beside its options and what it stores.
t = sympy.Symbol("t", integer=True, positive=True)
g, ndim = sympy.symbols("g ndim")
run_count = sympy.Symbol("run_count")  # the greatest count of any parameter, before this step
INPUTS = t, g, ndim, run_count

FUNCTIONS = sympy.Abs, sympy.sign, sympy.Min, sympy.Max, sympy.exp, sympy.log, sympy.tanh


class absolute(sympy.Function):
    """`Abs`, without the rewriting that sympy does for complex arguments."""

    is_extended_real = True

    @classmethod
    def eval(cls, x: sympy.Basic) -> sympy.Basic | None:
        return abs(x) if x.is_Number else None


_ARITHMETIC = sympy.Add, sympy.Mul, sympy.Pow, sympy.Mod, absolute
_LOGIC = Relational, sympy.And, sympy.Or, sympy.Not, ITE, BooleanAtom


def on_reals(x: sympy.Basic) -> sympy.Basic:
    """Drop what sympy adds for complex symbols, as when Abs(exp(x)) becomes exp(re(x))."""
    x = x.replace(sympy.Abs, absolute).replace(sympy.im, lambda _: sympy.S.Zero)
    return x.replace(sympy.re, lambda y: y).replace(sympy.conjugate, lambda y: y)


def _check_cases(x: sympy.Piecewise, symbol: sympy.Symbol, reached: sympy.Basic) -> None:
    """sympy drops the last case of an inner `Piecewise` where the outer one cannot reach it."""
    for value, condition in x.args:
        _check_expression(condition, symbol)
        _check_expression(value, symbol, reached & condition)
        reached &= ~condition
    if reached is not sympy.false and sympy.satisfiable(reached):
        raise ValueError(
            f"{symbol} has no value where all the conditions of {x} fail. "
            "End the Piecewise with (value, True)."
        )


def _check_expression(
    x: sympy.Basic, symbol: sympy.Symbol, reached: sympy.Basic = sympy.true
) -> None:
    """Raise if the definition of `symbol` has a part `x` that cannot be lowered."""
    parts = x.args
    if isinstance(x, sympy.Piecewise):
        return _check_cases(x, symbol, reached)
    if isinstance(x, Reduction):
        parts, reached = (x.argument,), sympy.true
    elif x.is_Number or x.is_NumberSymbol or x in (sympy.I, sympy.zoo):
        if not x.is_extended_real:
            raise ValueError(f"{symbol} uses {x}, which is not a real number")
    elif type(x) is not sympy.Symbol and not isinstance(x, FUNCTIONS + _ARITHMETIC + _LOGIC):
        raise ValueError(
            f"{symbol} uses {type(x).__name__}, in {x}, which cannot be lowered. A rule may use "
            "arithmetic, comparisons, &, |, ~, Piecewise, sqrt, "
            f"{', '.join(function.__name__ for function in FUNCTIONS)}, Row, Param and Model."
        )
    for part in parts:
        _check_expression(part, symbol, reached)


def needed_by(results: Iterable[sympy.Basic], equations: Equations) -> set[sympy.Symbol]:
    """Return the symbols that `results` use, directly or through ordered `equations`."""
    needed = {x for result in results for x in result.free_symbols}
    for symbol, value in reversed(list(equations.items())):
        if symbol in needed:
            needed |= value.free_symbols
    return needed


def ordered(equations: Equations, inputs: Collection[sympy.Symbol]) -> Equations:
    """Check `equations`, and return them with each definition before its uses."""
    uses = {}
    for symbol, value in equations.items():
        if symbol in inputs:
            raise ValueError(
                f"{symbol} is an input of the rule, so it cannot be defined. "
                "Define a new symbol, and edit the equations that should use it."
            )
        _check_expression(on_reals(value), symbol)
        if undefined := value.free_symbols - {*equations, *inputs}:
            raise ValueError(
                f"{symbol} uses {', '.join(sorted(map(str, undefined)))}, which is not defined. "
                "Give it an equation, or declare it in options= or buffers=."
            )
        uses[symbol] = [x for x in equations if x in value.free_symbols]
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        raise ValueError(
            f"the equations form a cycle: {' uses '.join(map(str, error.args[1][::-1]))}. To build "
            "on an equation that you replace, use its old value, rule.equations[symbol]."
        ) from None

    result: dict[sympy.Symbol, sympy.Basic] = {}

    def place(symbol: sympy.Symbol) -> None:  # unlike the sorter, this keeps the author's order
        if symbol not in result:
            for used in uses[symbol]:
                place(used)
            result[symbol] = equations[symbol]

    for symbol in equations:
        place(symbol)
    return result
