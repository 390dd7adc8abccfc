"""An update rule as a value."""

import functools
import math
import warnings
import weakref
from collections.abc import Iterable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any

import sympy
from sympy import Basic, Symbol

from ranger_compiled.ir import clipping, language
from ranger_compiled.ir.lower import Program

# Groups, the functions that take options, and the state have names of their own.
_TAKEN = {"params", "param_names", "betas", "state_dtype", "seed", "format_version", "rule_buffers"}
_TAKEN |= {"initial_lr", "capturable", "differentiable", "step_counter", "max_grad_norm"}
_TAKEN |= {"self", "compile", "capturable", "rule", "grads", "state", "shape", "dtype", "dialect"}
_RULES: "weakref.WeakValueDictionary[int, Rule]" = weakref.WeakValueDictionary()
_STATE_KEYS = {"step", "grad", "residual"}


class Rule:
    """Equations, with the options that they read and the tensors that they store. It is immutable.

    Making one checks and lowers it, so a rule that exists can run. Symbols go by their names.

    Attributes:
        equations: each defined symbol's value, with definitions before their uses.
        options: each option's default.
        flags: the names of the options that are True or False.
        stored: the symbols before and after a step, for "param" and then for each buffer.
        buffers: the names of the buffers.
        rare: conditions that are false on most steps, which then get code of their own.
        precise: buffers that replace the weights, and so must be stored as precisely.
        program: the functions that were lowered from it.
        text: all of it as one string, which equal rules share.
    """

    equations: language.Equations
    options: Mapping[str, Any]
    flags: tuple[str, ...]
    stored: Mapping[str, tuple[Symbol, Symbol]]
    buffers: tuple[str, ...]
    rare: tuple[Symbol, ...]
    precise: tuple[str, ...]
    program: Program
    text: str

    def __init__(
        self,
        equations: Mapping[Symbol, Any],
        options: Mapping[str, Any],
        stored: Mapping[str, tuple[Symbol, Symbol]],
        rare: Iterable[Symbol] = (),
        precise: Iterable[str] = (),
    ) -> None:
        options = {name: _default(name, value) for name, value in options.items()}
        for name, pair in stored.items():
            _check_buffer(name, pair)
        values = [_expression(symbol, value) for symbol, value in equations.items()]

        # Symbols of one name may differ in their assumptions. The first stands for them all.
        seen = [*language.INPUTS, *equations, *(x for pair in stored.values() for x in pair)]
        seen += [x for value in values for x in sorted(value.free_symbols, key=sympy.srepr)]
        by_name = {x.name: x for x in reversed([*seen, *map(Symbol, options)])}
        same = {x: by_name[x.name] for x in seen if type(x) is Symbol}
        equations = {same[x]: y.xreplace(same) for x, y in zip(equations, values, strict=True)}
        stored = {name: (same[before], same[after]) for name, (before, after) in stored.items()}

        inputs = [*language.INPUTS, *map(by_name.get, options), *(x for x, _ in stored.values())]
        inputs += [clipping.max_grad_norm] if clipping.is_in(equations) else []
        if repeated := [x for x in inputs if inputs.count(x) > 1]:
            raise ValueError(f"{repeated[0]} names two inputs of the rule. Rename one.")
        equations = language.ordered(equations, inputs)
        for name, (_, after) in stored.items():
            if after not in equations and after not in inputs:
                raise ValueError(f"{after}, the next value of {name}, needs an equation")

        rare, precise = tuple(rare), tuple(precise)
        vars(self).update(
            equations=MappingProxyType(equations),
            options=MappingProxyType(options),
            stored=MappingProxyType(stored),
            buffers=tuple(name for name in stored if name != "param"),
            flags=tuple(name for name, default in options.items() if type(default) is bool),
            rare=rare,
            precise=precise,
            program=Program(equations, {by_name[x]: options[x] for x in options}, stored, rare),
            text=sympy.srepr(
                [list(x.items()) for x in (equations, options, stored)] + [rare, precise]
            ),
        )
        _RULES[id(self)] = self

    @staticmethod
    def with_text(text: str) -> list["Rule"]:
        """Find rules by their `text`, which torch 2.11 can pass out of a trace, unlike a rule."""
        return [rule for rule in list(_RULES.values()) if rule.text == text]

    def edit(
        self,
        equations: Mapping[Symbol, Any] | None = None,
        *,
        options: Mapping[str, float | bool] | None = None,
        buffers: Mapping[str, tuple[Symbol, Symbol]] | None = None,
    ) -> "Rule":
        """Return a rule with these changes. Raise `ValueError` if it cannot be lowered.

        Args:
            equations: definitions to replace or to add, in any order.
            options: new options, with their defaults: numbers, or True or False.
            buffers: new buffers, each with its symbols before and after a step. One starts at
                zero. It has a value for each element, unless all of them would be the same.
        """
        if taken := [name for name in options or () if name in self.options]:
            raise ValueError(
                f"the rule already has the option {taken[0]!r}. Rename yours, or to change its "
                "value, pass it to the optimizer."
            )
        if taken := [name for name in buffers or () if name in self.stored]:
            raise ValueError(f"the rule already has the buffer {taken[0]!r}. Rename yours.")
        edited = Rule(
            {**self.equations, **(equations or {})},
            {**self.options, **(options or {})},
            {**self.stored, **(buffers or {})},
            self.rare,
            self.precise,
        )
        used = language.needed_by([after for _, after in edited.stored.values()], edited.equations)
        if unused := [x for x in edited.equations if x not in used and x not in self.equations]:
            message = f"nothing that is stored depends on {unused[0]}. Is its name misspelt?"
            warnings.warn(message, stacklevel=2)
        return edited

    @functools.cached_property
    def clipped(self) -> "Rule":
        """This rule for gradients that are clipped by their norm, as `max_grad_norm` runs it."""
        names = {*self.options, *map(str, [*self.equations, *(x for x, _ in self.stored.values())])}
        if taken := names.intersection(map(str, [clipping.max_grad_norm, *clipping.EQUATIONS])):
            raise ValueError(f"max_grad_norm needs the symbol {min(taken)}. Rename it in the rule.")
        instead = {language.g: clipping.g_clipped}
        return Rule(
            clipping.EQUATIONS | {x: y.xreplace(instead) for x, y in self.equations.items()},
            self.options,
            {name: (x, y.xreplace(instead)) for name, (x, y) in self.stored.items()},
            self.rare,
            self.precise,
        )

    def expand(self, expression: Basic, given: Mapping[Symbol, object] | None = None) -> Basic:
        """Write `expression` in terms of options and inputs, with the symbols in `given` fixed."""
        given = dict(given or {})
        for symbol, definition in reversed(list(self.equations.items())):
            expression = expression.subs(given)
            if symbol not in given:
                expression = expression.subs(symbol, definition)
        return expression.subs(given)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Rule is immutable. Its edit() returns a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[Any, ...]:
        parts = dict(self.equations), dict(self.options), dict(self.stored)
        return Rule, (*parts, self.rare, self.precise)

    def __deepcopy__(self, memo: Any) -> "Rule":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return "\n".join(f"{symbol} = {value}" for symbol, value in self.equations.items())


