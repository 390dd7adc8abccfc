"""One optimizer's engine: it keeps a plan for as long as the tensors fit it, and runs it."""

import struct
import warnings
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine import cohorts, eager, layout, sharding
from ranger_compiled.engine.binding import Batch, Binding
from ranger_compiled.engine.calls import Calls
from ranger_compiled.engine.kernel import SLOTS


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


class Engine:
    """Steps batches in place. Addresses are read at each step, so tensors may be replaced."""

    _calls: Calls

    def __init__(self, compile: bool | None) -> None:
        self.compile = compile
        self.binding: Binding | None = None
        self._warned = False

    def step(self, batch: Batch) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        live = [grad is not None for grad in batch.grads]
        if not any(live):
            return
        local = batch.local(live)
        binding, self.binding = self.binding, None  # one that does not fit must not be kept
        counts = batch.counts()
        if fresh := (binding is None or counts is None):
            binding = self._plan(batch, *local)
            counts = batch.counts()

        rows: Any
        if devices := [options.device for options in batch.options if options.device is not None]:
            cohort, rows = cohorts.on_device(counts, batch.groups, batch.options, devices[0])
        else:
            cohort, rows = cohorts.on_host(counts, batch.groups, batch.options)

        usual = cohorts.are_usual(rows)
        if not (fresh or binding.fits(batch, *local, usual)):
            binding = self._plan(batch, *local)
        self.binding, plan = binding, binding.plan

        if plan.detours:
            tensors = [*chain(*binding.gather(batch, *local))]
            self._step_with_detours(binding, tensors, live, cohort, rows, usual)
        else:
            self._calls(live, cohort, plan.centred, binding.addresses, rows, usual)
        for state in compress(batch.states, live):
            state["step"] += 1
        torch.autograd.graph.increment_version(
            batch.params if all(live) else [*compress(batch.params, live)]
        )

    @torch.no_grad()
    def _step_with_detours(
        self,
        binding: Binding,
        tensors: list[Tensor],
        live: list[bool],
        cohort: list[int],
        rows: Any,
        usual: bool,
    ) -> None:
        """Step a plan in which some leaves need their means first, a copy, or the eager path."""
        plan, n = binding.plan, len(live)
        means = sharding.row_means(
            {i: (tensors[i], plan.leaves[i].rows) for i in plan.given_means if live[i]}
        )
        means = {i: x.to(plan.leaves[i].layout.variant.working_dtype) for i, x in means.items()}
        copies, addresses = {}, bytearray(binding.addresses)
        for i in filter(live.__getitem__, plan.staged):
            for name in plan.leaves[i].layout.staged:
                at = SLOTS.index(name) * n + i
                copies[at] = layout.stage(tensors[at], plan.leaves[i].layout.order)
                struct.pack_into("q", addresses, 8 * at, copies[at].data_ptr())
        if plan.calls:
            entries = [
                means[i].data_ptr() if i in means else on for i, on in enumerate(plan.centred)
            ]
            self._calls(live, cohort, entries, addresses, rows, usual)
        for at, copy in copies.items():
            if at >= n:  # the first column holds the gradients, which are never written
                tensors[at].copy_(copy)
        works = []
        for i in filter(live.__getitem__, plan.eager):
            leaf = plan.leaves[i]
            slots = dict(zip(SLOTS[: len(leaf.layout.variant.dtypes)], tensors[i::n], strict=False))
            works.append(eager.Work(slots, cohort[i], plan.centred[i], means.get(i), leaf.alone))
        eager.step(works, rows)

    def _plan(self, batch: Batch, grads: list[Tensor], params: list[Tensor], specs: Any) -> Binding:
        binding = Binding(batch, grads, params, specs, self.compile)
        if binding.plan.failure and not self._warned:
            message = "Ranger could not compile, and will step eagerly, which is slower"
            warnings.warn(f"{message}: {binding.plan.failure}", EagerFallbackWarning, stacklevel=2)
            self._warned = True
        self._calls = Calls(binding.plan)
        return binding
