"""What the optimizer hands to the engine for one step."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional.leaf import State
from ranger_compiled.options import Options
from ranger_compiled.runtime import sharding

ABSENT = torch.empty(0, dtype=torch.uint8, device="cpu")  # stands for a buffer that is not there
PLAIN = frozenset({Tensor, torch.nn.Parameter})


@dataclass(slots=True)
class Live:
    """The leaves that have a gradient, as parallel lists."""

    positions: list[int]  # among all of the optimizer's parameters
    wholes: list[Tensor]  # the parameters as the user holds them
    grads: list[Tensor]
    states: list[State]
    groups: list[int]  # each indexes `options`
    options: list[Options]
    param_groups: list[dict[str, Any]]
    all_states: dict[Any, Any]  # the optimizer's, which has the idle leaves' too
    params: list[Tensor] = field(init=False)  # this process's parts, as `grads` become
    placements: list[Any] | None = None  # how the parameters are sharded, if any is

    def __post_init__(self) -> None:
        self.params = self.wholes
        if not PLAIN.issuperset(map(type, self.wholes)):
            self.placements = list(map(sharding.placement, self.wholes))
            self.grads = list(map(sharding.settled, self.grads, self.wholes))
            self.params = list(map(sharding.local, self.wholes))

    def column(self, slot: str) -> list[Tensor]:
        """Return this process's part of one slot of every leaf."""
        if slot == "grad":
            return self.grads
        if slot == "param":
            return self.params
        buffers = [state.get(slot, ABSENT) for state in self.states]
        return buffers if self.placements is None else list(map(sharding.local, buffers))

    def tensors(self, i: int, slots: Iterable[str], state: State | None = None) -> dict[str, Any]:
        """Return this process's part of some slots of leaf `i`, perhaps with another `state`."""
        held = {**(state or self.states[i]), "grad": self.grads[i], "param": self.params[i]}
        tensors = {slot: held.get(slot, ABSENT) for slot in slots}
        if self.placements is None:
            return tensors
        return {slot: sharding.local(x) for slot, x in tensors.items()}

    def label(self, i: int) -> str:
        """Name leaf `i`: by the name that it was given, or else by its place."""
        index = self.groups[i]
        place = self.positions[i] - sum(len(x["params"]) for x in self.param_groups[:index])
        names = self.param_groups[index].get("param_names", ())
        return names[place] if place < len(names) else f"parameter {place} of group {index}"
