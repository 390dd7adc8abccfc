"""Move each part of a rule to the cheapest place where it can be computed.

After this every symbol is a number, with conditions as 0 or 1, and has a name that is safe in
Python, C++ and Triton. Each reduction has a symbol of its own.
"""

import enum
import functools
import keyword
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy
from sympy import Basic, Ne, Piecewise, Symbol
from sympy.codegen.cfunctions import expm1
from sympy.logic.boolalg import Boolean

from ranger_compiled.ir import clipping, infinities, language, printer
from ranger_compiled.ir.reductions import Reduction, Scope

width, size = sympy.symbols("width size")  # of a row and of the parameter, across all processes
_RESERVED = {*keyword.kwlist, *printer.NAMES, "width", "size", "noise", "noise_key", "residual"}
_RESERVED |= {"is_far", "reach_fixed", "reach_moment", "reach_weight", "reach_steps"}


class Varies(enum.IntFlag):
    """What a value can change with. A value varies as the union of its parts does.

    From BY_PARAM on, each includes all that are less than it.
    """

    NEVER = 0  # numbers, and the options that are True or False
    BY_STEP = 1
    BY_SHAPE = 2
    BY_PARAM = BY_STEP | BY_SHAPE
    BY_ROW = BY_PARAM | 4
    BY_ELEMENT = BY_ROW | 8


class Reduced(NamedTuple):
    """One sum or maximum."""

    name: str
    scope: str
    operation: str


def _is_condition(x: Basic) -> bool:
    return isinstance(x, Boolean) and not x.is_Symbol


def is_test_of_zero(x: Basic) -> bool:
    return isinstance(x, Ne | sympy.Eq) and x.lhs.is_Symbol and x.rhs == 0


def _rebuilt(x: Basic, change: Callable[[Basic], Basic]) -> Basic:
    if isinstance(x, Piecewise):
        return Piecewise(*[(change(value), change(condition)) for value, condition in x.args])
    return x.func(*map(change, x.args)) if x.args else x


