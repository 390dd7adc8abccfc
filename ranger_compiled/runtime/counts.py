"""Keep counts and reaches on a GPU, where the host cannot know them without waiting.

Each `state["step"]` is then a view of one vector, and each leaf is a cohort of its own.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.kernels.device_schedule import Progress
from ranger_compiled.kernels.uploads import uploaded
from ranger_compiled.runtime import capture, inputs
from ranger_compiled.runtime.ledger import Ledger, on_host
from ranger_compiled.runtime.live import Live

Groups = list[dict[str, Any]]


class DeviceCounts:
    """Room for all of an optimizer's parameters, by position. Each joins when it is first live."""

    @torch.inference_mode(False)  # these outlive that mode
    def __init__(self, live: Live, grad_norm: Tensor, skipped_steps: Tensor) -> None:
        capture.refuse(capture.NOT_WARM)
        self.size, self.device = _size(live), live.params[0].device
        self.progress = Progress.start(self.size, self.device)
        self.grad_norm = self.progress.grad_norm[0].copy_(grad_norm, non_blocking=True)
        self.skipped_steps = self.progress.skipped_steps[0].copy_(skipped_steps, non_blocking=True)
        self._views: dict[int, Tensor] = {}

    def take(self, live: Live, ledger: Ledger) -> bool:
        """Have the live leaves join. Say no if they do not fit, or if a count has been moved."""
        if (_size(live), live.params[0].device) != (self.size, self.device):
            return False
        steps = [state.get("step") for state in live.states]
        if all(map(operator.is_, steps, map(self._views.get, live.positions, live.states))):
            return True
        new = [i for i, x in enumerate(live.positions) if self._views.get(x, self) is not steps[i]]
        has_moved = (live.positions[i] in self._views or torch.is_tensor(steps[i]) for i in new)
        if self._views and any(has_moved):
            return False
        self._join(live, ledger, new)
        return True

    @torch.inference_mode(False)
    def _join(self, live: Live, ledger: Ledger, new: list[int]) -> None:
        capture.refuse(capture.NOT_WARM)
        counts = [inputs.count(live.states[i].get("step"), live.label(i)) for i in new]
        keys = zip(counts, [live.groups[i] for i in new], strict=True)
        reaches = [on_host(ledger.before(key, live)) for key in keys]
        positions = [live.positions[i] for i in new]
        index = uploaded(positions, torch.int64, self.device)
        self.progress.counts[index] = uploaded(counts, torch.int64, self.device)
        self.progress.reaches[index] = uploaded(reaches, torch.float64, self.device)
        for i, position in zip(new, positions, strict=True):
            live.states[i]["step"] = self._views[position] = self.progress.counts[position]

    def with_ints(self, states: dict[Any, Any]) -> dict[Any, Any]:
        """Wait for the device. Return a copy of each state whose count is here, with an int."""
        counts = self.progress.counts.tolist()
        by_view = {id(view): counts[position] for position, view in self._views.items()}
        return {
            key: state | {"step": by_view[id(state["step"])]}
            for key, state in states.items()
            if isinstance(state, dict) and id(state.get("step")) in by_view
        }

    def report(self, groups: Groups, states: dict[Any, Any], ledger: Ledger) -> None:
        """Wait for the device, and put the reaches into `ledger`."""
        counts, reaches = self.progress.counts.tolist(), self.progress.reaches.tolist()
        positions = {id(view): position for position, view in self._views.items()}
        everyone = [(i, states.get(x)) for i, group in enumerate(groups) for x in group["params"]]
        on_the_host, found = set(), []
        for here, (index, state) in enumerate(everyone):
            step = (state or {}).get("step", 0)
            position = positions.get(id(step))
            if position is None and here in self._views and counts[here] == step:
                position = here  # a copy has replaced the view, as when state is offloaded
            if position is None:
                on_the_host.add((int(step), index))
            else:
                found.append(((counts[position], index), tuple(reaches[position])))
        for key in {key for key, _ in found} - on_the_host:
            ledger.entries.pop(key, None)  # it is from before the device took over
        for key, entry in found:
            ledger.file(key, entry)


def _size(live: Live) -> int:
    return sum(len(group["params"]) for group in live.param_groups)
