"""Ranger21 (arXiv 2106.13731), as `pytorch_optimizer` runs it, and its optional parts."""

import functools

from sympy import Abs, Eq, Max, Min, Mod, Piecewise, Rational, exp, log, oo, sqrt, symbols

from ranger_compiled.ir import spec
from ranger_compiled.ir.language import run_count
from ranger_compiled.ir.reductions import Model, Param, Row
from ranger_compiled.ir.rule import Rule
from ranger_compiled.ir.spec import (
    alpha,
    beta1,
    beta2,
    bias1,
    bias2,
    centred,
    decay,
    eps,
    first,
    fixed_decay,
    g,
    g_bar,
    g_t,
    k,
    l2,
    lr,
    m,
    m_t,
    ndim,
    phi_0,
    phi_t,
    row_width,
    scale,
    sign,
    step_size,
    sync,
    t,
    theta,
    theta_fast,
    theta_t,
    v,
    v_t,
    weight_decay,
    weight_decouple,
)

AUTOMATIC = -1  # in place of a count of warm-up or warm-down steps
DEFAULTS = {
    "num_iterations": 10**15,
    "lr": 1e-3,
    "beta0": 0.9,
    "beta1": 0.9,
    "beta2": 0.999,
    "use_softplus": True,
    "beta_softplus": 50.0,
    "disable_lr_scheduler": False,
    "num_warm_up_iterations": AUTOMATIC,
    "num_warm_down_iterations": AUTOMATIC,
    "warm_down_min_lr": 3e-5,
    "agc_clipping_value": 1e-2,
    "agc_eps": 1e-3,
    "centralize_gradients": True,
    "normalize_gradients": True,
    "lookahead_merge_time": 5,
    "lookahead_blending_alpha": 0.5,
    "weight_decay": 1e-4,
    "weight_decouple": True,
    "fixed_decay": False,
    "norm_loss_factor": 1e-4,
    "eps": 1e-8,
    "maximize": False,
    "adam_debias": False,
}
num_iterations, warm_down_min_lr = symbols("num_iterations warm_down_min_lr")
given_up, given_down = symbols("num_warm_up_iterations num_warm_down_iterations")
unscheduled, adam_debias, beta0 = symbols("disable_lr_scheduler adam_debias beta0")
use_softplus, beta_softplus = symbols("use_softplus beta_softplus")
agc_clipping_value, agc_eps = symbols("agc_clipping_value agc_eps")
centralize, normalize = symbols("centralize_gradients normalize_gradients")
merge_time, blending_alpha = symbols("lookahead_merge_time lookahead_blending_alpha")
norm_loss_factor = symbols("norm_loss_factor")

memory, untuned, early, late = symbols("memory untuned early late")
warm_up, warm_down, cooled, lr_floor, lr_t = symbols("warm_up warm_down cooled lr_floor lr_t")
SCHEDULE = {
    memory: 2 / (1 - beta2),
    untuned: memory + Mod(-memory, 1),  # rounded up
    early: 0.22 * num_iterations,
    late: 0.72 * num_iterations,
    warm_up: Piecewise(
        (given_up, given_up >= 0),
        (early - Mod(early, 1), untuned / num_iterations > 0.45),
        (untuned, True),
    ),
    warm_down: Piecewise(
        (given_down, given_down >= 0), (num_iterations - late + Mod(late, 1), True)
    ),
    # A parameter that starts late warms up by its own count, but warms down with the run.
    cooled: Min((Max(t, run_count + 1) + 1 - num_iterations + warm_down) / (warm_down + 1), 1),
    lr_floor: Min(lr, warm_down_min_lr),
    lr_t: Piecewise(
        (lr, unscheduled),
        (lr - (lr - lr_floor) * cooled, cooled > 0),
        (lr * t / Max(warm_up, t), True),
    ),
    step_size: Piecewise((lr_t, adam_debias), (lr_t / bias1, True)),
    k: merge_time,
    alpha: blending_alpha,
    **{x: spec.SCHEDULE[x] for x in (bias1, bias2, sign, l2, first, sync)},
}

# Each row is clipped by the length of its weights, and centred.
g_in, theta_length, clip, row_mean = symbols("g_in theta_length clip row_mean")
ROWS = {
    g_in: sign * g + l2 * theta,
    theta_length: sqrt(Row.sum(theta**2)),
    clip: Min(
        1, agc_clipping_value * Max(theta_length, agc_eps) / Max(sqrt(Row.sum(g_in**2)), 1e-6)
    ),
    row_width: Row.sum(1),
    row_mean: Row.sum(g_in) / row_width,
    centred: centralize & (row_width > 1) & (ndim > 1),
    g_bar: Piecewise((row_mean, centred), (0, True)),
}

