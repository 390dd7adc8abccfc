"""Proofs about the spec, against formulas that are stated here independently."""

import itertools

import pytest
import sympy
from sympy import Rational, exp, limit, oo, simplify, sqrt

from ranger_compiled.ir import spec
from ranger_compiled.ir.spec import alpha, beta1, beta2, eps, expand, g, lr, m, phi, t, theta, v

RECTIFIED = {spec.rectified: True}
x = sympy.Symbol("x", positive=True)


def test_r_t_is_the_papers_term_times_the_bias_correction():
    rho_inf = 2 / (1 - beta2) - 1
    rho = rho_inf - 2 * t * beta2**t / (1 - beta2**t)
    paper = sqrt((rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho))
    ours = expand(spec.r_t, RECTIFIED)
    assert ours.exp == Rational(1, 2)  # both are principal roots, so squares decide
    assert sympy.cancel(ours**2 - paper**2 * (1 - beta2**t)) == 0


def test_rho_starts_at_one():
    assert simplify(expand(spec.rho_t, {t: 1})) == 1


def test_rho_tends_to_rho_inf():
    assert limit(expand(spec.rho_t - spec.rho_inf, {beta2: exp(-x)}), t, oo) == 0


def test_r_t_tends_to_one():
    bias = limit(expand(spec.bias2, {beta2: exp(-x)}), t, oo)
    assert (
        simplify(expand(spec.r_t, {**RECTIFIED, spec.rho_t: spec.rho_inf, spec.bias2: bias})) == 1
    )


def test_r_t_vanishes_where_rho_is_four():
    assert expand(spec.r_t, {**RECTIFIED, spec.rho_t: 4}) == 0


def test_rho_is_the_length_of_the_matching_simple_moving_average():
    # Induction on t. S(t) = (1 − β₂ᵗ) Σᵢ wᵢ (t + 1 − i) is 0 at t = 0, and with j = t − i it is
    # Σⱼ (1 − β₂) β₂ʲ (j + 1) over j < t, so it grows by (1 − β₂) β₂ᵗ (t + 1).
    total = sympy.cancel((expand(spec.rho_t) + 1) / 2 * (1 - beta2**t))
    assert simplify(total.subs(t, 0)) == 0
    assert simplify(total.subs(t, t + 1) - total - (1 - beta2) * beta2**t * (t + 1)) == 0
    weights = {i: (1 - beta2) * beta2 ** (7 - i) / (1 - beta2**7) for i in range(1, 8)}
    written_out = 2 * sum(w * (7 + 1 - i) for i, w in weights.items()) - 1
    assert sympy.cancel(expand(spec.rho_t, {t: 7}) - written_out) == 0


@pytest.mark.parametrize("width", [2, 3, 7])
def test_a_centred_row_sums_to_zero(width):
    row = sympy.symbols(f"g:{width}")
    given = {spec.row_sum: sum(row), spec.row_width: width, spec.l2: 0}
    assert simplify(sum(expand(spec.g_t, {**given, g: element}) for element in row)) == 0


@pytest.mark.parametrize(("first", "sync"), list(itertools.product([True, False], repeat=2)))
def test_alpha_of_one_is_radam(first, sync):
    given = {**RECTIFIED, alpha: 1, spec.first: first, spec.sync: sync, spec.g_bar: 0, spec.r_t: x}
    given |= {spec.maximize: False, spec.weight_decouple: False, spec.weight_decay: 0}
    moment, square = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
    radam = theta - lr * x * moment / (1 - beta1**t) / (sqrt(square) + eps)
    assert simplify(expand(spec.theta_t, given) - radam) == 0


@pytest.mark.parametrize("sgd", [True, False])
def test_warm_up_is_momentum_sgd_or_nothing(sgd):
    given = {spec.rectified: False, spec.degenerated_to_sgd: sgd, spec.decay: 1, spec.m_t: x}
    assert simplify(theta - expand(spec.theta_fast, given)) == simplify(
        int(sgd) * lr * x / (1 - beta1**t)
    )


@pytest.mark.parametrize(
    ("rho", "rho_inf", "expected"), [(5, 9, True), (4.99, 9, False), (5, 5, False)]
)
def test_rectification_starts_at_the_threshold_if_it_is_below_the_limit(rho, rho_inf, expected):
    given = {spec.rho_t: rho, spec.rho_inf: rho_inf, spec.n_sma_threshold: 5}
    assert bool(expand(spec.rectified, given)) is expected


def test_the_three_kinds_of_weight_decay():
    def effect(decouple, fixed):
        given = {spec.weight_decouple: decouple, spec.fixed_decay: fixed, spec.weight_decay: x}
        given |= {spec.step_size: 0, spec.g_bar: 0, spec.maximize: True}
        return expand(spec.theta_fast, given), expand(spec.g_t, given)

    assert effect(True, False) == (theta * (1 - lr * x), -g)
    assert effect(True, True) == (theta * (1 - x), -g)
    assert effect(False, False) == effect(False, True) == (theta, -g + x * theta)


@pytest.mark.parametrize(("count", "k"), [(1, 1), (1, 3), (2, 3), (3, 3), (4, 3), (6, 3)])
def test_lookahead_starts_from_the_first_weights_and_syncs_every_k_steps(count, k):
    given = {t: count, spec.k: k, spec.theta_fast: x}
    slow = theta if count == 1 else phi
    expected = (slow + alpha * (x - slow),) * 2 if count % k == 0 else (x, slow)
    assert (expand(spec.theta_t, given), expand(spec.phi_t, given)) == expected


def test_slow_weights_are_unread_and_unchanged_unless_a_rare_condition_holds():
    for first, sync in itertools.product([True, False], repeat=2):
        given = {spec.first: first, spec.sync: sync, spec.theta_fast: x}
        idle = expand(spec.phi_t, given) == phi and not expand(spec.theta_t, given).has(phi)
        assert idle != any(given[condition] for condition in spec.RANGER.rare)
