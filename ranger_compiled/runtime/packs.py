"""Copy small tensors into flat buffers, so that each eager op serves many of them."""

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import private
from ranger_compiled.functional import leaf
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.runtime import layout
from ranger_compiled.runtime.context import Context, foldable

_FEWEST = 3  # tensors that repay the copying


def _limits(param: Tensor) -> tuple[int, int]:
    """Return the most elements in a tensor that is worth packing, and in a pack."""
    return (1 << 14, 1 << 17) if param.is_cpu else (1 << 17, 1 << 20)


def _shelf(context: Context, i: int) -> tuple[float, ...]:
    """Return what leaves must share to be measured as one matrix: the width, and some facts."""
    program, one = context.rule.program, context.plan.layouts[i]
    update = program.eager((None,) * len(program.coefficients) + foldable(one.facts))[-1]
    read = {
        x
        for sweep in (update, *update.row_sweeps)
        for x in sweep.rows.inputs + sweep.elements.inputs
    }
    facts = [
        x if name in read or x in (0, 1) else -1
        for name, x in zip(program.facts, one.facts, strict=True)
    ]
    return one.geometry.width if one.by_rows else 1, *facts


class _Shelf(NamedTuple):
    """Neighbours in a pack, as one matrix."""

    first: int  # one of its leaves
    tensors: dict[str, Tensor]
    row_values: list[Tensor]


class Pack:
    """Some leaves of one cohort, laid out in `scratch`. `shelves` has `_shelf` for each."""

    def __init__(
        self, context: Context, shelves: dict[int, Any], scratch: dict[str, Tensor]
    ) -> None:
        self._members, params = list(shelves), context.columns["param"]
        sizes = {i: params[i].numel() for i in shelves}
        flat = {name: x[: sum(sizes.values())] for name, x in scratch.items()}
        slots = context.plan.layouts[self._members[0]].variant.slots
        self._views = {
            slot: [
                x.view(params[i].shape)
                for i, x in zip(sizes, flat[slot].split(list(sizes.values())), strict=True)
            ]
            for slot in slots
        }
        self._flat = {slot: leaf.as_real(flat.pop(slot)) for slot in slots}
        self._row_values = [leaf.as_real(x) for x in flat.values()]
        self._shelves, stop = [], 0
        for (width, *_), run in groupby(shelves, shelves.__getitem__):
            members = list(run)
            cut = slice(stop, stop := stop + sum(map(sizes.__getitem__, members)))
            tensors = {slot: x[cut].unflatten(0, (-1, width)) for slot, x in self._flat.items()}
            row_values = [x[cut].unflatten(0, (-1, width)) for x in self._row_values]
            self._shelves.append(_Shelf(members[0], tensors, row_values))

    def _pairs(self, context: Context, slots: list[str]) -> tuple[list[Tensor], list[Tensor]]:
        ours = [x for slot in slots for x in self._views[slot]]
        return ours, [context.columns[slot][i] for slot in slots for i in self._members]

    def gather(self, context: Context) -> tuple[Sweep, leaf.Tensors, leaf.Values]:
        """Copy the leaves in. Return the update, and all that it takes."""
        flat = {slot: x for slot, x in self._flat.items() if slot in context.columns}
        private.copy_each(*self._pairs(context, list(flat)))
        for first, tensors, row_values in self._shelves:
            sweeps, values = context.of(first)
            measured = leaf.measured(context.rule, sweeps[-1], tensors, values, ndim=2)
            for target, x in zip(row_values, measured.values(), strict=True):
                target.copy_(x)
        sweeps, values = context.of(self._members[0], fold_facts=False)
        values |= zip(sweeps[-1].rows.outputs, self._row_values, strict=True)
        return sweeps[-1], flat, values

    def write_back(self, context: Context, slots: list[str]) -> None:
        ours, theirs = self._pairs(context, slots)
        private.copy_each(theirs, ours)


class Packs:
    """A plan's eager leaves, as `packs` and the `rest`. Packs of one kind share their buffers."""

    @torch.inference_mode(False)  # the packs outlive that mode
    @torch.no_grad()
    def __init__(self, context: Context) -> None:
        plan, params, program = context.plan, context.columns["param"], context.rule.program
        self.cohorts, self.packs, self.rest = context.cohorts.of_leaves, [], set(plan.eager)
        # A pack has one value of each total and, but for its row values, of each fact.
        if program.totals or set(program.facts) & set(program.sweeps[-1].elements.inputs):
            return
        candidates = [
            (_shelf(context, i), i)
            for i in plan.eager
            if 0 < params[i].numel() <= _limits(params[i])[0]
            and plan.layouts[i].variant.rows == "whole"
            and plan.layouts[i].eager != layout.SUBCLASS
            and i not in plan.tied
        ]
        filled: Counter[Any] = Counter()
        groups: dict[Any, dict[int, Any]] = {}
        for shelf, i in sorted(candidates):
            variant = plan.layouts[i].variant
            key = (variant.device, variant.dtypes, params[i].dtype), self.cohorts[i]
            filled[key] += params[i].numel()
            groups.setdefault((*key, filled[key] // _limits(params[i])[1]), {})[i] = shelf

        scratch: dict[Any, dict[str, Tensor]] = {}
        for (kind, _, _), shelves in groups.items():
            if len(shelves) >= _FEWEST:
                if kind not in scratch:
                    scratch[kind] = self._scratch(context, next(iter(shelves)), filled.total())
                self.packs.append(Pack(context, shelves, scratch[kind]))
                self.rest -= shelves.keys()

    @staticmethod
    def _scratch(context: Context, i: int, most: int) -> dict[str, Tensor]:
        """Return buffers that hold any pack of leaves like `i`: by slot, then for row values."""
        param, variant = context.columns["param"][i], context.plan.layouts[i].variant
        count = len(context.rule.program.sweeps[-1].rows.outputs)
        dtypes = variant.slots | {f"row value {j}": variant.working_dtype for j in range(count)}
        size = min(most, sum(_limits(param)))
        return {
            name: param.new_empty(size, dtype=dtype.to_complex() if param.is_complex() else dtype)
            for name, dtype in dtypes.items()
        }
