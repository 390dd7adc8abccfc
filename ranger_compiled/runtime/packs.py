"""Copy small tensors into flat buffers, so that each eager op serves many of them."""

import functools
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import private
from ranger_compiled.functional import leaf
from ranger_compiled.ir.lower import Program, Sweep
from ranger_compiled.runtime.context import Context, foldable
from ranger_compiled.runtime.layout import SUBCLASS

_FEWEST = 3  # tensors that repay the copying


def _limits(param: Tensor) -> tuple[int, int]:
    """Return the most elements in a tensor that is worth packing, and in a pack."""
    return (1 << 14, 1 << 17) if param.is_cpu else (1 << 17, 1 << 20)


@functools.lru_cache(maxsize=1024)
def _facts_for_rows(program: Program, facts: tuple[float, ...]) -> tuple[float, ...]:
    """Return `facts`, with -1 for those on which the row values turn out not to depend."""
    update = program.eager((None,) * len(program.coefficients) + foldable(facts))[-1]
    read = {x for y in (update, *update.row_sweeps) for x in y.rows.inputs + y.elements.inputs}
    named = zip(program.facts, facts, strict=True)
    return tuple(x if name in read or x in (0, 1) else -1 for name, x in named)


class _Member(NamedTuple):
    """Neighbours of one width and the same facts are measured together, as one matrix."""

    width: int
    facts: tuple[float, ...]
    leaf: int


class Pack:
    """Some leaves of one cohort. `scratch` has a buffer for each slot, then each row value."""

    def __init__(self, context: Context, members: list[_Member], scratch: list[Tensor]) -> None:
        program, self._leaves = context.rule.program, [x.leaf for x in members]
        params = [context.columns["param"][i] for i in self._leaves]
        sizes = list(map(Tensor.numel, params))
        flat = [x[: sum(sizes)] for x in scratch]
        self._flat = dict(
            zip(context.plan.layouts[self._leaves[0]].variant.slots, flat, strict=False)
        )
        self._row_values = flat[len(self._flat) :]
        self._sizes, self._views = sizes, dict[str, list[Tensor]]()

        read = {"g", *(x for sweep in program.sweeps[:-1] for x in sweep.elements.inputs)}
        measured = {x: y for x, y in self._flat.items() if program.symbol_for(x) in read}
        self._matrices, stop = [], 0
        for (width, _), run in groupby(zip(members, sizes, strict=True), lambda pair: pair[0][:2]):
            alike, lengths = zip(*run, strict=True)
            cut = slice(stop, stop := stop + sum(lengths))
            tensors = {slot: x[cut].view(-1, width) for slot, x in measured.items()}
            row_values = [x[cut].view(-1, width) for x in self._row_values]
            self._matrices.append((alike[0].leaf, tensors, row_values))

    def _pairs(self, context: Context, slots: list[str]) -> tuple[list[Tensor], list[Tensor]]:
        for slot in slots:
            if slot not in self._views:  # when gradients come and go, a pack lasts for one step
                parts = self._flat[slot].split_with_sizes(self._sizes)
                params = map(context.columns["param"].__getitem__, self._leaves)
                self._views[slot] = [
                    x if param.ndim == 1 else x.view_as(param)
                    for x, param in zip(parts, params, strict=True)
                ]
        ours = [x for slot in slots for x in self._views[slot]]
        return ours, [context.columns[slot][i] for slot in slots for i in self._leaves]

    def gather(self, context: Context) -> tuple[Sweep, leaf.Tensors, leaf.Values]:
        """Copy the leaves in. Return the update, and all that it takes."""
        flat = {slot: x for slot, x in self._flat.items() if slot in context.columns}
        private.copy_each(*self._pairs(context, list(flat)))
        for first, tensors, row_values in self._matrices:
            sweeps, values = context.of(first)
            measured = leaf.measured(context.rule, sweeps[-1], tensors, values, ndim=2)
            for target, x in zip(row_values, measured.values(), strict=True):
                target.copy_(x)
        sweeps, values = context.of(self._leaves[0], fold_facts=False)
        values |= zip(sweeps[-1].rows.outputs, self._row_values, strict=True)
        return sweeps[-1], flat, values

    def views(self) -> Iterator[tuple[int, leaf.Tensors]]:
        """Yield each leaf, with its part of the buffers that have been gathered."""
        for place, i in enumerate(self._leaves):
            yield i, {slot: views[place] for slot, views in self._views.items()}

    def write_back(self, context: Context, slots: list[str]) -> None:
        ours, theirs = self._pairs(context, slots)
        private.copy_each(theirs, ours)


def _members(context: Context) -> list[_Member]:
    """Return the eager leaves that can be packed."""
    plan, program, members = context.plan, context.rule.program, []
    if program.totals or set(program.facts) & set(program.sweeps[-1].elements.inputs):
        return []  # a pack has only one of each
    for i in plan.eager:
        param, layout = context.columns["param"][i], plan.layouts[i]
        is_plain = (
            layout.variant.rows == "whole" and layout.eager != SUBCLASS and i not in plan.tied
        )
        if is_plain and not param.is_complex() and 0 < param.numel() <= _limits(param)[0]:
            width = layout.geometry.width if layout.by_rows else 1
            members.append(_Member(width, _facts_for_rows(program, layout.facts), i))
    return sorted(members)


class Packs:
    """A plan's eager leaves, as `packs` and the `rest`. Packs of one kind share their buffers."""

    @torch.inference_mode(False)  # the packs outlive that mode
    def __init__(self, context: Context) -> None:
        plan, params = context.plan, context.columns["param"]
        self.cohorts, self.packs, self.rest = context.cohorts.of_leaves, [], set(plan.eager)
        filled: Counter[Any] = Counter()
        groups: dict[Any, list[_Member]] = {}
        for member in _members(context):
            variant, param = plan.layouts[member.leaf].variant, params[member.leaf]
            key = (variant.device, variant.dtypes), self.cohorts[member.leaf]
            filled[key] += param.numel()
            groups.setdefault((*key, filled[key] // _limits(param)[1]), []).append(member)

        scratch: dict[Any, list[Tensor]] = {}
        for (kind, _, _), members in groups.items():
            if len(members) < _FEWEST:
                continue
            if kind not in scratch:
                variant, param = plan.layouts[members[0].leaf].variant, params[members[0].leaf]
                row_values = context.rule.program.sweeps[-1].rows.outputs
                dtypes = [*variant.slots.values(), *(variant.working_dtype for _ in row_values)]
                size = min(filled.total(), sum(_limits(param)))
                scratch[kind] = [torch.empty(size, dtype=x, device=variant.device) for x in dtypes]
            self.packs.append(Pack(context, members, scratch[kind]))
            self.rest.difference_update(x.leaf for x in members)
