"""One optimizer's engine: the order of things in a step."""

import contextlib
import operator
import warnings
from collections import deque
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ranger_compiled import interrupts, private
from ranger_compiled.ir import Rule, lower
from ranger_compiled.kernels import cache, uploads
from ranger_compiled.kernels.device_schedule import DeviceSchedule, Scheduling
from ranger_compiled.kernels.variant import Launch
from ranger_compiled.runtime import capture, inputs, layout, norm, sweeps
from ranger_compiled.runtime.cohorts import Cohorts, Scheduler
from ranger_compiled.runtime.context import Context
from ranger_compiled.runtime.counts import DeviceCounts
from ranger_compiled.runtime.ledger import Ledger
from ranger_compiled.runtime.live import Live
from ranger_compiled.runtime.memory import Columns
from ranger_compiled.runtime.plan import Plan
from ranger_compiled.runtime.tracker import Tracker

_DEVICE = operator.attrgetter("device")
_RESERVE = 1 << 13  # bytes for each parameter and group: enough for dozens of captures


class EagerFallbackWarning(UserWarning):
    """Ranger could not compile its kernels, and runs the same step eagerly."""


@dataclass
class Clipped:
    """What clipping had found at the last call of `step`."""

    grad_norm: Tensor
    skipped_steps: Tensor


