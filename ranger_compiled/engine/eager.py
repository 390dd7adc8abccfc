"""The same step without a compiler. Small tensors are packed, and large ones cut into blocks."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.packs import Columns, Pack, Packer
from ranger_compiled.engine.plan import Plan
from ranger_compiled.functional import leaf
from ranger_compiled.functional.precision import working_dtype
from ranger_compiled.ir import lower

_CPU_BLOCK, _ACCELERATOR_BLOCK = 1 << 19, 1 << 22  # the most elements to step at once


class _Stepper:
    """Steps tensors with one row of coefficients."""

    def __init__(self, row: Any) -> None:
        self._row, self._known = row, None
        self.unused: list[str] = []  # the buffers that this step does not touch
        if not isinstance(row, Tensor):
            self._known = tuple([int(x) if x in (0, 1) else None for x in row[:-1]])
            self.unused = [name for name, index in lower.NEEDED_WHEN.items() if not row[index]]

    def step(self, tensors: Mapping[str, Tensor], mean: Tensor | None) -> None:
        row, grad = self._row, tensors["grad"]
        if self._known is None:
            update = lower.update
            row = row.to(grad.device, working_dtype(tensors["param"].dtype)).unbind()
        else:
            update = lower.eager_update((None if mean is not None else 0, *self._known))
        stored = {name: x for name, x in tensors.items() if name != "grad"}
        if grad.is_complex():
            grad, stored = leaf.as_real(grad), {name: leaf.as_real(x) for name, x in stored.items()}
        new = leaf.advance(update, stored, grad, mean, row)
        for name, x in reversed(new.items()):  # a buffer's result can be the old weights themselves
            if x is not stored[name]:
                stored[name].copy_(x)

    def step_in_blocks(
        self, tensors: dict[str, Tensor], centred: bool, mean: Tensor | None
    ) -> None:
        param = tensors["param"]
        block = _CPU_BLOCK if param.is_cpu else _ACCELERATOR_BLOCK
        parts = [(tensors, mean)]
        if param.numel() > block:
            height = max(1, block * len(param) // param.numel())
            cuts = [slice(start, start + height) for start in range(0, len(param), height)]
            parts = [
                ({name: x[at] for name, x in tensors.items()}, None if mean is None else mean[at])
                for at in cuts
            ]
        for part, mean in parts:
            if centred and mean is None:
                mean = leaf.means_of(part["grad"])
            self.step(part, mean)


class Eager:
    """Steps the leaves of a plan that have no kernel."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._packer = plan, Packer(plan.leaves)
        self._key: Any = None
        self._packs: list[Pack] = []
        self._alone: list[int] = []

    def _arrange(self, columns: Columns, live: list[bool], cohorts: list[int]) -> None:
        members = {i: cohorts[i] for i in self._plan.eager if live[i]}
        with torch.inference_mode(False), torch.no_grad():  # the packs outlive that mode
            packs = [*self._packer.packs(columns, members)]
        self._alone = sorted(members.keys() - {i for pack in packs for i in pack.members})
        self._packs, self._key = packs, (live, cohorts)

    def __call__(
        self,
        columns: Columns,
        live: list[bool],
        cohorts: list[int],
        means: Mapping[int, Tensor],
        rows: Any,
    ) -> None:
        """Step the live leaves in place. `rows` has the coefficients of each cohort."""
        if (live, cohorts) != self._key:
            self._arrange(columns, live, cohorts)
        steppers = [*map(_Stepper, rows)]
        for pack in self._packs:
            stepper = steppers[cohorts[pack.members[0]]]
            pack.apply(stepper.step, columns, stepper.unused)
        for i in self._alone:
            stepper, slots = steppers[cohorts[i]], self._plan.leaves[i].layout.variant.slots
            tensors = {name: columns[name][i] for name in slots if name not in stepper.unused}
            stepper.step_in_blocks(tensors, self._plan.centred[i], means.get(i))
