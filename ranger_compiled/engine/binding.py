"""A plan, with the guards that say whether it still fits the optimizer's tensors."""

import operator
import struct
from array import array
from itertools import chain, compress, repeat
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ranger_compiled.engine import inputs, layout, sharding
from ranger_compiled.engine.batch import Batch
from ranger_compiled.engine.calls import Calls
from ranger_compiled.engine.eager import Eager
from ranger_compiled.engine.kernel import ALIGNMENT
from ranger_compiled.engine.packs import Columns
from ranger_compiled.engine.plan import Plan
from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import lower

_BUFFERS = [(name, operator.itemgetter(name)) for name in lower.STORED[1:]]
_MOMENTS = [(name, get) for name, get in _BUFFERS if name != "slow_buffer"]
_ADDRESS = Tensor.data_ptr
_STEP = operator.itemgetter("step")
_PLANNED = operator.attrgetter("use_gc", "gc_conv_only", "state_dtype")


def _assumed(column: list[Tensor], packed: bytes, low_bits: int) -> tuple[int, int]:
    """Return what a plan assumes of tensors that move: alignment, and how many lack memory."""
    lacking = 0
    if 0 in packed[5::8]:  # under 2**40. Once a tensor's memory is freed, its address is its offset
        views = compress(column, map(Tensor.storage_offset, column))
        lacking = array("q", packed).count(0) + sum(not x.untyped_storage().size() for x in views)
    return int.from_bytes(packed[::8], "little") & low_bits, lacking


def _low_bits(plan: Plan, column: list[Tensor]) -> int:
    """Return a mask of the address bits that `plan` depends on, with a byte for each tensor."""
    sizes = (
        ALIGNMENT if leaf.layout.variant.aligned else x.element_size()
        for leaf, x in zip(plan.leaves, column, strict=True)
    )
    return int.from_bytes(bytes(size - 1 for size in sizes), "little")


