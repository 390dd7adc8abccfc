"""One optimizer's engine: the order of things in a step."""

import operator
import warnings
from collections import deque
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ranger_compiled import interrupts, private
from ranger_compiled.functional import schedule
from ranger_compiled.ir import Rule, lower, reach
from ranger_compiled.kernels import cache
from ranger_compiled.kernels.variant import Launch
from ranger_compiled.runtime import inputs, layout, norm, sweeps
from ranger_compiled.runtime.cohorts import Cohorts, Scheduler
from ranger_compiled.runtime.context import Context
from ranger_compiled.runtime.counts import DeviceCounts
from ranger_compiled.runtime.ledger import Ledger
from ranger_compiled.runtime.live import Live
from ranger_compiled.runtime.memory import Columns
from ranger_compiled.runtime.plan import Plan
from ranger_compiled.runtime.tracker import Tracker


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


@dataclass
class Clipped:
    """What clipping has found. These tensors are replaced, and never edited."""

    grad_norm: Tensor
    skipped_steps: Tensor


class Engine:
    """Steps live leaves in place. Addresses are read at each step, so tensors may be replaced."""

    def __init__(self, rule: Rule, compile: bool | None, reaches: Any, clipped: Clipped) -> None:
        self.rule, self.compile, self.clipped = rule, compile, clipped
        self.tracker, self._scheduler = Tracker(rule, compile), Scheduler(rule)
        self._counts: list[int] = []  # those that the last step wrote
        self._warned = False
        self.load(reaches)

    def load(self, reaches: Any) -> None:
        """Start on other state."""
        self._ledger = Ledger(self.rule, reaches)
        self._on_device: DeviceCounts | None = None

    def ledger(self, groups: list[dict[str, Any]], states: dict[Any, Any]) -> Ledger:
        """Return the reaches. It waits for a GPU that has the counts, and makes them ints again."""
        if self._on_device:
            self._on_device.hand_back(groups, states, self._ledger)
            self._on_device = None
        return self._ledger

    def step(self, live: Live, max_grad_norm: float | None) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        columns = None
        if max_grad_norm:
            target = cache.TARGETS.get(live.params[0].device.type)
            if target and target.runs_behind:
                columns = self.tracker.follow(live, usual=False)
                if self.tracker.plan.runs_behind:
                    self._step_on_device(live, columns, max_grad_norm)
                    return
            self.ledger(live.param_groups, live.all_states)

        counts: list[Any] = [state.get("step") for state in live.states]
        in_tensors: dict[int, Tensor] = {}
        if len(counts) != len(self._counts) or not all(map(operator.is_, counts, self._counts)):
            in_tensors = {
                i: x for i, x in enumerate(counts) if type(x) is not int and torch.is_tensor(x)
            }
            counts = _checked(counts, live)
        cohorts = self._scheduler.cohorts(counts, live.groups, live.options)
        columns = columns or self.tracker.follow(live, cohorts.usual)
        plan, addresses = self.tracker.plan, self.tracker.addresses
        if plan.eager and self.compile is None and not self._warned:
            self._warn_of_failure(plan)
        if max_grad_norm and not self._clip(columns, cohorts, max_grad_norm):
            return

        private.increment_version(live.wholes)  # now, while the parameters are in the cache
        if self._ledger.is_on:
            self._ledger.advance(cohorts, live, self.tracker.is_new)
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

    def _clip(self, columns: Columns, cohorts: Cohorts, max_grad_norm: float) -> bool:
        """Complete the coefficients, and say whether the step is to be taken."""
        squares = norm.squares_on_host(self.rule, self.tracker, columns["grad"], cohorts)
        grad_norm, *numbers = lower.clip(squares, max_grad_norm)
        self.clipped.grad_norm = torch.scalar_tensor(grad_norm, dtype=torch.float64, device="cpu")
        if is_skipped := numbers[-1]:
            self.clipped.skipped_steps = self.clipped.skipped_steps + 1
        cohorts.clip(numbers)
        return not is_skipped

    @torch.no_grad()
    def _step_on_device(self, live: Live, columns: Columns, max_grad_norm: float) -> None:
        """Clip and step, where the host may not learn whether the step is skipped."""
        if not self._on_device or not self._on_device.can_take(live):
            self.ledger(live.param_groups, live.all_states)
            self._on_device = DeviceCounts(live)
        counts, reaches = self._on_device.read(live, self._ledger)
        rows = self._scheduler.on_device(counts + 1, live.groups, live.options)
        cohorts = Cohorts([], list(range(len(counts))), rows, usual=False)
        squares = norm.squares(self.rule, self.tracker, columns["grad"], cohorts)
        cohorts.coefficients, grad_norm, is_skipped = schedule.clipped(rows, squares, max_grad_norm)
        if self._ledger.is_on:
            advanced = self._ledger.advance_tensor(reaches, cohorts, live)
            reaches = torch.where(is_skipped, reaches, advanced)
            cohorts.coefficients[:, -len(reach.LIMITS) :].masked_fill_(is_skipped, 0)

        context = Context(self.rule, self.tracker.plan, columns, cohorts)
        context.is_skipped = is_skipped
        skipped_steps = self.clipped.skipped_steps.to(is_skipped.device, non_blocking=True)
        private.increment_version(live.wholes)
        with interrupts.held():
            sweeps.run(context, self.tracker.addresses, self.tracker.staging)
            self._on_device.write(counts + ~is_skipped, reaches)
            self.clipped.grad_norm = grad_norm
            self.clipped.skipped_steps = skipped_steps + is_skipped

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
