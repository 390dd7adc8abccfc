"""A plan, with the guards that say whether it still fits the optimizer's tensors."""

import operator
import struct
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, repeat, starmap
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ranger_compiled.engine import inputs, sharding
from ranger_compiled.engine.calls import Calls
from ranger_compiled.engine.eager import Eager
from ranger_compiled.engine.kernel import ALIGNMENT, SLOTS
from ranger_compiled.engine.packs import Columns
from ranger_compiled.engine.plan import Plan
from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import lower
from ranger_compiled.options import Options

_BUFFERS = {name: operator.itemgetter(name) for name in lower.STORED[1:]}
_USUAL_BUFFERS = {name: get for name, get in _BUFFERS.items() if name not in lower.NEEDED_WHEN}
_ADDRESS = Tensor.data_ptr
_STEP = operator.itemgetter("step")
_PLANNED = operator.attrgetter("use_gc", "gc_conv_only", "state_dtype")
PLAIN = frozenset({Tensor, torch.nn.Parameter})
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

    def local(self, live: list[bool]) -> Local:
        params, grads, specs = self.params, self.grads, None
        if not PLAIN.issuperset(map(type, params)):
            specs = [getattr(param, "_spec", None) for param in params]
            grads = list(map(sharding.settled, grads, params))
            params = list(map(sharding.local, params))
        if not all(live):  # with stand-ins, never read, missing gradients need no new plan
            grads = [x if on else p.data for p, x, on in zip(params, grads, live, strict=True)]
        return grads, params, specs


def _assumed(grads: list[Tensor], packed: bytes) -> tuple[bytes, int]:
    """Return what a plan assumes of gradients, which move: alignment, and how many lack memory."""
    lacking = 0
    if 0 in packed[5::8]:  # under 2**40. Once a tensor's memory is freed, its address is its offset
        views = compress(grads, map(Tensor.storage_offset, grads))
        lacking = array("q", packed).count(0) + sum(not x.untyped_storage().size() for x in views)
    return packed[::8].translate(_MISALIGNMENT), lacking


class Binding:
    """Making one checks every tensor, fits the state to the parameters, and compiles."""

    def __init__(self, batch: Batch, local: Local, compile: bool | None) -> None:
        grads, params, specs = local
        options = [batch.options[group] for group in batch.groups]
        slots, states, labels = [], [], batch.labels()
        for i, (whole, label) in enumerate(zip(batch.params, labels, strict=True)):
            inputs.check_param(whole, options[i])
            state = inputs.fitted(batch.states[i], whole, options[i], label)
            states.append(state | {"step": inputs.count(state["step"], label)})
            buffers = {name: sharding.local(state[name]) for name in SLOTS if name in state}
            slots.append({"grad": grads[i], "param": params[i], **buffers})
            inputs.check_tensors(slots[-1], label)
        inputs.check_apart(slots, labels)
        self.plan = Plan(batch.params, slots, options, compile)
        for old, state in zip(batch.states, states, strict=True):  # only now, as it may be rounded
            old.pop("residual", None)
            old.update(state)
        self.calls, self.eager = Calls(self.plan), Eager(self.plan)
        self.counts: list[int] = [*map(_STEP, batch.states)]
        self._key = batch.groups, [*map(_PLANNED, batch.options)], specs

        # Spares fill the residuals' column where only some parameters have one.
        self._spares = [torch.empty(0) for _ in slots if self.plan.slots == len(SLOTS)]
        self._pack = struct.Struct(f"{len(slots)}q").pack
        self._guards: dict[str, Any] = {}
        self._addresses: dict[str, list[int]] = {}
        for name, column in self.gather(batch, local).items():
            # These cover each tensor's type, dtype, device, shape, strides and lazy flags. Columns
            # that are alike share them, which saves cache misses.
            self._guards[name] = next(
                (x for x in self._guards.values() if x.check(*column)), None
            ) or TensorGuards(*column, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._addresses[name] = [*map(_ADDRESS, column)]
            self.calls.columns[name][:] = self._pack(*self._addresses[name])
        self._of_gradients = _assumed(grads, bytes(self.calls.columns["grad"]))

    def _buffers(self, batch: Batch, local: Local, usual: bool = False) -> Columns:
        """Return the local tensors of each buffer, or of those that a `usual` step needs."""
        wanted = _USUAL_BUFFERS if usual else _BUFFERS
        columns = {name: [*map(get, batch.states)] for name, get in wanted.items()}
        if self._spares:
            columns["residual"] = [*map(dict.get, batch.states, repeat("residual"), self._spares)]
        if local[2] is None:
            return columns
        return {name: [*map(sharding.local, column)] for name, column in columns.items()}

    def gather(self, batch: Batch, local: Local) -> Columns:
        """Return the local tensors of each slot."""
        return {"grad": local[0], "param": local[1], **self._buffers(batch, local)}

    def expects(self, batch: Batch, local: Local) -> bool:
        """Say whether the groups, their options and the counts are as this binding has them."""
        if (batch.groups, [*map(_PLANNED, batch.options)], local[2]) != self._key:
            return False
        try:
            return [*map(_STEP, batch.states)] == self.counts
        except (KeyError, RuntimeError, ValueError):  # a count is missing, or is not one number
            return False

    def _unmoved(self, name: str, column: list[Tensor]) -> bool:
        fits = self._guards[name].check(*column)
        return fits and [*map(_ADDRESS, column)] == self._addresses[name]

    def follow(self, batch: Batch, local: Local, usual: bool) -> bool:
        """Point the calls at the gradients, unless the plan does not fit. Only they may move."""
        grads, params, _ = local
        if not (self._unmoved("param", params) and self._guards["grad"].check(*grads)):
            return False
        packed = self._pack(*map(_ADDRESS, grads))
        if _assumed(grads, packed) != self._of_gradients:
            return False
        self.calls.columns["grad"][:] = packed
        try:
            buffers = self._buffers(batch, local, usual and not self.plan.detours)
        except KeyError:
            return False
        return all(starmap(self._unmoved, buffers.items()))
