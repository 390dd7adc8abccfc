"""Ranger, written once. Everything that runs is lowered from these equations."""

from sympy import Basic, Eq, Mod, Piecewise, Symbol, sqrt, symbols

from ranger_compiled.ir.language import g, ndim, t
from ranger_compiled.ir.reductions import Row
from ranger_compiled.ir.rule import Rule

# The inputs are the step count t = 1, 2, ..., the gradient g, the parameter's ndim, and these.
theta, m, v, phi = symbols("theta m v phi")
lr, beta1, beta2, alpha = symbols("lr beta1 beta2 alpha")
eps, weight_decay, n_sma_threshold = symbols("eps weight_decay n_sma_threshold")
degenerated_to_sgd, maximize = symbols("degenerated_to_sgd maximize")
weight_decouple, fixed_decay = symbols("weight_decouple fixed_decay")
use_gc, gc_conv_only = symbols("use_gc gc_conv_only")
k = Symbol("k", integer=True, positive=True)

# What the stages define.
bias1, bias2, rho_inf, rho_t = symbols("bias1 bias2 rho_inf rho_t")
rectified, r_squared, r_t = symbols("rectified r_squared r_t")
step_size, sign, decay, l2, first, sync = symbols("step_size sign decay l2 first sync")
row_width, centred, row_sum, g_bar = symbols("row_width centred row_sum g_bar")
g_t, m_t, v_t, scale, theta_fast = symbols("g_t m_t v_t scale theta_fast")
phi_0, phi_t, theta_t = symbols("phi_0 phi_t theta_t")

SCHEDULE = {
    bias1: 1 - beta1**t,
    bias2: 1 - beta2**t,
    rho_inf: 2 / (1 - beta2) - 1,
    rho_t: rho_inf - 2 * t * beta2**t / bias2,
    # ρ_t < ρ∞ always, but rounding can close the gap and reach 0/0 in r_t.
    rectified: (rho_t >= n_sma_threshold) & (rho_inf > n_sma_threshold),
    # The choice is inside the root, so that the branch not taken makes no NaN.
    r_squared: Piecewise(
        (
            bias2 * (rho_t - 4) * (rho_t - 2) * rho_inf / (rho_inf - 4) / (rho_inf - 2) / rho_t,
            rectified,
        ),
        (1, True),
    ),
    r_t: sqrt(r_squared),
    step_size: Piecewise((lr * r_t / bias1, rectified | degenerated_to_sgd), (0, True)),
    sign: Piecewise((-1, maximize), (1, True)),
    decay: Piecewise(
        (1, ~weight_decouple), (1 - weight_decay, fixed_decay), (1 - lr * weight_decay, True)
    ),
    l2: Piecewise((0, weight_decouple), (weight_decay, True)),
    first: Eq(t, 1),
    sync: Eq(Mod(t, k), 0),
}

ROW_SUM = {
    row_width: Row.sum(1),
    # A row of one element is left alone, or it would never move.
    centred: use_gc & (row_width > 1) & (ndim > 1) & (~gc_conv_only | (ndim > 3)),
    row_sum: Piecewise((Row.sum(g), centred), (0, True)),
}
ROW_MEAN = {g_bar: row_sum / row_width}

UPDATE = {
    g_t: sign * (g - g_bar) + l2 * theta,
    m_t: beta1 * m + (1 - beta1) * g_t,
    v_t: beta2 * v + (1 - beta2) * g_t**2,
    scale: Piecewise((sqrt(v_t) + eps, rectified), (1, True)),
    theta_fast: decay * theta - step_size * m_t / scale,
    phi_0: Piecewise((theta, first), (phi, True)),
    phi_t: Piecewise((phi_0 + alpha * (theta_fast - phi_0), sync), (phi_0, True)),
    theta_t: Piecewise((phi_t, sync), (theta_fast, True)),
}

# What is stored, by name: its symbol before the step and after it.
STORED = {
    "param": (theta, theta_t),
    "exp_avg": (m, m_t),
    "exp_avg_sq": (v, v_t),
    "slow_buffer": (phi, phi_t),
}

DEFAULTS = {
    "lr": 1e-3,
    "beta1": 0.95,
    "beta2": 0.999,
    "alpha": 0.5,
    "k": 6,
    "n_sma_threshold": 5.0,
    "degenerated_to_sgd": False,
    "weight_decay": 0.0,
    "weight_decouple": True,
    "fixed_decay": False,
    "use_gc": True,
    "gc_conv_only": False,
    "eps": 1e-5,
    "maximize": False,
}

RANGER = Rule(
    SCHEDULE | ROW_SUM | ROW_MEAN | UPDATE,
    DEFAULTS,
    STORED,
    rare=(first, sync),
    precise=("slow_buffer",),
)


def expand(expression: Basic, given: dict[Symbol, object] | None = None) -> Basic:
    """Write `expression` in terms of options and inputs, with `row_sum` and `row_width` as inputs.

    `given` fixes any symbols, defined ones too: `expand(r_t, {rectified: True})`.
    """
    return RANGER.expand(expression, {row_sum: row_sum, row_width: row_width, **(given or {})})
