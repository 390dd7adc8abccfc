"""Keep counts and reaches on a GPU, where only it knows whether a step was skipped.

Each `state["step"]` is then a view of one vector, and each leaf is a cohort of its own.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.ir import reach
from ranger_compiled.runtime import inputs
from ranger_compiled.runtime.cohorts import uploaded
from ranger_compiled.runtime.ledger import Ledger, on_host
from ranger_compiled.runtime.live import Live


class DeviceCounts:
    """Room for all of an optimizer's parameters, by position. Each joins when it is first live."""

    @torch.inference_mode(False)  # these outlive that mode
    def __init__(self, live: Live) -> None:
        size, device = _size(live), live.params[0].device
        self._counts = torch.zeros(size, dtype=torch.int64, device=device)
        self._reaches = torch.zeros(size, len(reach.FIELDS), dtype=torch.float64, device=device)
        self._views: dict[int, Tensor] = {}
        self._positions: list[int] = []
        self._index: Tensor  # those positions, on the device

    def can_take(self, live: Live) -> bool:
        """Say whether every live count is where it was put, or else has yet to join."""
        steps = [state["step"] for state in live.states]
        views = map(self._views.get, live.positions, steps)
        fits = (_size(live), live.params[0].device) == (len(self._counts), self._counts.device)
        is_new = [x not in self._views for x in live.positions]
        has_moved = any(map(torch.is_tensor, (x for x, y in zip(steps, is_new, strict=True) if y)))
        return fits and not has_moved and all(map(operator.is_, steps, views))

    @torch.inference_mode(False)
    def read(self, live: Live, ledger: Ledger) -> tuple[Tensor, Tensor]:
        """Return the counts and the reaches of the live leaves."""
        device = self._counts.device
        if new := [i for i, position in enumerate(live.positions) if position not in self._views]:
            counts = [inputs.count(live.states[i]["step"], live.label(i)) for i in new]
            keys = zip(counts, [live.groups[i] for i in new], strict=True)
            reaches = [on_host(ledger.before(key, live)) for key in keys]
            positions = [live.positions[i] for i in new]
            index = uploaded(positions, torch.int64, device)
            self._counts[index] = uploaded(counts, torch.int64, device)
            self._reaches[index] = uploaded(reaches, torch.float64, device)
            for i, position in zip(new, positions, strict=True):
                live.states[i]["step"] = self._views[position] = self._counts[position]
        if live.positions != self._positions:
            self._positions = live.positions
            self._index = uploaded(live.positions, torch.int64, device)
        return self._counts[self._index], self._reaches[self._index]

    def write(self, counts: Tensor, reaches: Tensor) -> None:
        """Replace what `read` last returned."""
        self._counts[self._index], self._reaches[self._index] = counts, reaches

    def hand_back(
        self, groups: list[dict[str, Any]], states: dict[Any, Any], ledger: Ledger
    ) -> None:
        """Wait for the device. Put ints into the states, and the reaches into `ledger`."""
        counts, reaches = self._counts.tolist(), self._reaches.tolist()
        positions = {id(view): position for position, view in self._views.items()}
        on_the_host, found = set(), []
        for index, group in enumerate(groups):
            for state in filter(None, map(states.get, group["params"])):
                if (position := positions.get(id(state.get("step")))) is None:
                    on_the_host.add((int(state.get("step", 0)), index))
                else:
                    state["step"] = counts[position]
                    found.append(((counts[position], index), tuple(reaches[position])))
        for key in {key for key, _ in found} - on_the_host:
            ledger.entries.pop(key, None)  # it is from before the device took over
        for key, entry in found:
            ledger.file(key, entry)


def _size(live: Live) -> int:
    return sum(len(group["params"]) for group in live.param_groups)
