"""Folding numbers into a rule, and updating in place, change none of its results."""

import pytest
import sympy
import torch
from sympy import Max, Piecewise, sqrt

from ranger_compiled import Ranger, functional
from ranger_compiled.ir import Row
from ranger_compiled.ir.spec import RANGER, g, g_t, m, m_t, phi
from tests.optimizer.test_rules import pure_run
from tests.training import assert_same, parameters, train

x, y, kept, kept_t, off = sympy.symbols("x y kept kept_t off")

EDITS = {
    "a second name for a moment outlives its update": {
        x: m,
        y: off * g,
        g_t: g + x / 2,
        kept_t: Piecewise((1 / y, g > 1e9), (kept + x + m_t, True)),
    },
    "a root is left with one value for each row": {
        x: off * g + Row.sum(g**2),
        kept_t: sqrt(x) + g,
    },
    "a branch that is not taken compares what is not real": {
        x: off * g,
        kept_t: Piecewise((Max(g, 1 / x), off > 0), (g, True)),
    },
    "only a reduction reads the slow weights between syncs": {kept_t: g + Row.sum(phi)},
}


@pytest.mark.parametrize("equations", EDITS.values(), ids=EDITS)
def test_the_eager_step_is_the_pure_one_where(equations):
    rule = RANGER.edit(equations, options={"off": 0.0}, buffers={"kept": (kept, kept_t)})
    optimizer = train(Ranger(parameters([(3, 4)]), lr=0.1, rule=rule, compile=False), 8)
    assert_same(optimizer, pure_run(parameters([(3, 4)]), rule, 8, lr=0.1), tolerance=1e-5)


def test_pure_buffers_with_the_same_next_value_share_no_memory():
    rule, param = RANGER.edit(buffers={"twin": (kept, m_t)}), torch.ones(3)
    _, state = functional.step(param, param, functional.init(param, rule=rule), rule=rule)
    state["exp_avg"].zero_()
    assert state["twin"].all()
