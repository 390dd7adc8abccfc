"""What the optimizer hands to the engine for one step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine import sharding
from ranger_compiled.functional.leaf import State
from ranger_compiled.options import Options

PLAIN = frozenset({Tensor, torch.nn.Parameter})


class Batch:
    """The parameters that have state, with parallel lists of what each needs."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Any],
        states: list[State],
        groups: list[int],
        options: list[Options],
        labels: Callable[[], list[str]],
    ) -> None:
        self.wholes, self.states = params, states
        self.groups, self.options = groups, options  # `groups` indexes `options`, and ascends
        self.labels = labels  # their names, for errors
        self.live = [grad is not None for grad in grads]
        self.specs = None  # how the parameters are sharded, if any is
        if not PLAIN.issuperset(map(type, params)):
            self.specs = [getattr(param, "_spec", None) for param in params]
            grads = [*map(sharding.settled, grads, params)]
            params = [*map(sharding.local, params)]
        self.params, self.grads = params, grads  # this process's parts
