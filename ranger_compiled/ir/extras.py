"""Options of other Rangers. Each is an edit, which is made only if some group turns it on."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from sympy import Piecewise, sqrt, symbols

from ranger_compiled.ir import ranger21, spec
from ranger_compiled.ir.reductions import Param, Row
from ranger_compiled.ir.rule import Rule

OFF = {"adam_debias": False, "adanorm": False, "gc_loc": True}
DEFAULTS: dict[str, Any] = {**OFF, "adanorm_r": 0.95}
ADANORM_BUFFER = "exp_grad_adanorm"

adam_debias, adanorm, gc_loc, adanorm_r = symbols(list(DEFAULTS))
g_length, usual_length, usual_length_t, boost = symbols(
    "g_length usual_length usual_length_t boost"
)
update_mean = symbols("update_mean")


def _adam_debias(rule: Rule) -> Rule:
    """Do not correct the first moment's bias."""
    bias1 = Piecewise((1, adam_debias), (rule.equations[spec.bias1], True))
    return rule.edit({spec.bias1: bias1}, options={"adam_debias": False})


def _adanorm(rule: Rule) -> Rule:
    """For the first moment, lengthen a gradient that is shorter than they have been."""
    averaged = adanorm_r * usual_length + (1 - adanorm_r) * g_length
    is_short = adanorm & (usual_length_t > g_length) & (g_length > 0)
    equations = {
        g_length: sqrt(Param.sum(spec.g_t**2)),
        usual_length_t: Piecewise((averaged, adanorm), (usual_length, True)),
        boost: Piecewise((usual_length_t, is_short), (1, True))
        / Piecewise((g_length, is_short), (1, True)),
        spec.m_t: rule.equations[spec.m_t].xreplace({spec.g_t: boost * spec.g_t}),
    }
    options = {name: DEFAULTS[name] for name in ("adanorm", "adanorm_r")}
    return rule.edit(
        equations, options=options, buffers={ADANORM_BUFFER: (usual_length, usual_length_t)}
    )


def centring_the_update(equations: Mapping[Any, Any]) -> dict[Any, Any]:
    update = spec.decay * spec.theta - equations[spec.theta_fast]
    return {
        update_mean: Piecewise((Row.mean(update), spec.centred & ~gc_loc), (0, True)),
        spec.theta_fast: equations[spec.theta_fast] + update_mean,
    }


def _gc_loc(rule: Rule) -> Rule:
    """Where it is False, centre the update instead of the gradient."""
    g_bar = {spec.g_bar: Piecewise((rule.equations[spec.g_bar], gc_loc), (0, True))}
    return rule.edit(g_bar | centring_the_update(rule.equations), options={"gc_loc": True})


_EDITS = {"adam_debias": _adam_debias, "adanorm": _adanorm, "gc_loc": _gc_loc}


def turned_on(off: Mapping[str, Any], groups: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """Return the options that some group has at another value than the one in `off`."""
    return frozenset(x for group in groups for x in off if is_on(group.get(x), off[x]))


def is_on(value: Any, off: Any) -> bool:
    return value is not None and (isinstance(value, torch.Tensor) or value != off)


def open_to(rule: Rule) -> dict[str, Any]:
    """Return the part of `OFF` that can be added to `rule`."""
    return (
        {}
        if ranger21.is_ranger21(rule)
        else {x: OFF[x] for x in OFF if x not in rule.program.options}
    )


def added(rule: Rule, names: Iterable[str]) -> Rule:
    """Return `rule` with those options. Each result is kept on the rule that it came from."""
    for name in sorted(names):
        _edit(rule.text, name)
        rule = getattr(rule, f"with_{name}")
    return rule


@torch.compiler.assume_constant_result
def _edit(text: str, name: str) -> bool:
    """Dynamo runs this, instead of tracing the lowering."""
    for rule in Rule.with_text(text):
        if f"with_{name}" not in vars(rule):
            vars(rule)[f"with_{name}"] = _EDITS[name](rule)
    return True


def applied(rule: Rule, given: Mapping[str, Any]) -> tuple[Rule, dict[str, Any]]:
    """Return the rule that runs with the options in `given`, and those of them that it has."""
    off = open_to(rule)
    rule = added(rule, [name for name in off if is_on(given.get(name), off[name])])
    spare = (
        () if ranger21.is_ranger21(rule) else [x for x in DEFAULTS if x not in rule.program.options]
    )
    return rule, {name: value for name, value in given.items() if name not in spare}
