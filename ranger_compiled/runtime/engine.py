"""One optimizer's engine: the order of things in a step."""

import operator
import warnings
from collections import deque
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ranger_compiled import interrupts, private
from ranger_compiled.ir import Rule
from ranger_compiled.kernels.variant import Launch
from ranger_compiled.runtime import inputs, layout, sweeps
from ranger_compiled.runtime.cohorts import Scheduler
from ranger_compiled.runtime.context import Context
from ranger_compiled.runtime.ledger import Ledger
from ranger_compiled.runtime.live import Live
from ranger_compiled.runtime.plan import Plan
from ranger_compiled.runtime.tracker import Tracker


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


class Engine:
    """Steps live leaves in place. Addresses are read at each step, so tensors may be replaced."""

    def __init__(self, rule: Rule, compile: bool | None) -> None:
        self.rule, self.compile = rule, compile
        self.tracker, self._scheduler = Tracker(rule, compile), Scheduler(rule)
        self.ledger = Ledger(rule)
        self._counts: list[int] = []  # those that the last step wrote
        self._warned = False

    def step(self, live: Live) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        counts: list[Any] = [state.get("step") for state in live.states]
        in_tensors: dict[int, Tensor] = {}
        if len(counts) != len(self._counts) or not all(map(operator.is_, counts, self._counts)):
            in_tensors = {
                i: x for i, x in enumerate(counts) if type(x) is not int and torch.is_tensor(x)
            }
            counts = _checked(counts, live)
        cohorts = self._scheduler.cohorts(counts, live.groups, live.options)
        columns = self.tracker.follow(live, cohorts.usual)
        plan, addresses = self.tracker.plan, self.tracker.addresses
        if plan.eager and self.compile is None and not self._warned:
            self._warn_of_failure(plan)

        private.increment_version(live.wholes)  # now, while the parameters are in the cache
        if self.ledger.is_on:
            self.ledger.advance(cohorts, live, self.tracker.is_new)
        is_one = len(cohorts.keys) == 1
        self._counts = [counts[0] + 1] * len(counts) if is_one else [x + 1 for x in counts]
        counting = map(operator.setitem, live.states, repeat("step"), self._counts)

        # A step that is applied must be counted, whenever Ctrl-C comes.
        if plan.is_direct and not self.tracker.staging and (cohorts.usual or not plan.scattered):
            launches, packed = [], []
            for batch in plan.batches:
                kernel = batch.kernel
                batch.point(addresses, cohorts.of_leaves)
                packed.append(cohorts.packed(kernel.typecode, kernel.variant.device))
                launches.append(kernel.prepare_update(batch.table, packed[-1], None))
            work = chain(map(Launch.__call__, launches), counting)
            if plan.launches_in_c and not in_tensors:
                deque(work, maxlen=0)  # no Python runs in this, so no signal handler can
                return
        else:
            context = Context(self.rule, plan, columns, cohorts)
            work = chain(map(sweeps.run, [context], [addresses], [self.tracker.staging]), counting)
        with interrupts.held():
            deque(work, maxlen=0)
            for i, count in in_tensors.items():  # other processes may share these
                live.states[i]["step"] = count
            for count in set(in_tensors.values()):
                count.add_(1)

    def _warn_of_failure(self, plan: Plan) -> None:
        for reason in (plan.layouts[i].eager for i in plan.eager):
            if reason.startswith(layout.FAILED):
                message = f"Ranger will step eagerly, which is slower, since {reason}"
                warnings.warn(message, EagerFallbackWarning, stacklevel=2)
                self._warned = True
                return


def _checked(counts: list[Any], live: Live) -> list[int]:
    return [
        x if type(x) is int and x >= 0 else inputs.count(x, live.label(i))
        for i, x in enumerate(counts)
    ]


def refuse_capture() -> None:
    """A CUDA graph would freeze the step counts, because they advance on the host."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "Ranger's step cannot be captured in a CUDA graph: each replay would repeat this one "
            "step. Capture the forward and backward passes, and call step() after each replay."
        )
