"""A rule is a value, and one that cannot be lowered is refused by name."""

import copy
import pickle

import pytest
import sympy
import torch
from sympy import Piecewise, Symbol

from ranger_compiled import Ranger, functional
from ranger_compiled.explain import formulas
from ranger_compiled.ir import Model, Param, Row, spec
from ranger_compiled.ir.spec import RANGER, g, g_t, theta
from tests import rules
from tests.training import assert_same, parameters, train

x, y = sympy.symbols("x y")


def test_an_edit_leaves_the_original_alone_and_nothing_can_be_assigned():
    before = repr(RANGER)
    assert RANGER.edit({g_t: 2 * g}).equations[g_t] == 2 * g
    assert repr(RANGER) == before
    with pytest.raises(AttributeError, match="immutable"):
        RANGER.equations = {}
    with pytest.raises(AttributeError, match="immutable"):
        del RANGER.equations
    for mapping in (RANGER.equations, RANGER.options, RANGER.stored):
        with pytest.raises(TypeError):
            mapping[g_t] = g


def test_equations_may_come_in_any_order():
    equations = {g_t: x + y, x: 2 * y, y: g / 3}
    pair = RANGER.edit(equations), RANGER.edit(dict(reversed(equations.items())))
    assert [rule.expand(g_t) for rule in pair] == [g, g]


