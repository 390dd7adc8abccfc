"""A plan, with the guards that say whether it still fits the optimizer's tensors."""

import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ranger_compiled.engine import inputs, sharding
from ranger_compiled.engine.kernel import ALIGNMENT, SLOTS
from ranger_compiled.engine.plan import Plan
from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import lower
from ranger_compiled.options import Options

# The buffers, split before the last few, which a usual step does not touch.
_CUT = max(i for i, name in enumerate(lower.STORED) if name not in lower.NEEDED_WHEN) + 1
_OFTEN = [*map(operator.itemgetter, lower.STORED[1:_CUT])]
_SELDOM = [*map(operator.itemgetter, lower.STORED[_CUT:])]
_STEP = operator.itemgetter("step")
_PLANNED = operator.attrgetter("use_gc", "gc_conv_only", "state_dtype")
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MISALIGNMENT = bytes(byte % ALIGNMENT for byte in range(256))


# This process's gradients and parameters, and how those are sharded, if any is.
Local = tuple[list[Tensor], list[Tensor], Any]


@dataclass(slots=True)
class Batch:
    """The parameters that have state, with parallel lists of what each needs."""

    params: list[Tensor]
    grads: list[Any]  # None where a parameter sits this step out
    states: list[State]
    groups: list[int]  # indices into `options`, in ascending order
    options: list[Options]
    labels: Callable[[], list[str]]  # their names, for errors

    def counts(self) -> list[int]:
        """Return the step counts, or an empty list unless each is an int, 0 or more."""
        try:
            counts = [*map(_STEP, self.states)]
            return counts if type(sum(counts)) is int and min(counts) >= 0 else []
        except (KeyError, TypeError):
            return []

    def local(self, live: list[bool]) -> Local:
        params, grads, specs = self.params, self.grads, None
        if not _PLAIN.issuperset(map(type, params)):
            specs = [getattr(param, "_spec", None) for param in params]
            grads = list(map(sharding.settled, grads, params))
            params = list(map(sharding.local, params))
        if not all(live):  # a stand-in that is never read lets one plan serve any set of gradients
            grads = [x if on else p.data for p, x, on in zip(params, grads, live, strict=True)]
        return grads, params, specs


class _Watch:
    """Keeps the addresses of some tensors in `table`. Only gradients may move under one plan."""

    def __init__(self, tensors: list[Tensor], table: memoryview, may_move: bool) -> None:
        # These cover each tensor's type, dtype, device, shape, strides and lazy flags.
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._pack = struct.Struct(f"{len(tensors)}q").pack
        self._table, self._may_move = table, may_move
        self._key = self._write([*map(Tensor.data_ptr, tensors)])

    def _write(self, addresses: list[int]) -> Any:
        """Store `addresses`, and return what a plan assumes of them."""
        self._addresses = addresses
        self._table[:] = packed = self._pack(*addresses)
        freed = 0 if all(addresses) else addresses.count(0)
        return packed[::8].translate(_MISALIGNMENT), freed

    def __call__(self, tensors: list[Tensor]) -> bool:
        """Say whether the plan fits `tensors`. After a no, this object is spent."""
        if not tensors:
            return True
        if not self._guards.check(*tensors):
            return False
        addresses = [*map(Tensor.data_ptr, tensors)]
        return (
            self._write(addresses) == self._key if self._may_move else addresses == self._addresses
        )


class Binding:
    """Making one checks every tensor, fits the state to the parameters, and compiles.

    `addresses` holds those of the tensors: a column for each slot.
    """

    def __init__(self, batch: Batch, local: Local, compile: bool | None) -> None:
        grads, params, specs = local
        options = [batch.options[group] for group in batch.groups]
        slots, n = [], len(options)
        for i, label in enumerate(batch.labels()):
            whole, state = batch.params[i], batch.states[i]
            inputs.check_param(whole, options[i])
            fitted = inputs.fitted(state, whole, options[i], label)
            fitted["step"] = inputs.count(state["step"], label)
            buffers = {name: sharding.local(fitted[name]) for name in SLOTS if name in fitted}
            slots.append({"grad": grads[i], "param": params[i], **buffers})
            inputs.check_tensors(slots[-1], label)
            state.pop("residual", None)
            state.update(fitted)
        self.plan = Plan(batch.params, slots, options, compile)
        self._key = batch.groups, [*map(_PLANNED, batch.options)], specs

        # Spares fill the residuals' column where only some parameters have one.
        self._spares = [torch.empty(0) for _ in slots if self.plan.slots == len(SLOTS)]
        self.addresses = bytearray(8 * n * self.plan.slots)
        self._watches: list[_Watch] = []
        table = memoryview(self.addresses)
        for part in self._gather(batch, local):
            self._watches.append(_Watch(part, table[: 8 * len(part)], may_move=not self._watches))
            table = table[8 * len(part) :]

    def _gather(self, batch: Batch, local: Local, usual: bool = False) -> list[list[Tensor]]:
        """Return the columns, joined into parts that are watched together."""
        grads, params, specs = local
        parts = [grads, params.copy(), []]
        for get in _OFTEN:
            parts[1] += map(get, batch.states)
        for get in () if usual else _SELDOM:
            parts[2] += map(get, batch.states)
        if self._spares:
            parts.append([*map(dict.get, batch.states, repeat("residual"), self._spares)])
        return parts if specs is None else [[*map(sharding.local, x)] for x in parts]

    def columns(self, batch: Batch, local: Local) -> dict[str, list[Tensor]]:
        """Return the local tensors of each slot."""
        tensors, n = [*chain(*self._gather(batch, local))], len(batch.states)
        return {name: tensors[i * n : (i + 1) * n] for i, name in enumerate(SLOTS)}

    def fits(self, batch: Batch, local: Local, usual: bool) -> bool:
        """Bring `addresses` up to date, unless something has changed in kind."""
        if (batch.groups, [*map(_PLANNED, batch.options)], local[2]) != self._key:
            return False
        try:
            parts = self._gather(batch, local, usual and not self.plan.detours)
        except KeyError:
            return False
        return all(map(_Watch.__call__, self._watches, parts))
