"""Rewrite the two forms in which an infinite weight, such as a masked logit, would become NaN.

No finite value changes, and no derivative.
"""

import sympy
from sympy import Basic, Eq, Piecewise, Symbol

from ranger_compiled.ir.language import Equations, absolute


def _is_infinite(x: Basic) -> Basic:
    return Eq(absolute(x), sympy.oo)


def spared(equations: Equations, weights: Symbol) -> Equations:
    """Return `equations`, in which 0·∞ is 0 for a term that is off, and ∞ + c·(b − ∞) is ∞."""
    switches = {
        x for x, y in equations.items() if y.is_Piecewise and any(z == 0 for z, _ in y.args)
    }

    def term(x: Basic, total: Basic) -> Basic:
        if not x.is_Mul or len(x.args) != 2:
            return x
        for factor, other in x.args, x.args[::-1]:
            if factor in switches and other == weights:
                is_off = absolute(factor) <= 0  # unlike an equality, this is worked out once
                return factor * Piecewise((0, is_off & _is_infinite(other)), (other, True))
            for start in total.args:
                if start.is_Symbol and other.is_Add and -start in other.args:
                    return factor * Piecewise((0, _is_infinite(start)), (other, True))
        return x

    def total(x: Basic) -> Basic:
        return sympy.Add(*(term(y, x) for y in x.args))

    return {x: y.replace(lambda z: z.is_Add, total) for x, y in equations.items()}
