"""One optimizer's engine: it keeps a plan for as long as the tensors fit it, and runs it."""

import operator
import warnings
from array import array
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from ranger_compiled.engine import cohorts, eager, inputs, layout, sharding
from ranger_compiled.engine.calls import Calls, Uploader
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


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


class Batch(NamedTuple):
    """The parameters that have state, with parallel lists of what each needs."""

    params: list[Tensor]
    grads: list[Any]  # None where a parameter sits this step out
    states: list[State]
    groups: list[int]  # indices into `options`, in ascending order
    options: list[Options]
    label: Callable[[int], str]  # names a parameter in an error


class Engine:
    """Steps batches in place. Addresses are read afresh at each step, so tensors may be replaced."""

    def __init__(self, compile: bool | None, capturable: bool) -> None:
        self.compile, self.capturable = compile, capturable
        self._upload = Uploader()
        self._plan: Plan | None = None
        self._guards: Any = None  # on each tensor's type, dtype, device, shape and strides
        self._key: Any = None  # on all else that the plan depends on
        self._spares: list[Tensor] = []  # fill the residual's column, where only some have one
        self._calls: dict[torch.device, tuple[Any, Calls]] = {}
        self._warned = False

    def step(self, batch: Batch) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        live = [grad is not None for grad in batch.grads]
        if not any(live):
            return
        plan, tensors, addresses = self._prepare(batch, live)
        counts = list(map(_STEP, batch.states))
        device = self._schedule_device(batch, plan)
        if device is None:
            cohort, rows = cohorts.on_host(counts, batch.groups, batch.options)
        else:
            cohort, rows = cohorts.on_device(
                counts, batch.groups, batch.options, device, self._upload
            )

        n = len(live)
        given: dict[int, Tensor] = {}
        means: list[int] = list(plan.centred)
        copies: dict[int, Tensor] = {}
        if plan.given_means or plan.staged:
            with torch.no_grad():
                given = sharding.row_means(
                    {i: (tensors[i], plan.leaves[i].rows) for i in plan.given_means if live[i]}
                )
                for i in filter(live.__getitem__, plan.staged):
                    for name in plan.leaves[i].layout.staged:
                        at = SLOTS.index(name) * n + i
                        copies[at] = layout.stage(tensors[at], plan.leaves[i].layout.order)
                        addresses[at] = copies[at].data_ptr()
            for i, mean in given.items():
                means[i] = mean.data_ptr()

        table = torch.frombuffer(array("q", cohort + means) + addresses, dtype=torch.int64)
        table.bitwise_right_shift_(plan.shifts)
        for device in plan.devices:
            self._calls_on(device, plan, live)(table, rows)
        for at, copy in copies.items():
            if at >= n:  # the first column holds the gradients, which are never written
                tensors[at].detach().copy_(copy)
        if plan.eager:
            works = (
                eager.Work(
                    dict(zip(plan.leaves[i].layout.variant.slots, tensors[i::n], strict=False)),
                    cohort[i],
                    plan.centred[i],
                    given.get(i),
                    plan.leaves[i].alone,
                )
                for i in plan.eager
                if live[i]
            )
            eager.step(works, rows)
        cohorts.advance(batch.states, counts, live)
        torch.autograd.graph.increment_version(list(compress(batch.params, live)))

    def _prepare(self, batch: Batch, live: list[bool]) -> tuple[Plan, list[Tensor], "array[int]"]:
        """Return a plan that fits, with the tensors and their addresses, a column for each slot."""
        params, grads = batch.params, batch.grads
        specs = None
        if not _PLAIN.issuperset(map(type, params)):
            specs = [getattr(param, "_spec", None) for param in params]
            grads = [sharding.settled(*pair) for pair in zip(grads, params, strict=True)]
            params = list(map(sharding.local, params))
        if not all(live):  # a stand-in that is never read lets one plan serve any set of gradients
            grads = [
                param.detach() if grad is None else grad
                for param, grad in zip(params, grads, strict=True)
            ]

        def gather() -> list[Tensor]:
            buffers = [x for get in _BUFFERS for x in map(get, batch.states)]
            if self._spares:
                buffers += [
                    state.get("residual", x)
                    for state, x in zip(batch.states, self._spares, strict=False)
                ]
            return (
                grads + params + (buffers if specs is None else list(map(sharding.local, buffers)))
            )

        def locate(tensors: list[Tensor]) -> tuple["array[int]", Any]:
            addresses = array("q", [*map(Tensor.data_ptr, tensors)])
            alignments = addresses.tobytes()[::8].translate(_MISALIGNMENT)
            planned = batch.groups, [*map(_PLANNED, batch.options)], specs
            return addresses, (
                alignments,
                addresses[len(live) : 2 * len(live)],
                0 in addresses,
                planned,
            )

        if self._plan is not None:
            try:
                tensors = gather()
                fits = self._guards.check(*tensors) and self._counts_fit(batch)
            except (KeyError, TypeError):  # the state was edited; planning finds out how
                fits = False
            if fits:
                addresses, key = locate(tensors)
                if key == self._key:
                    return self._plan, tensors, addresses

        self._plan = None
        plan = self._replan(batch, params, grads)
        tensors = gather()
        addresses, self._key = locate(tensors)
        self._guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._plan, self._calls = plan, {}
        return plan, tensors, addresses

    def _counts_fit(self, batch: Batch) -> bool:
        return set(map(type, map(_STEP, batch.states))) == {Tensor if self.capturable else int}

    def _replan(self, batch: Batch, params: list[Tensor], grads: list[Tensor]) -> Plan:
        options = [batch.options[group] for group in batch.groups]
        slots = []
        for i, (whole, state) in enumerate(zip(batch.params, batch.states, strict=True)):
            label = batch.label(i)
            inputs.check_param(whole, options[i])
            fitted = inputs.fitted(state, whole, options[i], label)
            if not self.capturable:
                fitted["step"] = inputs.count(state["step"], label)
            elif not isinstance(state["step"], Tensor):
                if params[i].is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError(
                        f"each replay would reset the state of {label}. Take one step before capture."
                    )
                fitted["step"] = params[i].new_full(
                    (), inputs.count(state["step"], label), dtype=torch.int64
                )
            else:
                fitted["step"] = state["step"].to(params[i].device, torch.int64)
            buffers = {name: sharding.local(fitted[name]) for name in SLOTS if name in fitted}
            slots.append({"grad": grads[i], "param": params[i], **buffers})
            inputs.check_tensors(slots[-1], label)
            state.pop("residual", None)
            state.update(fitted)
        plan = Plan(batch.params, slots, options, self.compile)
        if plan.failure and not self._warned:
            message = (
                f"Ranger could not compile, and will step eagerly, which is slower: {plan.failure}"
            )
            warnings.warn(message, EagerFallbackWarning, stacklevel=2)
            self._warned = True
        needed = any("residual" in state for state in batch.states)
        self._spares = [torch.empty(0) for _ in slots] if needed else []
        return plan

    def _schedule_device(self, batch: Batch, plan: Plan) -> torch.device | None:
        """Return the device that must compute the schedule, if the host cannot."""
        on_cuda = any(device.type == "cuda" for device in plan.devices)
        self._upload.capturing = on_cuda and torch.cuda.is_current_stream_capturing()
        if self._upload.capturing and not (self.capturable and len(plan.devices) == 1):
            raise RuntimeError(
                "each replay would repeat this one step. To capture it, pass capturable=True "
                "to Ranger, and keep all its parameters on one GPU."
            )
        if self.capturable:
            return plan.devices[0]
        return next(
            (x.device for options in batch.options if (x := options.on_device) is not None), None
        )

    def _calls_on(self, device: torch.device, plan: Plan, live: Sequence[bool]) -> Calls:
        if self._upload.capturing:  # what is uploaded now exists only in replays
            return Calls(plan, live, device, self._upload)
        key = live, device.type == "cuda" and torch.cuda.current_stream(device).cuda_stream
        if device not in self._calls or self._calls[device][0] != key:
            self._calls[device] = key, Calls(plan, live, device, self._upload)
        return self._calls[device][1]