def _guard(*tensors: Tensor) -> Any:
    """Return a check of each tensor's type, dtype, device, shape, strides and lazy flags."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _are_alike(x: Tensor, y: Tensor) -> bool:
    strided = x.layout == y.layout == torch.strided
    return strided and (x.dtype, x.stride()) == (y.dtype, y.stride())


class Binding:
    """Making one checks every tensor, fits the state to the parameters, and compiles."""

    def __init__(self, batch: Batch, compile: bool | None) -> None:
        options, labels = [batch.options[group] for group in batch.groups], batch.labels()
        for param, settings in zip(batch.wholes, options, strict=True):
            inputs.check_param(param, settings)
        states = [*map(inputs.fitted, batch.states, batch.wholes, options, labels)]
        # Spares fill the residuals' column. A guard refuses one tensor in two places.
        some = any("residual" in state for state in states)
        self._spares = [torch.empty(0) for _ in states if some]
        moments = (sharding.local(state["exp_avg"]) for state in states)
        self._moments_stand_in = all(map(_are_alike, moments, batch.params))
        columns = self.gather(batch, states)
        slots = [
            {name: x[i] for name, x in columns.items() if name != "residual" or name in state}
            for i, state in enumerate(states)
        ]
        for tensors, label in zip(slots, labels, strict=True):
            inputs.check_tensors(tensors, label)
        inputs.check_apart(slots, labels)
        self.plan = Plan(batch.wholes, slots, options, compile)
        for old, state in zip(batch.states, states, strict=True):  # only now, as it may be rounded
            old.pop("residual", None)
            old.update(state)
        self.calls, self.eager = Calls(self.plan), Eager(self.plan)
        self.counts: list[int] = [*map(_STEP, states)]
        self._key = batch.groups, [*map(_PLANNED, batch.options)], batch.specs

        self._pack = struct.Struct(f"{len(slots)}q").pack
        self._guards: dict[str, Any] = {}
        self._addresses = {name: [*map(_ADDRESS, column)] for name, column in columns.items()}
        for name, column in columns.items():
            # Columns that are alike share a guard, which saves cache misses.
            alike = (x for x in self._guards.values() if x.check(*column))
            self._guards[name] = next(alike, None) or _guard(*column)
            self.calls.columns[name][:] = self._pack(*self._addresses[name])
        self._slow_guards = [*map(_guard, columns["slow_buffer"])]
        grads, params = columns["grad"], columns["param"]
        self._grad_bits = _low_bits(self.plan, grads)
        self._of_grads = _assumed(grads, self._pack(*self._addresses.pop("grad")), self._grad_bits)
        self._param_bits = _low_bits(self.plan, params)
        self._of_params = _assumed(params, self._pack(*self._addresses["param"]), self._param_bits)

    def _collect(
        self, batch: Batch, states: list[State], slow: bool
    ) -> tuple[list[Tensor], Columns]:
        """Return the gradients and the local buffers, without the slow weights unless `slow`."""
        columns = {name: [*map(get, states)] for name, get in (_BUFFERS if slow else _MOMENTS)}
        if self._spares:
            columns["residual"] = [*map(dict.get, states, repeat("residual"), self._spares)]
        if batch.specs is not None:
            columns = {name: [*map(sharding.local, column)] for name, column in columns.items()}
        if all(batch.live):
            return batch.grads, columns
        # With stand-ins, never read, missing gradients need no new plan.
        if self._moments_stand_in:  # they cost nothing to make, and are in the cache anyway
            pairs = zip(batch.grads, columns["exp_avg"], strict=True)
            return [y if x is None else x for x, y in pairs], columns
        pairs = zip(batch.grads, batch.params, strict=True)
        return [y.data if x is None else x for x, y in pairs], columns

    def gather(self, batch: Batch, states: list[State]) -> Columns:
        """Return the local tensors of each slot."""
        grads, buffers = self._collect(batch, states, slow=True)
        return {"grad": grads, "param": batch.params, **buffers}

    def expects(self, batch: Batch) -> bool:
        """Say whether the groups, their options and the counts are as this binding has them."""
        if (batch.groups, [*map(_PLANNED, batch.options)], batch.specs) != self._key:
            return False
        try:
            return [*map(_STEP, batch.states)] == self.counts
        except (KeyError, RuntimeError, ValueError):  # a count is missing, or is not one number
            return False

    def _follow_weights(self, params: list[Tensor], addresses: list[int]) -> bool:
        """Point the calls at weights that `p.data = ...` has moved, if the plan holds there."""
        packed = self._pack(*addresses)
        self.calls.columns["param"][:], self._addresses["param"] = packed, addresses
        buffers = (column for name, column in self._addresses.items() if name != "param")
        return (
            _assumed(params, packed, self._param_bits) == self._of_params
            and not any(map(inputs.is_freed, params))
            and layout.sharing_memory(params) == self.plan.shared
            and set(filter(None, addresses)).isdisjoint(chain(*buffers))
        )

    def _has_slow_weights(self, states: list[State], i: int) -> bool:
        x = sharding.local(states[i].get("slow_buffer"))
        return self._slow_guards[i].check(x) and _ADDRESS(x) == self._addresses["slow_buffer"][i]

    def follow(self, batch: Batch, only: list[int] | None) -> Columns | None:
        """Point the calls at the weights and gradients, and return the tensors that were checked.

        With `only`, the step uses no other leaf's slow weights. None says that the plan is stale.
        """
        if not self._guards["param"].check(*batch.params):
            return None
        if (addresses := [*map(_ADDRESS, batch.params)]) != self._addresses["param"]:
            if not self._follow_weights(batch.params, addresses):
                return None
            only = None  # any slow weights may have moved to the same place
        try:
            grads, buffers = self._collect(batch, batch.states, only is None)
        except KeyError:
            return None
        if not self._guards["grad"].check(*grads):
            return None
        self.calls.columns["grad"][:] = packed = self._pack(*map(_ADDRESS, grads))
        if _assumed(grads, packed, self._grad_bits) != self._of_grads:
            return None
        for name, column in buffers.items():
            if not self._guards[name].check(*column):
                return None
            if [*map(_ADDRESS, column)] != self._addresses[name]:
                return None
        if only and not all(map(self._has_slow_weights, repeat(batch.states), only)):
            return None
        return {"grad": grads, "param": batch.params, **buffers}
