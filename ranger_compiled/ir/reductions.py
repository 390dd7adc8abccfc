"""Sums, means and maxima over a row, a parameter or the model, as sympy expressions."""

from dataclasses import dataclass
from typing import Any

import sympy
from sympy.core.symbol import Str


class _Cases(sympy.Expr):
    """A `Piecewise` in disguise. sympy would move a real one out of the reduction around it."""

    is_commutative = True
    is_number = False


class Reduction(sympy.Expr):
    """An `operation` on the values that `argument` takes at the elements of a `scope`."""

    is_commutative = True
    is_number = False

    def __new__(cls, scope: Str, operation: Str, argument: Any) -> "Reduction":
        hidden = sympy.sympify(argument, strict=True).replace(sympy.Piecewise, _Cases)
        return super().__new__(cls, scope, operation, hidden)

    @property
    def scope(self) -> str:
        return self.args[0].name

    @property
    def operation(self) -> str:
        return self.args[1].name

    @property
    def argument(self) -> sympy.Basic:
        return self.args[2].replace(_Cases, sympy.Piecewise)

    def _sympystr(self, printer: Any) -> str:
        return f"{self.scope}.{self.operation}({printer._print(self.argument)})"

    def _latex(self, printer: Any) -> str:
        operator = rf"\operatorname{{{self.operation}}}_{{\mathrm{{{self.scope}}}}}"
        return rf"{operator}\left({printer._print(self.argument)}\right)"


@dataclass(frozen=True)
class Scope:
    """A set of elements. Each of them sees the same result of a reduction."""

    name: str

    def sum(self, x: Any) -> Reduction:
        return Reduction(Str(self.name), Str("sum"), x)

    def mean(self, x: Any) -> Reduction:
        return Reduction(Str(self.name), Str("mean"), x)

    def max(self, x: Any) -> Reduction:
        return Reduction(Str(self.name), Str("max"), x)


Row = Scope("Row")  # the elements that share a first index. A vector is one row
Param = Scope("Param")  # the elements of one parameter
Model = Scope("Model")  # the elements of every parameter that the step updates
