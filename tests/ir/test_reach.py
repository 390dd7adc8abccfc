"""The bound on how far steps take a weight from its slow weight."""

import pytest
import sympy
from sympy import symbols

from ranger_compiled.ir import reach, spec
from tests import rules


def test_the_ratio_bounds_the_next_moments_if_it_bounds_these():
    """ratio_t²·v_t − m_t² is a square plus a multiple of ratio²·v − m², so it is not negative."""
    ratio, beta1, beta2, m, g = reach.ratio, spec.beta1, spec.beta2, spec.m, spec.g_t
    ratio_t = reach.EQUATIONS[reach.ratio_t].subs(reach.rounding, 1)
    ratio_t = ratio_t.replace(sympy.Max, lambda *_: beta2)
    spare = symbols("spare", nonnegative=True)
    v_t = spec.UPDATE[spec.v_t].subs(spec.v, m**2 / ratio**2 + spare)
    root = beta1 * (1 - beta2) * ratio**2 * g - beta2 * (1 - beta1) * m
    wanted = root**2 / (ratio**2 * beta2 * (1 - beta2)) + ratio_t**2 * beta2 * spare
    assert sympy.simplify(ratio_t**2 * v_t - spec.UPDATE[spec.m_t] ** 2 - wanted) == 0


def test_the_worst_gradients_attain_the_ratio():
    now, m, v, (beta1, beta2) = reach.Reach(), 0, 0, (0.95, 0.999)
    for t in range(200):
        g = (beta2 / beta1) ** t
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        now = reach.Reach(*reach.bound(spec.RANGER).advance(*now, 1, 0, 1, 0, 1, beta1, beta2, 0.5))
        assert m / v**0.5 == pytest.approx(now.ratio)
    assert now.ratio == pytest.approx(5.09, abs=0.01)


@pytest.mark.parametrize(
    ("rule", "obstacle"),
    [
        (spec.RANGER, ""),
        (spec.RANGER.edit({spec.g_t: sympy.tanh(spec.g), spec.step_size: spec.lr}), ""),
        (rules.CAUTIOUS, "it changes theta_fast"),
        (rules.AMSGRAD, "it changes scale"),
        (rules.ANCHORED, "its g_t reads the slow weights"),
        (spec.RANGER.edit({spec.decay: spec.g}), "its decay differs between weights"),
    ],
)
def test_it_is_claimed_only_for_the_rules_that_it_was_proved_for(rule, obstacle):
    assert reach.obstacle(rule) == obstacle