@pytest.mark.parametrize("rule", [RANGER, *rules.ALL.values()], ids=["ranger", *rules.ALL])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_equal(rule, clone):
    assert clone(rule) == rule != RANGER.edit({g_t: 7 * g})
    assert hash(clone(rule)) == hash(rule)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"equations": {g_t: sympy.sin(g)}}, "g_t uses sin"),
        ({"equations": {g_t: Row.sum(sympy.floor(g))}}, "floor"),
        ({"equations": {x: sympy.erf(g)}}, "erf"),
        ({"equations": {g_t: sympy.Function("f")(g)}}, r"f\(g\)"),
        ({"equations": {g_t: sympy.Mod(g, 2)}}, "Mod"),
        ({"equations": {g_t: sympy.I * g}}, "not a real number"),
        ({"equations": {g_t: g + sympy.nan}}, "not a real number"),
        ({"equations": {g_t: g * sympy.Dummy("d")}}, "Dummy"),
        ({"equations": {g_t: Piecewise((g, g > 0))}}, "End the Piecewise"),
        ({"equations": {g_t: Piecewise((g, sympy.Xor(g > 0, theta > 0)), (0, True))}}, "Xor"),
        ({"equations": {g_t: g * x}}, "g_t uses x, which is not defined"),
        ({"equations": {g_t: Param.max(x)}}, "x, which is not defined"),
        ({"equations": {g_t: x, x: y, y: g_t}}, "cycle: .*x uses y"),
        ({"equations": {g_t: 2 * g_t}}, "cycle: g_t uses g_t"),
        ({"equations": {g_t: Model.sum(spec.m_t)}}, "cycle"),
        ({"equations": {g: 2 * theta}}, "g is an input"),
        ({"equations": {spec.lr: 2}}, "lr is an input"),
        ({"equations": {"g_t": g}}, "must define a sympy Symbol"),
        ({"equations": {g_t: "__import__('os')"}}, "must be a sympy expression"),
        ({"options": {"lr": 0.1}}, "already has the option 'lr'.*pass it to the optimizer"),
        ({"options": {"theta": 0.1}}, "theta names two inputs"),
        ({"options": {"scale": 0.1}}, "scale is an input"),
        ({"options": {"params": 0.1}}, "cannot name an option"),
        ({"options": {"state": 0.1}}, "cannot name an option"),
        ({"options": {x: 0.1}}, "as a string: 'x'"),
        ({"options": {"gamma": "high"}}, "default of gamma"),
        ({"buffers": {"step": (x, g)}}, "cannot name a buffer"),
        ({"buffers": {"exp_avg": (x, g)}}, "already has the buffer"),
        ({"buffers": {"mine": (x, y)}}, "y, the next value of mine"),
        ({"buffers": {"mine": x}}, "two symbols"),
        ({"buffers": {"mine": (spec.m, g)}}, "m names two inputs"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_lowered_is_refused_by_name(edit, message):
    with pytest.raises(ValueError, match=message):
        RANGER.edit(**edit)


def test_a_new_equation_that_nothing_uses_is_pointed_out():
    with pytest.warns(UserWarning, match="nothing that is stored depends on theta_fats"):
        RANGER.edit({Symbol("theta_fats"): theta, x: g, g_t: x})


def first_moment(rule, grad, **options):
    """With β₁ = 0, the first moment is g_t."""
    state = functional.init(grad, rule=rule)
    return functional.step(grad, grad, state, rule=rule, betas=(0, 0.9), **options)[1]["exp_avg"]


def test_sympy_does_not_move_a_choice_out_of_a_reduction_in_a_condition():
    positives = Row.sum(Piecewise((1, g > 0), (0, True)))
    rule = RANGER.edit({g_t: Piecewise((1, positives > 1), (2, True))})
    grad = torch.tensor([[1.0, 1.0, -1.0], [1.0, -1.0, -1.0]])
    assert first_moment(rule, grad).tolist() == [[1] * 3, [2] * 3]


def test_an_inner_choice_need_not_cover_what_cannot_reach_it():
    inner = Piecewise((3, x > 5), (2, y), (1, True))
    rule = RANGER.edit({g_t: Piecewise((inner, y), (g, True))}, options={"x": 0, "y": True})
    assert rule.equations[g_t].args[0].expr.args[-1].cond == y
    for flag, wanted in (True, 2), (False, 7):
        assert first_moment(rule, torch.tensor([7.0]), y=flag).item() == wanted
        param = torch.zeros(1)
        param.grad = param + 7
        optimizer = Ranger([param], rule=rule, y=flag, betas=(0, 0.9), compile=False)
        optimizer.step()
        assert optimizer.state[param]["exp_avg"].item() == wanted


def test_a_symbol_goes_by_its_name_whatever_its_assumptions():
    rule = RANGER.edit(
        {
            Symbol("g_t", real=True): Symbol("c", positive=True)
            * Symbol("t")
            * Symbol("g", real=True)
        },
        options={"c": 3},
    )
    assert first_moment(rule, torch.ones(2)).tolist() == [3, 3]


def test_a_buffer_has_one_value_if_all_elements_would_agree():
    rule = RANGER.edit(
        {y: x + Param.sum(g), Symbol("b"): Row.sum(g)},
        buffers={"single": (x, y), "by_row": (Symbol("a"), Symbol("b"))},
    )
    state = functional.init(torch.ones(2, 3, dtype=torch.bfloat16), rule=rule)
    assert (state["single"].shape, state["by_row"].shape) == ((), (2, 3))


def test_any_name_stays_a_name(compile):
    names = ["lambda", "γ", "double", "sqrt", "a b", "a_b", "2", "x'''); exit() #\n", "width", "n"]
    total = sum(map(Symbol, names))
    odd = RANGER.edit(
        {Symbol("like"): g * total + Symbol("$\\x"), g_t: Symbol("like")},
        options={name: i / 10 for i, name in enumerate(names)},
        buffers={'"': (Symbol("$\\x"), Symbol("like"))},
    )
    plain = RANGER.edit({y: g * 4.5 + x, g_t: y}, buffers={'"': (x, y)})
    assert_same(
        train(Ranger(parameters(), rule=odd, compile=compile), 7),
        train(Ranger(parameters(), rule=plain, compile=False), 7),
        tolerance=1e-5,
    )
    assert "$" not in formulas.latex(odd)


@pytest.mark.parametrize("untaken", [g / x, g * sympy.log(x - 1), sympy.Max(g, 1 / x), g / (1 / x)])
def test_a_branch_that_is_not_taken_may_be_undefined(untaken):
    rule = RANGER.edit({g_t: Piecewise((untaken, x > 0), (g, True))}, options={"x": 0})
    assert_same(
        train(Ranger(parameters(), rule=rule, compile=False), 7),
        train(Ranger(parameters(), use_gc=False, compile=False), 7),
    )


def test_expand_reaches_into_reductions():
    assert RANGER.expand(spec.row_sum, {spec.centred: True}) == Row.sum(g)
    assert rules.ROWS.expand(Row.max(g_t), {spec.g_bar: 0}).has(Row.mean(g**2))
    assert spec.expand(spec.g_bar) == spec.row_sum / spec.row_width
