"""Rules that between them use every kind of reduction, buffer and option."""

import sympy
from sympy import Abs, Max, Min, Piecewise, exp, sqrt, tanh

from ranger_compiled.ir import Model, Param, Row, spec
from ranger_compiled.ir.spec import RANGER, g, g_bar, g_t, m_t, scale, theta, theta_fast

v_max, v_max_t, gamma, norm, norm_t, last = sympy.symbols("v_max v_max_t gamma norm norm_t last")
direction = m_t / scale


def stepping(direction):
    return {theta_fast: spec.decay * theta - spec.step_size * direction}


AMSGRAD = RANGER.edit(
    {
        v_max_t: Max(gamma * v_max, spec.v_t),
        scale: Piecewise((sqrt(v_max_t) + spec.eps, spec.rectified), (1, True)),
    },
    options={"gamma": 0.99},
    buffers={"max_exp_avg_sq": (v_max, v_max_t)},
)
CAUTIOUS = RANGER.edit(stepping(Piecewise((direction, m_t * g_t > 0), (0, True))))
# Rows are reduced twice before the moments, and once after them.
ROWS = RANGER.edit(
    {g_t: (g - g_bar) / (1 + sqrt(Row.mean((g - g_bar) ** 2)))}
    | stepping(direction / (1 + Row.max(Abs(direction))))
)
# The model is reduced before the moments. A buffer with one value follows a total after them.
TOTALS = RANGER.edit(
    {
        g_t: (g - g_bar) * Min(1, 3 / sqrt(Model.sum(g**2))) + Model.mean(theta) / 10,
        norm_t: gamma * norm + (1 - gamma) * Param.mean(direction**2),
        **stepping(direction * exp(-norm_t) * tanh(Param.max(Abs(theta))) / Model.max(Abs(theta))),
    },
    options={"gamma": 0.5},
    buffers={"norm": (norm, norm_t)},
)
# Its buffers take the values of inputs, which the same step overwrites.
HISTORY = RANGER.edit(
    stepping(direction + (theta - last) / 3 + norm / 5),
    buffers={"last_weights": (last, theta), "last_gradient": (norm, g)},
)

# It reads buffers on steps that leave them as they are.
ANCHORED = RANGER.edit(
    {
        norm_t: Piecewise((theta, spec.sync), (norm, True)),
        g_t: g + (theta - spec.phi_0) / 10 - norm / 3,
    },
    buffers={"anchor": (norm, norm_t)},
)

ALL = {"amsgrad": AMSGRAD, "cautious": CAUTIOUS, "rows": ROWS, "totals": TOTALS, "history": HISTORY}
ALL |= {"anchored": ANCHORED}
