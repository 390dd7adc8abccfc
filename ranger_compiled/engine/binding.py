"""A plan, with the guards that say whether it still fits the optimizer's tensors."""

import operator
import struct
from collections.abc import Callable
from dataclasses import dataclass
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

_BUFFERS = [operator.itemgetter(name) for name in lower.STORED[1:]]
_STEP = operator.itemgetter("step")
_PLANNED = operator.attrgetter("use_gc", "gc_conv_only", "state_dtype")
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_MISALIGNMENT = bytes(byte % ALIGNMENT for byte in range(256))


@dataclass(slots=True)
class Batch:
    """The parameters that have state, with parallel lists of what each needs."""

    params: list[Tensor]
    grads: list[Any]  # None where a parameter sits this step out
    states: list[State]
    groups: list[int]  # indices into `options`, in ascending order
    options: list[Options]
    label: Callable[[int], str]  # names a parameter in an error

    def local(self, live: list[bool]) -> tuple[list[Tensor], Any]:
        """Return this process's gradients followed by its parameters, and how they are sharded."""
        params, grads, specs = self.params, self.grads, None
        if not _PLAIN.issuperset(map(type, params)):
            specs = [getattr(param, "_spec", None) for param in params]
            grads = list(map(sharding.settled, grads, params))
            params = list(map(sharding.local, params))
        if not all(live):  # a stand-in that is never read lets one plan serve any set of gradients
            grads = [x if on else p.detach() for p, x, on in zip(params, grads, live, strict=True)]
        return grads + params, specs


class Binding:
    """Making one checks every tensor, fits the state to the parameters, and compiles.

    After a successful `bind`, `addresses` holds those of the tensors: a column for each slot.
    """

    def __init__(self, batch: Batch, local: list[Tensor], specs: Any, compile: bool | None) -> None:
        options = [batch.options[group] for group in batch.groups]
        slots, n = [], len(options)
        for i, (whole, state) in enumerate(zip(batch.params, batch.states, strict=True)):
            label = batch.label(i)
            inputs.check_param(whole, options[i])
            fitted = inputs.fitted(state, whole, options[i], label)
            fitted["step"] = inputs.count(state["step"], label)
            buffers = {name: sharding.local(fitted[name]) for name in SLOTS if name in fitted}
            slots.append({"grad": local[i], "param": local[n + i], **buffers})
            inputs.check_tensors(slots[-1], label)
            state.pop("residual", None)
            state.update(fitted)
        self.plan = Plan(batch.params, slots, options, compile)

        # Spares fill the residuals' column where only some parameters have one.
        self._spares = [torch.empty(0) for _ in slots if self.plan.slots == len(SLOTS)]
        tensors = self._gather(batch, local, specs)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._pack = struct.Struct(f"{len(tensors)}q").pack
        self._count_types = [int] * n
        self._key: Any = None

    def _gather(self, batch: Batch, local: list[Tensor], specs: Any) -> list[Tensor]:
        tensors = local.copy()
        for get in _BUFFERS:
            tensors += map(get, batch.states)
        if self._spares:
            tensors += [
                x.get("residual", y) for x, y in zip(batch.states, self._spares, strict=False)
            ]
        return tensors if specs is None else list(map(sharding.local, tensors))

    def bind(
        self, batch: Batch, local: list[Tensor], specs: Any, guard: bool = True
    ) -> tuple[list[Tensor], list[Any]] | None:
        """Return every tensor and the step counts, or None if anything has changed in kind."""
        if len(batch.states) != len(self._count_types):
            return None
        try:
            tensors, counts = self._gather(batch, local, specs), [*map(_STEP, batch.states)]
        except KeyError:
            return None
        # The guards cover each tensor's type, dtype, device, shape, strides and lazy flags.
        if guard and not (
            self._guards.check(*tensors) and [*map(type, counts)] == self._count_types
        ):
            return None
        addresses, n = [*map(Tensor.data_ptr, tensors)], len(counts)
        self.addresses = packed = self._pack(*addresses)
        key = (
            packed[::8].translate(_MISALIGNMENT),
            packed[8 * n : 16 * n],  # which parameters overlap
            0 if all(addresses) else addresses.count(0),  # which memory has been freed
            batch.groups,
            [*map(_PLANNED, batch.options)],
            specs,
        )
        self._key = self._key or key
        return (tensors, counts) if key == self._key else None
