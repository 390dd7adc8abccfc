"""Describe a leaf: check it in full, fit its state, lay it out, and make guards for all that."""

import weakref
from dataclasses import dataclass
from typing import Any

from ranger_compiled import private
from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import Rule
from ranger_compiled.runtime import capture, inputs, layout
from ranger_compiled.runtime.layout import Layout, Staging
from ranger_compiled.runtime.live import ABSENT, Live


@dataclass(frozen=True, eq=False)
class Description:
    """What holds for every leaf that has the same `assumed`, and whose tensors pass `guards`."""

    assumed: tuple[Any, ...]  # the static part of its options, and how it is sharded
    guards: dict[str, Any]  # by slot
    layout: Layout
    staging: Staging | None
    has_residual: bool


class Catalogue:
    """Leaves that are alike share a description, so only the first of them is slow to describe."""

    def __init__(self, rule: Rule, compile: bool | None) -> None:
        self._rule, self._compile = rule, compile
        self._slots = "grad", "param", *rule.buffers, "residual"
        self._known: weakref.WeakValueDictionary[Any, Description] = weakref.WeakValueDictionary()

    def describe(self, live: Live, i: int) -> tuple[Description, State | None]:
        """Return leaf `i`'s description, and the state that it must have if it may differ."""
        rule, whole, options = self._rule, live.wholes[i], live.options[live.groups[i]]
        assumed = options.static, live.placements[i] if live.placements else None
        key = assumed, whole.shape, whole.dtype
        known = self._known.get(key)
        if known is not None and _fits(known, live.tensors(i, self._slots)):
            return known, None

        label = live.label(i)
        inputs.check_param(rule, whole, options)
        inputs.check_state(rule, live.states[i], whole, label)
        state = inputs.fitted(rule, live.states[i], whole, options)
        if any(x is not live.states[i].get(name) for name, x in state.items()):
            capture.refuse(capture.NOT_WARM)
        tensors = live.tensors(i, self._slots, state)
        of_elements = {
            slot: x
            for slot, x in tensors.items()
            if x is not ABSENT and slot not in rule.program.single
        }
        inputs.check_tensors(of_elements, label)
        guards = {slot: private.guard(x) for slot, x in tensors.items()}
        found = layout.describe(rule, whole, of_elements, options, self._compile)
        self._known[key] = description = Description(assumed, guards, *found, "residual" in state)
        return description, state


def _fits(known: Description, tensors: dict[str, Any]) -> bool:
    if not all(map(private.passes, known.guards.values(), tensors.values())):
        return False
    variant, geometry = known.layout.variant, known.layout.geometry
    addresses = (tensors[slot].data_ptr() for slot, _ in variant.dtypes)
    return variant.target.specialised(variant, geometry.size, geometry.width, addresses) == variant
