"""Random rules give what sympy itself evaluates, element by element, with no lowering."""

import functools
import math
import random

import pytest
import sympy
import torch
from sympy import Abs, Max, Min, Piecewise, exp, log, sign, sqrt, tanh

from ranger_compiled import Ranger, functional
from ranger_compiled.ir import Model, Param, Row, spec
from ranger_compiled.ir.reductions import Reduction
from tests.training import gradients, parameters, snapshot

a, a_t, b, b_t, helper, gamma, switch = sympy.symbols("a a_t b b_t helper gamma switch")
SHAPES = (2, 3), (3,), (), (2, 2, 1)
OPTIONS = {"lr": 0.3, "k": 2, "degenerated_to_sgd": True, "weight_decay": 0.1}


def expression(draw, atoms, depth):
    """Return an expression that is finite everywhere."""
    if not depth or draw.random() < 0.1:
        return draw.choice([*atoms, sympy.Rational(draw.randint(-9, 9), 7)])

    def part():
        return expression(draw, atoms, depth - 1)

    def condition():
        # The offset keeps the two sides apart, so that rounding cannot tip the result.
        compare = draw.choice([sympy.Lt, sympy.Ge, sympy.Ne])
        one, two = compare(part(), part() + 0.0137), draw.choice([switch, spec.sync, part() > 0.21])
        return draw.choice([one, ~one, two, one & two, one | two])

    def reduction():
        scope = draw.choice([Row, Row, Param, Model])
        return draw.choice([scope.sum, scope.mean, scope.max])(tanh(part()))

    forms = [
        lambda: part() + part(),
        lambda: part() - 0.3 * part(),
        lambda: part() * part(),
        lambda: part() / (1 + part() ** 2),
        lambda: (1 + Abs(tanh(part()))) ** tanh(part()),
        lambda: sqrt(Abs(part() + 0.1) + 1),
        lambda: log(2 + tanh(part())),
        lambda: exp(-Abs(part() + 0.1)),
        lambda: sign(part() + 0.0137),
        lambda: draw.choice([Min, Max])(part(), part(), 0.5),
        lambda: Piecewise((part(), condition()), (part(), True)),
        lambda: Piecewise((0.1, condition()), (0.7, condition()), (part(), True)),
        reduction,
        reduction,
        reduction,
    ]
    return draw.choice(forms)()


@functools.cache
def random_rule(seed):
    draw = random.Random(seed)
    early = [spec.g, spec.g, spec.theta, spec.g_bar, spec.m, a, b, gamma, spec.t, spec.ndim]
    late = [*early, spec.m_t, spec.v_t, spec.phi_0, a_t, b_t, spec.row_width]
    when = draw.choice([True, spec.sync, spec.first, switch])
    equations = {
        spec.theta_fast: spec.RANGER.equations[spec.theta_fast] + tanh(expression(draw, late, 3)),
        b_t: expression(draw, [b, gamma, Param.mean(spec.v_t), spec.row_width], 1),
        a_t: Piecewise((expression(draw, [*early, helper, spec.m_t], 2), when), (a, True)),
        spec.g_t: spec.g - spec.g_bar + helper + draw.choice([0, a, spec.phi_0, spec.v]) / 3,
        helper: tanh(expression(draw, early, 2)),
    }
    options = {"gamma": draw.choice([0, 1, -0.4, 0.9]), "switch": draw.random() < 0.5}
    return spec.RANGER.edit(equations, options=options, buffers={"a": (a, a_t), "b": (b, b_t)})


def sympy_step(rule, elements, t):
    """Each element is a dict of its values, by symbol, and of its place, by scope."""
    options = {**rule.options, **OPTIONS, "t": t}
    known = {x for value in rule.equations.values() for x in value.free_symbols}
    common = {x: sympy.sympify(options[x.name]) for x in known if x.name in options}

    @functools.cache
    def reduced(x, place):
        values = [float(evaluate(x.argument, y)) for y in elements if y[x.scope] == place]
        return {"sum": sum, "max": max, "mean": lambda v: sum(v) / len(v)}[x.operation](values)

    def evaluate(x, element):
        inner = {y: sympy.Float(reduced(y, element[y.scope])) for y in x.atoms(Reduction)}
        value = x.xreplace(inner).xreplace(common | element["values"])
        return value if value in (sympy.true, sympy.false) else sympy.N(value, 20)

    for symbol, definition in rule.equations.items():
        for element in elements:
            element["values"][symbol] = evaluate(definition, element)
    for element in elements:
        element["values"] |= {x: element["values"][y] for x, y in rule.stored.values()}


@functools.cache
def sympys_run(seed, steps=3):
    rule, params = random_rule(seed), parameters(SHAPES, dtype=torch.float64)
    elements = []
    for i, param in enumerate(params):
        width = math.prod(param.shape[1:]) if param.ndim > 1 else param.numel()
        for j, weight in enumerate(param.flatten().tolist()):
            values = {before: sympy.S.Zero for before, _ in rule.stored.values()}
            values |= {spec.theta: sympy.Float(weight), spec.ndim: sympy.Integer(param.ndim)}
            elements.append({"Row": (i, j // width), "Param": i, "Model": 0, "values": values})
    for t in range(steps):
        grads = [x for grad in gradients(params, t) for x in grad.flatten().tolist()]
        for element, grad in zip(elements, grads, strict=True):
            element["values"][spec.g] = sympy.Float(grad)
        sympy_step(rule, elements, t + 1)
    return {
        name: torch.tensor([float(x["values"][before]) for x in elements], dtype=torch.float64)
        for name, (before, _) in rule.stored.items()
    }


def assert_as_sympy(seed, leaves):
    wanted = sympys_run(seed)
    got = {
        name: torch.cat([x[name].expand_as(x["param"]).flatten() for x in leaves])
        for name in wanted
    }
    torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10)


def optimizer_run(seed, compile, transposed=False):
    params = [x.detach() for x in parameters(SHAPES, dtype=torch.float64)]
    if transposed:
        params[0] = params[0].t().contiguous().t()
    optimizer = Ranger(params, rule=random_rule(seed), compile=compile, **OPTIONS)
    for t in range(3):
        for param, grad in zip(params, gradients(params, t), strict=True):
            param.grad = grad
        optimizer.step()
    return snapshot(optimizer)


@pytest.mark.parametrize("seed", range(30))
def test_eager_and_functional_steps(seed):
    assert_as_sympy(seed, optimizer_run(seed, compile=False, transposed=seed % 2))
    rule, params = random_rule(seed), [x.detach() for x in parameters(SHAPES, dtype=torch.float64)]
    state = functional.init(params, rule=rule)
    for t in range(3):
        params, state = functional.step(params, gradients(params, t), state, rule=rule, **OPTIONS)
    assert_as_sympy(seed, [{"param": x, **y} for x, y in zip(params, state, strict=True)])


@pytest.mark.parametrize("seed", range(4))
def test_compiled_steps(seed):
    assert_as_sympy(seed, optimizer_run(seed, compile=True, transposed=seed == 1))
