"""Keep counts and reaches on a GPU, where the host cannot know them without waiting.

Each `state["step"]` is then a view of one vector, and each leaf is a cohort of its own.
"""

import operator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.kernels.device_schedule import Progress
from ranger_compiled.kernels.uploads import uploaded
from ranger_compiled.runtime import inputs
from ranger_compiled.runtime.ledger import Ledger, on_host
from ranger_compiled.runtime.live import Live

Groups = list[dict[str, Any]]


class DeviceCounts:
    """Room for all of an optimizer's parameters, by position. A graph may refer to `progress`."""

    @torch.inference_mode(False)  # these outlive that mode
    def __init__(self, live: Live) -> None:
        self.size, self.device = _size(live), live.params[0].device
        self.progress = Progress.start(self.size, self.device)
        self.grad_norm = self.progress.grad_norm[0]
        self.skipped_steps = self.progress.skipped_steps[0]
        self._views: dict[int, Tensor] = {}  # of the counts that are here

    def has_room(self, live: Live) -> bool:
        return (_size(live), live.params[0].device) == (self.size, self.device)

    def absent(self, live: Live) -> list[int]:
        """Return the live leaves whose state does not hold their count here."""
        steps = [state.get("step", 0) for state in live.states]
        differs = map(operator.is_not, steps, map(self._views.get, live.positions))
        return list(compress(range(len(steps)), differs))

    def are_newcomers(self, live: Live, leaves: list[int]) -> bool:
        """Say whether these have never been here, so that no count has been moved or replaced."""
        return not any(
            live.positions[i] in self._views or torch.is_tensor(live.states[i].get("step"))
            for i in leaves
        )

    def clear(self) -> None:
        self._views.clear()
        self.progress.counts.zero_()

    @torch.inference_mode(False)
    def join(self, live: Live, ledger: Ledger) -> None:
        """Take in each count that is on the host. An idle leaf's too, since a graph may step it."""
        labels, found = dict(zip(live.positions, range(len(live.states)), strict=True)), []
        for position, (group, state) in enumerate(_everyone(live.param_groups, live.all_states)):
            if position in self._views:
                continue
            if position in labels:
                count = inputs.count(state.get("step"), live.label(labels[position]))
            elif type(count := state.get("step", 0)) is not int or count < 1:
                continue
            found.append((position, state, count, on_host(ledger.before((count, group), live))))
        positions, states, counts, reaches = zip(*found, strict=True)
        index = uploaded(positions, torch.int64, self.device)
        self.progress.counts[index] = uploaded(counts, torch.int64, self.device)
        self.progress.reaches[index] = uploaded(reaches, torch.float64, self.device)
        for position, state in zip(positions, states, strict=True):
            state["step"] = self._views[position] = self.progress.counts[position]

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
        on_the_host, found = set(), []
        for here, (index, state) in enumerate(_everyone(groups, states)):
            step = state.get("step", 0)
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


def _everyone(groups: Groups, states: dict[Any, Any]) -> list[tuple[int, dict[str, Any]]]:
    """Return each parameter's group and state, by position."""
    return [(i, states.get(x) or {}) for i, group in enumerate(groups) for x in group["params"]]


def _size(live: Live) -> int:
    return sum(len(group["params"]) for group in live.param_groups)
