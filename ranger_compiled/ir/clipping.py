"""Clipping by the norm of all the gradients, as an edit that any rule can take.

Unlike other reductions, `grad_squares` is found before anything else, and in float64. What follows
from it is then the same for every weight, so it joins the step's coefficients.
"""

from sympy import Min, Piecewise, Rational, oo, sqrt, symbols

from ranger_compiled.ir.language import Equations, g
from ranger_compiled.ir.reductions import Model

max_grad_norm, grad_squares, grad_norm = symbols("max_grad_norm grad_squares grad_norm")
clip_factor, skipped, g_clipped = symbols("clip_factor skipped g_clipped")

SQUARES = Model.sum(g**2)
OF_THE_STEP = {
    grad_squares: SQUARES,
    grad_norm: sqrt(grad_squares),
    clip_factor: Min(1, max_grad_norm / (grad_norm + Rational(1, 10**6))),  # as torch has it
    skipped: Piecewise((0, grad_norm < oo), (1, True)),  # then nothing is stored, or counted
}
EQUATIONS = OF_THE_STEP | {g_clipped: clip_factor * g}
COEFFICIENTS = clip_factor, skipped


def is_in(equations: Equations) -> bool:
    return all(equations.get(symbol) == value for symbol, value in EQUATIONS.items())
