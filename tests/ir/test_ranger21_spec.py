"""Proofs about Ranger21's schedule and its momenta."""

import pytest
import sympy
from sympy import Max, Min, symbols

from ranger_compiled.ir import ranger21, spec
from ranger_compiled.ir.ranger21 import RANGER21, cooled, lr_floor, lr_t, warm_down, warm_up

steps, down = symbols("steps down", positive=True, integer=True)
flat, left, beyond = symbols("flat left beyond", nonnegative=True, integer=True)
floor, above = symbols("floor above", nonnegative=True)


def rate(t, up, down, total):
    """The rate at step `t`, for a peak of floor + above."""
    given = {warm_up: up, warm_down: down, ranger21.num_iterations: total, lr_floor: floor}
    given |= {ranger21.unscheduled: False, spec.lr: floor + above, spec.t: t}
    given[ranger21.run_count] = t - 1
    fraction = RANGER21.equations[cooled].subs(given)
    # Min(x, 1) is decided by the sign of x − 1, which sympy sees only once it is one fraction.
    fraction = fraction.replace(Min, lambda a, b: b + Min(sympy.factor(a - b), 0))
    return sympy.simplify(RANGER21.equations[lr_t].subs(given | {cooled: sympy.factor(fraction)}))


def test_the_rate_rises_in_a_line_to_its_peak():
    up = steps + left
    assert rate(steps, up, down, up + 1 + flat + down).equals((floor + above) * steps / up)


def test_it_then_stays_there():
    t = steps + flat
    assert rate(t, steps, down, t + 1 + left + down).equals(floor + above)


def test_it_falls_in_a_line_to_the_floor_at_the_last_step_and_stays_there():
    total = steps + down + left
    wanted = floor + above * left / (down + left + 1)
    assert rate(total - left, steps, down + left, total).equals(wanted)
    assert rate(total + beyond, steps, down + left, total).equals(floor)


def test_the_floor_is_never_above_the_peak():
    assert Max(RANGER21.equations[lr_floor], spec.lr) == spec.lr


def test_mixing_two_independent_momenta_keeps_their_variance():
    newer, older = (RANGER21.expand(x) for x in (ranger21.for_newer, ranger21.for_older))
    assert sympy.simplify(newer**2 + older**2) == 1


@pytest.mark.parametrize("is_odd", [True, False])
def test_each_momentum_forgets_at_adams_rate_and_the_other_rests(is_odd):
    """If each holds g·(1 − β₁ᵗ) for the step t at which it last moved, it does so again."""
    g, t, beta1 = ranger21.g_again, spec.t, spec.beta1
    own, other = (spec.m, ranger21.n) if is_odd else (ranger21.n, spec.m)
    moved, rested = (spec.m_t, ranger21.n_t) if is_odd else (ranger21.n_t, spec.m_t)
    given = {ranger21.odd: is_odd, g: g, own: g * (1 - beta1 ** (t - 2))}
    assert sympy.simplify(RANGER21.expand(moved, given) - g * (1 - beta1**t)) == 0
    assert RANGER21.expand(rested, given) == other
