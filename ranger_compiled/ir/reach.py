"""How far Ranger's own steps can take a weight from its slow weight. One further off was written.

    |θ − φ| ≤ fixed + moment·√v + weight·|φ| + the rounding of `steps` steps

The bound rests on |m| ≤ ratio·√v, which Cauchy–Schwarz carries from each step to the next.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from sympy import Max, Min, Ne, Piecewise, S, Symbol, sqrt, symbols

from ranger_compiled.ir import extras, ranger21, spec
from ranger_compiled.ir.language import absolute, ordered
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

# With gc_loc=False a row's mean is taken from each move, which can double it. Other weights' v
# then bound a move that is not rectified, so it counts as unbounded.
_CENTRING = {
    adaptive_move: Piecewise((2 * move, Ne(rectified, 0)), (0, True)),
    plain_move: Piecewise((0, Ne(rectified, 0)), (UNBOUNDED * Min(move * UNBOUNDED, 1), True)),
}

# In Ranger21 each momentum advances on every other step, and `ratio` bounds both by the largest v
# so far. Two steps take r² to β₁⁴r²/β₂² + (1 − β₁²)²/(1 − β₂), and `ratio` is the greatest fixed
# point of that for any βs so far.
_squared, push = ranger21.beta1_squared, absolute(ranger21.pull)
_room = Max(1 - rounding**4 * _squared**2 / _beta2**2, _TINY)
_most_decay = absolute(ranger21.decay_rate) * ranger21.most_stable
_weights = (ranger21.for_newer + ranger21.for_older) * ranger21.MOST_AGAIN / ranger21.unbias
_RANGER21 = {
    ratio_t: Max(ratio, rounding**2 * (1 - _squared) / sqrt((1 - beta2) * _room)),
    move: absolute(step_size) * _weights * ratio_t + push,  # no weight is longer than its row
    adaptive_move: move,
    plain_move: S.Zero,
    aged: S.Zero,
    shrink: _most_decay + (1 + _most_decay) * push,
    growth: 1 + shrink,
}
_OF_PARTS = ranger21.pull, ranger21.decay_rate, ranger21.most_stable  # 0 if the part is left out


class Bound(NamedTuple):
    """`advance` takes a reach, `rounding` and those `coefficients`, and returns the next reach."""

    coefficients: tuple[str, ...]  # `sync` is the first
    advance: Scalars


def _bound(edits: Mapping[Symbol, Any], coefficients: tuple[Symbol, ...]) -> Bound:
    absent = {x: S.Zero for x in _OF_PARTS if x not in coefficients}
    equations = {x: y.xreplace(absent) for x, y in {**EQUATIONS, **edits}.items()}
    inputs = [*FIELDS, rounding, *coefficients]
    results = [Min(x, UNBOUNDED, evaluate=False) for x in NEXT]
    advance = Scalars("advance", inputs, ordered(equations, inputs), results)
    return Bound(tuple(x.name for x in coefficients), advance)


class _Proof(NamedTuple):
    """The forms that some equations must have, and what the bound then is."""

    assumed: Mapping[Symbol, list[Any]]
    stored: Mapping[str, Any]
    edits: Mapping[Symbol, Any]
    coefficients: tuple[Symbol, ...]


_LOOKAHEAD = spec.first, spec.phi_0, spec.phi_t, spec.theta_t


def _proof(rule: Rule) -> _Proof:
    if ranger21.is_ranger21(rule):
        r = ranger21
        step = r.theta_length, step_size, r.m_factor, r.again, spec.g_t, r.g_again, *r.UPDATE
        assumed = {x: [r.EQUATIONS[x]] for x in (*step, decay, r.norm_loss, r.keep, *_OF_PARTS)}
        for _, without in r.PARTS.values():
            for symbol in without.keys() & assumed.keys():
                assumed[symbol].append(without[symbol])
        assumed |= {x: [r.EQUATIONS[x]] for x in _LOOKAHEAD}
        of_parts = [x for x in _OF_PARTS if x.name in rule.program.coefficients]
        needed = sync, alpha, step_size, beta2, _squared, r.for_newer, r.for_older, r.unbias
        return _Proof(assumed, r.STORED, _RANGER21, (*needed, *of_parts))
    step = spec.m_t, spec.v_t, spec.scale, spec.theta_fast
    plain = {x: spec.RANGER.equations[x] for x in (*step, *_LOOKAHEAD)}
    centring = extras.centring_the_update(plain) if extras.update_mean in rule.equations else {}
    assumed = {x: [y] for x, y in (plain | centring).items()}
    return _Proof(assumed, spec.STORED, _CENTRING if centring else {}, COEFFICIENTS)


@functools.lru_cache(maxsize=256)
def obstacle(rule: Rule) -> str:
    """Say why the bound may not hold for `rule`, or return "" if it does."""
    proof = _proof(rule)
    for symbol, forms in proof.assumed.items():
        if rule.equations.get(symbol) not in forms:
            return f"it changes {symbol}"
    for name, pair in proof.stored.items():
        if rule.stored.get(name) != pair or name in rule.program.single:
            return f"its {name} is not Ranger's"
    for symbol in proof.coefficients:
        if symbol.name not in rule.program.coefficients:
            return f"its {symbol} differs between weights"
    for symbol, value in rule.equations.items():
        if symbol not in proof.assumed and value.has(spec.phi, spec.phi_0):
            return f"its {symbol} reads the slow weights"
    return ""


@functools.lru_cache(maxsize=256)
def bound(rule: Rule) -> Bound:
    """Return the bound of a rule that has no `obstacle`."""
    proof = _proof(rule)
    return _bound(proof.edits, proof.coefficients)
