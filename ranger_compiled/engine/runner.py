"""One optimizer's engine: it keeps a plan for as long as the tensors fit it, and runs it."""

import operator
import warnings
from itertools import compress
from typing import Any

import torch

from ranger_compiled.engine import cohorts, layout, sharding
from ranger_compiled.engine.batch import Batch
from ranger_compiled.engine.binding import Binding
from ranger_compiled.engine.packs import Columns


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


class Engine:
    """Steps batches in place. Addresses are read at each step, so tensors may be replaced."""

    def __init__(self, compile: bool | None) -> None:
        self.compile = compile
        self.binding: Binding | None = None
        self._warned = False

    def step(self, batch: Batch) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        if not any(live := batch.live):
            return
        binding, self.binding = self.binding, None  # one that does not fit must not be kept
        if binding is None or not binding.expects(batch):
            binding = self._plan(batch)
        counts = binding.counts
        cohort, rows, usual = cohorts.of(counts, batch.groups, batch.options, live)
        syncing: list[int] | None = None  # the only leaves whose slow weights need checking
        if not binding.plan.detours:
            syncing = [] if usual else cohorts.few_syncing(cohort, rows)
        if (columns := binding.follow(batch, syncing)) is None:
            binding = self._plan(batch)
            columns = binding.gather(batch, batch.states)
        self.binding = binding

        # Autograd is told first, while the parameters are still in the cache. The public wrapper
        # of this call adds 2% to a small step.
        torch._C._increment_version(compress(batch.wholes, live))
        if binding.plan.detours:
            _step_with_detours(binding, columns, live, cohort, rows, usual)
        else:
            binding.calls(live, cohort, rows, usual)
        if counts.count(counts[0]) == len(counts) and all(live):  # saves an allocation for each
            binding.counts = counts = [counts[0] + 1] * len(counts)
        else:
            binding.counts = counts = [*map(operator.add, counts, live)]
        for state, count in zip(batch.states, counts, strict=True):
            state["step"] = count

    def _plan(self, batch: Batch) -> Binding:
        binding = Binding(batch, self.compile)
        if binding.plan.failure and not self._warned:
            message = "Ranger could not compile, and will step eagerly, which is slower"
            warnings.warn(f"{message}: {binding.plan.failure}", EagerFallbackWarning, stacklevel=2)
            self._warned = True
        return binding


@torch.no_grad()
def _step_with_detours(
    binding: Binding, columns: Columns, live: list[bool], cohort: list[int], rows: Any, usual: bool
) -> None:
    """Step a plan in which some leaves need their means first, a copy, or the eager path."""
    plan, calls, copies, means = binding.plan, binding.calls, {}, {}
    for i in filter(live.__getitem__, plan.staged):
        for name in plan.leaves[i].layout.staged:
            copies[name, i] = layout.stage(columns[name][i], plan.leaves[i].layout.order)
            calls.point(name, i, copies[name, i])
    if given := {i: (columns["grad"][i], plan.leaves[i].rows) for i in plan.given_means if live[i]}:
        finish = sharding.start_row_means(given)
    if plan.calls:  # other processes' sums arrive meanwhile
        calls(live, cohort, rows, usual)
    if given:
        for i, mean in finish().items():
            means[i] = mean.to(plan.leaves[i].layout.variant.working_dtype)
            calls.point("mean", i, means[i])
        calls(live, cohort, rows, usual, given_means=True)
    for (name, i), copy in copies.items():
        if name != "grad":
            columns[name][i].copy_(copy)
    if plan.eager:
        binding.eager(columns, live, cohort, means, rows)
