"""How far Ranger's own steps can take a weight from its slow weight. One further off was written.

    |θ − φ| ≤ fixed + moment·√v + weight·|φ| + the rounding of `steps` steps

The bound rests on |m| ≤ ratio·√v, which Cauchy–Schwarz carries from each step to the next.
"""

import functools
from typing import NamedTuple

from sympy import Max, Min, Ne, Piecewise, Symbol, sqrt, symbols

from ranger_compiled.ir import spec
from ranger_compiled.ir.language import absolute
from ranger_compiled.ir.lower import Scalars
from ranger_compiled.ir.rule import Rule
from ranger_compiled.ir.spec import alpha, beta1, beta2, decay, rectified, step_size, sync

UNBOUNDED, _TINY = 1e30, 1e-30  # float32 holds both


class Reach(NamedTuple):
    """The bound between two steps. The defaults hold before the first."""

    fixed: float = 0.0
    moment: float = 0.0
    weight: float = 0.0
    steps: float = 1.0  # since the last sync, which counts too
    ratio: float = 0.0
    stray: float = 0.0  # how far the last sync can have left φ outside a clamp or a mask


# The fields that a kernel is given, after the coefficients. All are 0 unless the step is a sync.
LIMITS = "reach_fixed", "reach_moment", "reach_weight", "reach_steps"
COEFFICIENTS = sync, rectified, step_size, decay, beta1, beta2, alpha

fixed, moment, weight, steps, ratio, stray = FIELDS = symbols(Reach._fields)
rounding = Symbol("rounding")  # the most by which storing m or v can scale it
ratio_t, move, adaptive_move, plain_move = symbols("ratio_t move adaptive_move plain_move")
growth, shrink, aged, stray_t = symbols("growth shrink aged stray_t")

_syncs, _beta2 = Ne(sync, 0), Max(beta2, _TINY)
EQUATIONS = {
    ratio_t: sqrt(rounding**3 * (beta1**2 * ratio**2 / _beta2 + (1 - beta1) ** 2 / (1 - beta2))),
    # A rectified step moves a weight by at most `move`, and any other by at most move·√v.
    move: absolute(step_size) * ratio_t,
    adaptive_move: Piecewise((move, Ne(rectified, 0)), (0, True)),
    plain_move: move - adaptive_move,
    aged: moment * rounding / sqrt(_beta2),  # v falls no faster than β₂ lets it
    growth: Max(absolute(decay), 1),
    shrink: absolute(1 - decay),
    # A sync averages φ with weights that are one step away from where the user last put them.
    stray_t: Piecewise(((1 - alpha) * stray + alpha * adaptive_move, _syncs), (stray, True)),
}
NEXT = (
    Piecewise((stray_t, _syncs), (growth * fixed + adaptive_move, True)),
    Piecewise(
        ((1 - alpha) * aged + alpha * plain_move, _syncs), (growth * aged + plain_move, True)
    ),
    Piecewise(
        ((1 - alpha) * weight + alpha * shrink / Max(1 - shrink, _TINY), _syncs),
        (growth * weight + shrink, True),
    ),
    Piecewise((1, _syncs), (steps + 1, True)),
    ratio_t,
    stray_t,
)

# From a reach, `rounding` and a step's COEFFICIENTS, to the reach after that step.
advance = Scalars(
    "advance",
    [*FIELDS, rounding, *COEFFICIENTS],
    EQUATIONS,
    [Min(x, UNBOUNDED, evaluate=False) for x in NEXT],
)

_STEP = spec.m_t, spec.v_t, spec.scale, spec.theta_fast
_ASSUMED = *_STEP, spec.first, spec.phi_0, spec.phi_t, spec.theta_t


@functools.lru_cache(maxsize=256)
def obstacle(rule: Rule) -> str:
    """Say why the bound may not hold for `rule`, or return "" if it does."""
    for symbol in _ASSUMED:
        if rule.equations.get(symbol) != spec.RANGER.equations[symbol]:
            return f"it changes {symbol}"
    for name, pair in spec.STORED.items():
        if rule.stored.get(name) != pair or name in rule.program.single:
            return f"its {name} is not Ranger's"
    for symbol in COEFFICIENTS:
        if symbol.name not in rule.program.coefficients:
            return f"its {symbol} differs between weights"
    for symbol, value in rule.equations.items():
        if symbol not in _ASSUMED and value.has(spec.phi, spec.phi_0):
            return f"its {symbol} reads the slow weights"
    return ""