class Stages:
    """A rule's `equations`, in which each part that varies less than the whole has a symbol."""

    def __init__(
        self,
        equations: language.Equations,
        options: Mapping[Symbol, Any],
        stored: Mapping[str, tuple[Symbol, Symbol]],
    ) -> None:
        everything = [*language.INPUTS, *options, *(x for x, _ in stored.values()), *equations]
        self._taken = set(_RESERVED)
        self.renamed = {x: self._fresh(x.name, **x.assumptions0) for x in everything}
        self.options = [self.renamed[x] for x in options]
        self.reads_run_count = any(x.has(language.run_count) for x in equations.values())
        self.options += [language.run_count] * self.reads_run_count  # a step fills it in
        self.flags = [self.renamed[x] for x, default in options.items() if type(default) is bool]
        self.before = {name: self.renamed[x] for name, (x, _) in stored.items()}
        after = {name: self.renamed[x] for name, (_, x) in stored.items()}

        # What the gradients' norm decides is an input from here on, like the step count.
        self.clipping: list[Symbol] = []
        if clipping.is_in(equations):
            self.clipping = [self.renamed[x] for x in clipping.COEFFICIENTS]
            equations = {x: y for x, y in equations.items() if x not in clipping.OF_THE_STEP}

        self.equations: dict[Symbol, Basic] = {}  # a reduction's is its argument
        self.reductions: dict[Symbol, Reduced] = {}
        self._named: dict[Basic, Symbol] = {}
        for symbol, value in infinities.spared(equations, stored["param"][0]).items():
            self.equations[self.renamed[symbol]] = self._number(language.on_reals(value))
        needed = language.needed_by(after.values(), self.equations)
        self.equations = {x: value for x, value in self.equations.items() if x in needed}
        self.reductions = {x: kind for x, kind in self.reductions.items() if x in needed}
        self._find_what_varies(after)

        # What is computed in one place and read in another, by where it is computed.
        self.coefficients: list[Symbol] = []
        self.facts: list[Symbol] = []
        self.row_values: list[Symbol] = []
        plain, self.equations = self.equations, {}
        for symbol, value in plain.items():
            home = Varies.BY_ELEMENT if symbol in self.reductions else self.varies[symbol]
            self.equations[symbol] = self._hoist(value, home)
        self.after = {x: self._hoist(after[x], self.varies[self.before[x]]) for x in after}
        self.coefficients = [x for x in self.coefficients if x not in self.clipping] + self.clipping

    def _fresh(self, name: str, **assumptions: Any) -> Symbol:
        name = re.sub(r"^(?![a-zA-Z])", "x", re.sub(r"\W", "_", name, flags=re.ASCII))
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return Symbol(name, **assumptions)

    def _condition(self, x: Basic) -> Basic:
        if not _is_condition(x):
            return Ne(self._number(x), 0)
        return _rebuilt(x, self._number if x.is_Relational else self._condition)

    def _number(self, x: Basic) -> Basic:
        if _is_condition(x):
            return Piecewise((1, self._condition(x)), (0, True))
        if isinstance(x, Piecewise):
            return Piecewise(*[(self._number(y), self._condition(when)) for y, when in x.args])
        if isinstance(x, Reduction):
            return self._reduced(x)
        for beta in x.free_symbols if x.is_Add else ():
            # 1 − βᵗ loses most of its digits when β is near 1.
            if beta.name in ("beta1", "beta2") and x == 1 - beta**language.t:
                return -expm1(language.t * sympy.log(beta))
        return self.renamed[x] if x.is_Symbol else _rebuilt(x, self._number)

    def _reduced(self, x: Reduction) -> Basic:
        scope = Scope(x.scope)
        if x.operation == "mean":
            return self._reduced(scope.sum(x.argument)) / self._reduced(scope.sum(1))
        if x.operation == "sum" and x.argument == 1 and x.scope != "Model":
            return width if x.scope == "Row" else size
        if x not in self._named:
            argument = self._number(x.argument)
            symbol = self._fresh(f"{x.scope.lower()}_{x.operation}{len(self.reductions)}")
            self.reductions[symbol] = Reduced(symbol.name, x.scope, x.operation)
            self._named[x], self.equations[symbol] = symbol, argument
        return self._named[x]

    def varying(self, x: Basic) -> Varies:
        return functools.reduce(operator.or_, map(self.varies.get, x.free_symbols), Varies.NEVER)

    def _find_what_varies(self, after: Mapping[str, Symbol]) -> None:
        """A buffer has one value for its parameter, until its next value is seen to need more."""
        self.varies = dict.fromkeys([language.t, *self.options, *self.clipping], Varies.BY_STEP)
        self.varies |= dict.fromkeys(self.flags, Varies.NEVER)
        self.varies |= dict.fromkeys([language.ndim, width, size], Varies.BY_SHAPE)
        self.varies |= dict.fromkeys(self.before.values(), Varies.BY_PARAM)
        wider = [language.g, self.before["param"]]
        while wider:
            self.varies |= dict.fromkeys(wider, Varies.BY_ELEMENT)
            for symbol, value in self.equations.items():
                self.varies[symbol] = self.varying(value)
                if reduced := self.reductions.get(symbol):
                    by_row = reduced.scope == "Row"
                    self.varies[symbol] = Varies.BY_ROW if by_row else Varies.BY_PARAM
            wider = [
                x
                for name, x in self.before.items()
                if self.varies[x] == Varies.BY_PARAM < self.varies[after[name]]
            ]

    def _hoist(self, x: Basic, home: Varies) -> Basic:
        """Give a symbol to each largest part of `x` that is computed away from `home`."""
        varies = self.varying(x)
        if home < Varies.BY_PARAM or not x.free_symbols:
            return x
        if x.is_Mul and x.args[0] == -1:
            return -self._hoist(-x, home)
        if x.is_Pow and x.exp == -1 and varies == Varies.BY_SHAPE:
            # A sum times a rounded 1/width leaves a residue, which Adam magnifies.
            return 1 / self._hoist(x.base, home)
        if varies <= Varies.BY_STEP:
            family, prefix = self.coefficients, "c"
        elif varies == Varies.BY_SHAPE:
            family, prefix = self.facts, "fact"
        elif varies == Varies.BY_ROW and home == Varies.BY_ELEMENT:
            family, prefix = self.row_values, "row_value"
        elif isinstance(x, sympy.Mod):
            raise ValueError(f"{x} cannot be lowered: Mod is only for step counts and options")
        else:
            return _rebuilt(x, lambda part: self._hoist(part, home))

        if _is_condition(x):
            if is_test_of_zero(x):
                return x.func(self._hoist(x.lhs, home), 0)
            return Ne(self._hoist(Piecewise((1, x), (0, True)), home), 0)
        if not x.is_Symbol or x in self.reductions:
            if x not in self._named:
                symbol = self._named[x] = self._fresh(f"{prefix}{len(family)}")
                self.equations[symbol], self.varies[symbol] = self._hoist(x, varies), varies
            x = self._named[x]
        if x not in family:
            family.append(x)
        return x

    def when_rows_matter(self) -> Basic:
        """Return a condition on shapes and flags, outside which no `Row` reduction is used."""
        reads: dict[Symbol, Basic] = {}

        def when(x: Basic) -> Basic:
            if not isinstance(x, Piecewise):
                return reads.get(x, sympy.Or(*map(when, x.args)))
            result = sympy.false
            for value, condition in reversed(x.args):
                if self.varying(condition) in (Varies.NEVER, Varies.BY_SHAPE):
                    result = (condition & when(value)) | (~condition & result)
                else:
                    result = when(condition) | when(value) | result
            return result

        for symbol, value in self.equations.items():
            by_row = symbol in self.reductions and self.varies[symbol] == Varies.BY_ROW
            reads[symbol] = sympy.true if by_row else when(value)
        totals = [x for x in self.reductions if self.varies[x] == Varies.BY_PARAM]
        return sympy.Or(*map(when, [*self.after.values(), *totals]))
