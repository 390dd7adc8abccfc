"""Ranger, written once. Everything that runs is lowered from these equations.

Each stage is an ordered mapping from a symbol to its definition.
"""

from sympy import Basic, Eq, Mod, Piecewise, Symbol, sqrt, symbols

# The options, under the names that `Ranger` gives them, and the step count 1, 2, ...
lr, beta1, beta2, alpha = symbols("lr beta1 beta2 alpha")
eps, weight_decay, n_sma_threshold = symbols("eps weight_decay n_sma_threshold")
degenerated_to_sgd, maximize = symbols("degenerated_to_sgd maximize")
weight_decouple, fixed_decay = symbols("weight_decouple fixed_decay")
t, k = symbols("t k", integer=True, positive=True)

# One element of a parameter: its weight, gradient, moments and slow weight; and its row.
theta, g, m, v, phi = symbols("theta g m v phi")
row_sum, row_width, g_bar = symbols("row_sum row_width g_bar")

# What the stages define.
bias1, bias2, rho_inf, rho_t = symbols("bias1 bias2 rho_inf rho_t")
rectified, r_squared, r_t = symbols("rectified r_squared r_t")
step_size, sign, decay, l2, first, sync = symbols("step_size sign decay l2 first sync")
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

# A stage of its own, because a sharded row needs a reduction. Without centring, g_bar is 0.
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

# A buffer named here is neither read nor changed unless its condition holds.
NEEDED_WHEN = {"slow_buffer": first | sync}

# The conditions on most steps. It is worth compiling a kernel that assumes them.
USUAL = {rectified: True, first: False, sync: False}


def expand(expression: Basic, given: dict[Symbol, object] | None = None) -> Basic:
    """Write `expression` in terms of options and inputs alone.

    `given` fixes any symbols, defined ones too: `expand(r_t, {rectified: True})`.
    """
    given = given or {}
    for symbol, definition in reversed({**SCHEDULE, **ROW_MEAN, **UPDATE}.items()):
        expression = expression.subs(given).subs(symbol, definition)
    return expression.subs(given)