class Engine:
    """Steps live leaves in place. Addresses are read at each step, so tensors may be replaced."""

    def __init__(
        self, rule: Rule, compile: bool | None, capturable: bool, reaches: Any, clipped: Clipped
    ) -> None:
        self.compile, self.capturable, self.clipped = compile, capturable, clipped
        self._warned = False
        self._reserves: dict[torch.device, uploads.Reserve] = {}
        self._device_counts: DeviceCounts | None = None  # kept while the host counts, for graphs
        self.change_rule(rule, reaches)

    def change_rule(self, rule: Rule, reaches: Any) -> None:
        self.rule, self.tracker = rule, Tracker(rule, self.compile)
        self._scheduler = Scheduler(rule)
        self._counts: list[int] = []  # those that the last step wrote
        self._on_device: DeviceCounts | None = None  # `_device_counts`, while the GPU counts
        self._ledger = Ledger(rule, reaches)

    def load(self, rule: Rule, reaches: Any) -> None:
        """Start on other state."""
        self.clipped.grad_norm, self.clipped.skipped_steps = self.found()
        self._ledger, self._on_device = Ledger(rule, reaches), None
        if rule is not self.rule:
            self.change_rule(rule, reaches)

    def found(self) -> tuple[Tensor, Tensor]:
        """Return copies of what clipping has found, which replays of a graph change in place."""
        source = self._on_device or self.clipped
        return source.grad_norm.clone(), source.skipped_steps.clone()

    def ledger(self, groups: list[dict[str, Any]], states: dict[Any, Any]) -> Ledger:
        """Return the reaches. It waits for a GPU that has them."""
        if not self._on_device:
            return self._ledger
        ledger = Ledger(self.rule, self._ledger.entries)
        self._on_device.report(groups, states, ledger)
        return ledger

    def with_ints(self, states: dict[Any, Any]) -> dict[Any, Any]:
        """Return a copy of each state whose count is on a GPU, with an int in its place."""
        return self._on_device.with_ints(states) if self._on_device else {}

    def hand_back(self, groups: list[dict[str, Any]], states: dict[Any, Any]) -> None:
        """Bring the counts and the reaches to the host."""
        if self._on_device:
            capture.refuse(capture.NOT_WARM)
            ledger = self.ledger(groups, states)
            for key, state in self.with_ints(states).items():
                states[key]["step"] = state["step"]
            self.load(self.rule, ledger.entries)

    def step(self, live: Live, max_grad_norm: float | None) -> None:
        """Apply one step. Whatever can be refused is refused before anything is written."""
        columns = None
        if max_grad_norm or self.capturable or any(map(_DEVICE, live.options)):
            target = cache.TARGETS.get(live.params[0].device.type)
            if target and target.runs_behind:
                columns = self.tracker.follow(live, usual=False)
                if schedule := self._device_schedule():
                    self._step_on_device(live, columns, schedule, max_grad_norm)
                    return
            capture.refuse(capture.NOT_ON_ONE_GPU)
        if self._on_device:
            if any(reserve.kept for reserve in self._reserves.values()):
                warnings.warn(capture.DETACHED, stacklevel=2)
            self.hand_back(live.param_groups, live.all_states)
        self._step_on_host(live, columns, max_grad_norm)

    def _step_on_host(
        self, live: Live, columns: Columns | None, max_grad_norm: float | None
    ) -> None:
        """Step with counts that the host knows. `columns` are this step's, if they were found."""
        counts: list[Any] = [state.get("step") for state in live.states]
        in_tensors: dict[int, Tensor] = {}
        if len(counts) != len(self._counts) or not all(map(operator.is_, counts, self._counts)):
            in_tensors = {
                i: x for i, x in enumerate(counts) if type(x) is not int and torch.is_tensor(x)
            }
            counts = _checked(counts, live)
        if self.rule.program.reads_run_count:
            others = (x.get("step", 0) for x in live.all_states.values() if isinstance(x, dict))
            run_count = int(max(others))
            live.options = [x.at(run_count) for x in live.options]
        cohorts = self._scheduler.cohorts(counts, live.groups, live.options)
        columns = columns or self.tracker.follow(live, cohorts.usual)
        plan, addresses = self.tracker.plan, self.tracker.addresses
        if plan.eager and self.compile is None and not self._warned:
            self._warn_of_failure(plan)
        if self._ledger.is_on:
            self._ledger.follow(live, self.tracker.is_new)
        if max_grad_norm and not self._clip(columns, cohorts, max_grad_norm):
            return

        private.increment_version(live.wholes)  # now, while the parameters are in the cache
        if self._ledger.is_on:
            self._ledger.advance(cohorts, live)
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
                launches.append(kernel.prepare_update(batch.table, packed[-1], None, cohorts.usual))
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
        squares = norm.squares_on_host(self.rule, self.tracker, columns["grad"], cohorts.of_leaves)
        grad_norm, *numbers = lower.clip(squares, max_grad_norm)
        self.clipped.grad_norm = torch.scalar_tensor(grad_norm, dtype=torch.float64, device="cpu")
        if is_skipped := numbers[-1]:
            self.clipped.skipped_steps = self.clipped.skipped_steps + 1
        cohorts.clip(numbers)
        return not is_skipped

    def _device_schedule(self) -> DeviceSchedule | None:
        """Return the kernel that counts the steps, if every leaf has a kernel on a GPU."""
        plan = self.tracker.plan
        if not plan.runs_behind:
            return None
        first = plan.layouts[0].variant
        try:
            return cache.schedule(Scheduling(self.rule, first.target, first.device))
        except cache.CompileError as error:
            if self.compile:
                raise
            self._warn(f"{layout.FAILED} ({error})")
            return None

    def _counts_on_device(self, live: Live) -> DeviceCounts:
        """See that the GPU has every live leaf's count, where any graph has had it."""
        counts = self._on_device
        if counts and counts.has_room(live):
            if not (absent := counts.absent(live)):
                return counts
            if not counts.are_newcomers(live, absent):
                counts = None
        capture.refuse(capture.NOT_WARM)
        if not counts or not counts.has_room(live):
            self.hand_back(live.param_groups, live.all_states)
            if not (counts := self._device_counts) or not counts.has_room(live):
                counts = self._device_counts = DeviceCounts(live)
            counts.clear()
            counts.grad_norm.copy_(self.clipped.grad_norm, non_blocking=True)
            counts.skipped_steps.copy_(self.clipped.skipped_steps, non_blocking=True)
        counts.join(live, self._ledger)
        self._on_device = counts
        return counts

    def _uploading(self, counts: DeviceCounts, live: Live) -> Any:
        """Return the context in which a step uploads: the reserve's, during a capture."""
        if self.capturable:
            if counts.device not in self._reserves:
                self._reserves[counts.device] = uploads.Reserve(counts.device)
            reserve = self._reserves[counts.device]
            if uploads.is_capturing():
                if len(self.tracker.plan.devices) > 1:
                    capture.refuse(capture.NOT_ON_ONE_GPU)
                reserve.kept.append(counts)
                return reserve.in_use()
            reserve.refill(_RESERVE * (counts.size + len(live.options)))
        return contextlib.nullcontext()

    @torch.no_grad()
    def _step_on_device(
        self, live: Live, columns: Columns, schedule: DeviceSchedule, max_grad_norm: float | None
    ) -> None:
        """Step without learning the counts, the options that are tensors, or the norm."""
        counts, tracker, clipped = self._counts_on_device(live), self.tracker, self.clipped
        with self._uploading(counts, live):
            of_leaves, squares = list(range(len(live.params))), None
            if max_grad_norm:
                squares = norm.squares(self.rule, tracker, columns["grad"], of_leaves)
            if self.rule.program.reads_run_count:
                run_count = counts.progress.counts.max().double()
                live.options = [
                    x.at(run_count)._replace(device=counts.device) for x in live.options
                ]
            private.increment_version(live.wholes)
            with interrupts.held():
                leaves = live.positions, live.groups, live.options
                found = schedule.run(counts.progress, *leaves, max_grad_norm, squares)
                singles = {(counts.device, torch.float32): found.singles}
                cohorts = Cohorts([], of_leaves, found.doubles, usual=False, converted=singles)
                context = Context(self.rule, tracker.plan, columns, cohorts)
                sweeps.run(context, tracker.addresses, tracker.staging)
                found.count()
                clipped.grad_norm, clipped.skipped_steps = counts.grad_norm, counts.skipped_steps

    def _warn_of_failure(self, plan: Plan) -> None:
        for reason in (plan.layouts[i].eager for i in plan.eager):
            if reason.startswith(layout.FAILED):
                self._warn(reason)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            message = f"Ranger will step eagerly, which is slower, since {reason}"
            warnings.warn(message, EagerFallbackWarning, stacklevel=3)
            self._warned = True


def _checked(counts: list[Any], live: Live) -> list[int]:
    return [
        x if type(x) is int and x >= 0 else inputs.count(x, live.label(i))
        for i, x in enumerate(counts)
    ]