def _default(name: Any, value: Any) -> Any:
    if not isinstance(name, str):
        raise ValueError(f"give the name of an option as a string: {str(name)!r}")
    if name in _TAKEN:
        raise ValueError(f"{name!r} cannot name an option, as the optimizer uses it. Rename yours.")
    if not isinstance(value, Real) or math.isnan(value):
        raise ValueError(f"the default of {name} must be a number or a bool, but is {value!r}")
    return value if isinstance(value, int) else float(value)


def _check_buffer(name: Any, pair: Any) -> None:
    if not isinstance(name, str) or name in _STATE_KEYS:
        raise ValueError(f"{name!r} cannot name a buffer: use a string other than {_STATE_KEYS}")
    if not isinstance(pair, tuple | list) or [type(x) for x in pair] != [Symbol, Symbol]:
        raise ValueError(f"{name} needs two symbols, before and after a step, but has {pair!r}")


def _expression(symbol: Any, value: Any) -> Basic:
    if type(symbol) is not Symbol:
        raise ValueError(f"an equation must define a sympy Symbol, but one defines {symbol!r}")
    try:
        return sympy.sympify(value, strict=True)  # without `strict`, text would be run as code
    except sympy.SympifyError:
        raise ValueError(f"{symbol} must be a sympy expression, but is {value!r}") from None