# The result is divided by its standard deviation, and for the momenta by that of the quotient.
# The variance is summed within rows and between them, so that little cancels.
count, offset, within, offsets, between = symbols("count offset within offsets between")
deviation, normalized, gain, again = symbols("deviation normalized gain again")
v_factor, m_factor, g_again = symbols("v_factor m_factor g_again")
MOST_AGAIN = Rational(5, 4)  # a constant gradient would be scaled by 10⁸ twice
NORMALIZATION = {
    count: Param.sum(1),
    offset: clip * (row_mean - g_bar),
    within: Param.sum((clip * (g_in - row_mean)) ** 2),
    offsets: Param.sum(offset**2),
    between: Piecewise((Max(offsets - Param.sum(offset) ** 2 / count, 0), ndim > 1), (0, True)),
    deviation: sqrt((within + between) / Max(count - 1, 1)),
    normalized: normalize & (count > 2),
    gain: Piecewise((1 / (deviation + 1e-8), normalized), (1, True)),
    again: Piecewise((Min(1 / (gain * deviation + 1e-8), MOST_AGAIN), normalized), (1, True)),
    v_factor: gain * clip,
    m_factor: again * v_factor,
    g_t: v_factor * (g_in - g_bar),
    g_again: m_factor * (g_in - g_bar),
}

# Decay is scaled by the model's mean of v_t, which follows from the sums above with no other pass.
mean_v_t, v_mean, most_stable, decay_rate = symbols("mean_v_t v_mean most_stable decay_rate")
pull, norm_loss, keep = symbols("pull norm_loss keep")
DECAY = {
    mean_v_t: (beta2 * Param.sum(v) + (1 - beta2) * gain**2 * (within + offsets)) / Max(count, 1),
    v_mean: (1 + Model.sum(mean_v_t / bias2)) / Model.sum(1),
    most_stable: Piecewise((10, normalize), (10**5, True)),
    decay_rate: Piecewise(
        (0, ~weight_decouple), (weight_decay, fixed_decay), (lr_t * weight_decay, True)
    ),
    decay: 1 - decay_rate * Min(1 / sqrt(v_mean), most_stable),
    pull: 2 * norm_loss_factor * lr_t,
    norm_loss: 1 - pull * (1 - 1 / Max(Abs(decay) * theta_length + eps, 1e-30)),
    keep: decay * norm_loss,
}

# Two momenta take the gradient in turn, and the step goes along the newer and against the older.
n, n_t, v_max, v_max_t, odd, beta1_squared = symbols("n n_t v_max v_max_t odd beta1_squared")
noise_norm, for_newer, for_older = symbols("noise_norm for_newer for_older")
newer, older, unbias, root = symbols("newer older unbias root")
UPDATE = {
    odd: Eq(Mod(t, 2), 1),
    beta1_squared: beta1**2,
    noise_norm: sqrt((1 + beta0) ** 2 + beta0**2),
    for_newer: (1 + beta0) / noise_norm,
    for_older: beta0 / noise_norm,
    newer: beta1_squared * Piecewise((m, odd), (n, True)) + (1 - beta1_squared) * g_again,
    older: Piecewise((n, odd), (m, True)),
    m_t: Piecewise((newer, odd), (m, True)),
    n_t: Piecewise((n, odd), (newer, True)),
    v_t: spec.UPDATE[v_t],
    v_max_t: Max(v_max, v_t),
    unbias: 1 / sqrt(bias2),
    root: unbias * sqrt(v_max_t) + eps,
    scale: Piecewise(
        (
            log(1 + exp(Min(beta_softplus * root, 20))) / beta_softplus,
            use_softplus & (beta_softplus * root <= 20),
        ),
        (root, True),
    ),
    theta_fast: keep * theta - step_size * (for_newer * newer - for_older * older) / scale,
}
LOOKAHEAD = {x: spec.UPDATE[x] for x in (phi_0, phi_t, theta_t)}
EQUATIONS = SCHEDULE | ROWS | NORMALIZATION | DECAY | UPDATE | LOOKAHEAD
STORED = spec.STORED | {"neg_exp_avg": (n, n_t), "max_exp_avg_sq": (v_max, v_max_t)}

# For each part's option: the value that turns the part off, and what the equations then come to.
PARTS = {
    "agc_clipping_value": (float(oo), {clip: 1}),
    "centralize_gradients": (False, {g_bar: 0}),
    "normalize_gradients": (False, {gain: 1, again: 1}),
    "weight_decay": (0, {decay: 1}),
    "weight_decouple": (True, {g_in: sign * g}),  # the part is decay that is not decoupled
    "norm_loss_factor": (0, {norm_loss: 1}),
    "use_softplus": (False, {scale: root}),
    "lookahead_blending_alpha": (1, {theta_t: theta_fast}),
}


@functools.cache
def with_only(parts: frozenset[str]) -> Rule:
    """Return the rule for groups in which every other part is off."""
    equations, stored = dict(EQUATIONS), dict(STORED)
    for name in PARTS.keys() - parts:
        equations |= PARTS[name][1]
    if equations[theta_t] == theta_fast:
        del equations[phi_0], equations[phi_t], stored["slow_buffer"]
    return Rule(equations, DEFAULTS, stored, rare=(first, sync), precise=("slow_buffer",))


RANGER21 = with_only(frozenset(PARTS))


def left_out(rule: Rule) -> list[str]:
    """Name the parts whose equations in `rule` are those for "off"."""
    return [
        name
        for name, (_, without) in PARTS.items()
        if all(rule.equations.get(symbol) == value for symbol, value in without.items())
    ]


def is_ranger21(rule: Rule) -> bool:
    """Say whether `rule` is an edit of Ranger21, and not of Ranger."""
    return "n_sma_threshold" not in rule.program.options
