"""The same step without a compiler. Small tensors are packed, and large ones cut into blocks."""

import math
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.plan import Plan
from ranger_compiled.functional import leaf
from ranger_compiled.functional.precision import working_dtype
from ranger_compiled.ir import lower

# In elements: the most to step at once, the most in a pack, and the largest tensor worth packing.
_CPU_SIZES = 1 << 19, 1 << 17, 1 << 14
_ACCELERATOR_SIZES = 1 << 22, 1 << 20, 1 << 17
_FEWEST = 3  # tensors that repay the copying


def _means(grad: Tensor) -> Tensor:
    return leaf.row_means(leaf.row_sums(grad), math.prod(grad.shape[1:]))


class _Cohort:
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
        block = (_CPU_SIZES if param.is_cpu else _ACCELERATOR_SIZES)[0]
        parts = [(tensors, mean)]
        if param.numel() > block:
            height = max(1, block * len(param) // param.numel())
            cuts = [slice(start, start + height) for start in range(0, len(param), height)]
            parts = [
                ({name: x[at] for name, x in tensors.items()}, None if mean is None else mean[at])
                for at in cuts
            ]
        for part, mean in parts:
            self.step(part, _means(part["grad"]) if centred and mean is None else mean)


class _Pack:
    """Small tensors that are copied into flat `scratch` buffers, stepped there, and copied back.

    `widths` has the row width of each, or 0 if it is not centred. Equal widths are neighbours.
    """

    def __init__(
        self,
        members: list[int],
        shapes: list[torch.Size],
        widths: list[int],
        scratch: dict[str, Tensor],
    ) -> None:
        sizes = [shape.numel() for shape in shapes]
        self._members = members
        self._flat = {name: x[: sum(sizes)] for name, x in scratch.items()}
        self._mean = self._flat.pop("mean")
        self._views = {
            name: [*map(Tensor.view, x.split(sizes), shapes)] for name, x in self._flat.items()
        }
        self._rows, start = [], 0
        for width, run in groupby(zip(widths, sizes, strict=True), lambda pair: pair[0]):
            at = slice(start, start := start + sum(size for _, size in run))
            if width:
                pair = self._flat["grad"][at], self._mean[at]
                self._rows.append([x.unflatten(0, (-1, width)) for x in pair])

    def step(self, columns: dict[str, list[Tensor]], cohort: _Cohort) -> None:
        flat = {name: x for name, x in self._flat.items() if name not in cohort.unused}
        ours = [x for name in flat for x in self._views[name]]
        theirs = [columns[name][i] for name in flat for i in self._members]
        torch._foreach_copy_(ours, theirs)
        if self._rows:
            self._mean.zero_()
        for grad, mean in self._rows:
            mean.copy_(_means(grad))
        cohort.step(flat, self._mean if self._rows else None)
        grads = len(self._members)  # they come first, and are never written
        torch._foreach_copy_(theirs[grads:], ours[grads:])


class Eager:
    """Steps the leaves of a plan that have no kernel."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._scratch: dict[Any, dict[str, Tensor]] = {}
        self._key: Any = None

    def _slots(self, columns: dict[str, list[Tensor]], i: int) -> dict[str, Tensor]:
        return {name: columns[name][i] for name in self._plan.leaves[i].layout.variant.slots}

    def _scratch_for(self, kind: Any, like: dict[str, Tensor], size: int) -> dict[str, Tensor]:
        """Return buffers of at least `size` elements, which all packs of one `kind` share."""
        if kind not in self._scratch or len(self._scratch[kind]["mean"]) < size:
            param = like["param"]
            mean = param.new_empty(size, dtype=torch.promote_types(param.dtype, torch.float32))
            buffers = {name: x.new_empty(size) for name, x in like.items()}
            self._scratch[kind] = buffers | {"mean": leaf.as_real(mean)}
        return self._scratch[kind]

    def _arrange(
        self, columns: dict[str, list[Tensor]], live: list[bool], cohorts: list[int]
    ) -> None:
        """Sort the live leaves into packs and those that are stepped alone."""
        self._packs: list[tuple[int, _Pack]] = []
        self._alone: list[int] = []
        leaves, params = self._plan.leaves, columns["param"]
        similar: dict[Any, list[int]] = {}
        for i in filter(live.__getitem__, self._plan.eager):
            one, param = leaves[i], params[i]
            small = (_CPU_SIZES if param.is_cpu else _ACCELERATOR_SIZES)[2]
            if one.alone or one.rows.groups or not 0 < param.numel() <= small:
                self._alone.append(i)
            else:
                kind = *one.layout.variant[:2], param.is_complex()
                similar.setdefault((cohorts[i], kind), []).append(i)
        for (cohort, kind), members in similar.items():
            most = (_CPU_SIZES if params[members[0]].is_cpu else _ACCELERATOR_SIZES)[1]
            members.sort(key=lambda i: leaves[i].rows.width)
            ends = accumulate(params[i].numel() for i in members)
            for _, run in groupby(members, lambda _: next(ends) // most):
                if len(run := [*run]) < _FEWEST:
                    self._alone += run
                    continue
                shapes = [params[i].shape for i in run]
                size = sum(map(torch.Size.numel, shapes))
                scratch = self._scratch_for(kind, self._slots(columns, run[0]), size)
                widths = [leaves[i].rows.width for i in run]
                self._packs.append((cohort, _Pack(run, shapes, widths, scratch)))

    def __call__(
        self,
        columns: dict[str, list[Tensor]],
        live: list[bool],
        cohorts: list[int],
        means: Mapping[int, Tensor],
        rows: Any,
    ) -> None:
        """Step the live leaves in place. `rows` has the coefficients of each cohort."""
        if (live, cohorts) != self._key:
            with torch.inference_mode(False), torch.no_grad():  # the scratch outlives that mode
                self._arrange(columns, live, cohorts)
            self._key = live, cohorts
        steppers = [*map(_Cohort, rows)]
        for cohort, pack in self._packs:
            pack.step(columns, steppers[cohort])
        for i in self._alone:
            stepper = steppers[cohorts[i]]
            slots = {k: x for k, x in self._slots(columns, i).items() if k not in stepper.unused}
            stepper.step_in_blocks(slots, self._plan.centred[i], means.get(i))
