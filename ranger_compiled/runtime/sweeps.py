"""Run a rule's sweeps over a plan. Only the last one writes, so none reads what another wrote."""

import torch
from torch import Tensor

from ranger_compiled import private
from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import clipping
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.kernels.uploads import moved, uploaded
from ranger_compiled.kernels.variant import Memory
from ranger_compiled.runtime import eager, restart, sharding
from ranger_compiled.runtime.context import Context
from ranger_compiled.runtime.layout import Staging
from ranger_compiled.runtime.plan import Batch


@torch.no_grad()
def run(context: Context, addresses: dict[str, list[int]], staging: dict[int, Staging]) -> None:
    """Take a step that needs more than one call of each kernel."""
    plan, columns, program = context.plan, context.columns, context.rule.program
    usual = context.cohorts.usual
    for i in () if usual else plan.scattered:
        restart.restart(context.tensors(i), context.of(i)[1], columns["param"][i].ndim)
    copies, addresses = {}, dict(addresses)
    for i, how in staging.items():
        for slot in how.slots if i not in plan.tied else ():
            if slot in columns:
                copies[slot, i] = how.copy(columns[slot][i])
    for slot in {slot for slot, _ in copies}:
        addresses[slot] = list(addresses[slot])
    for (slot, i), copy in copies.items():
        addresses[slot][i] = copy.data_ptr()
    for batch in plan.batches:
        batch.point(addresses, context.cohorts.of_leaves)

    for slot in program.single:
        context.totals[program.symbols[slot]] = _stacked(context, columns[slot])
    for index, sweep in enumerate(program.sweeps[:-1]):
        (_reduce_rows if sweep.is_over_rows else _reduce_totals)(context, index)
    singles = _next_singles(context) if program.single else {}

    launches, given = [], []  # all is allocated before anything is written
    for batch in plan.batches:
        given += _give_row_values(context, batch, -1)
        known = _coefficients(context, batch), _totals(context, batch)
        launches.append((batch.kernel.prepare_update(batch.table, *known, usual), known))
    for launch, _ in launches:
        launch()
    if plan.eager:
        eager.update(context)
    for (slot, i), copy in copies.items():
        if slot != "grad":
            columns[slot][i].copy_(copy)
    for slot, values in singles.items():
        if program.norm and isinstance(rows := context.cohorts.coefficients, Tensor):
            is_skipped = rows[0, program.coefficients.index(clipping.skipped.name)] != 0
            values = torch.where(is_skipped, context.totals[program.symbols[slot]], values)
        private.copy_each(columns[slot], values.unbind())


def _like(context: Context) -> Tensor:
    """Return an empty tensor with the device and the dtype that totals have."""
    device = context.plan.layouts[0].variant.device
    return torch.empty(0, dtype=precision.widest_dtype(device), device=device)


def _stacked(context: Context, numbers: list[Tensor]) -> Tensor:
    like = _like(context)
    return torch.stack([x.to(like.device) for x in numbers]).to(like.dtype)


def _coefficients(context: Context, batch: Batch) -> Memory:
    return context.cohorts.packed(batch.kernel.typecode, batch.kernel.variant.device)


def _totals(context: Context, batch: Batch) -> Tensor | None:
    """Return a row for each total, with an entry for each member. Those yet to come are 0."""
    if not (names := context.rule.program.totals):
        return None
    unknown = _like(context).new_zeros(len(context.plan.layouts))
    totals = torch.stack([context.totals.get(name, unknown) for name in names])
    if not batch.is_all:
        totals = totals[:, uploaded(batch.members, torch.int64, totals.device)]
    return totals.to(batch.kernel.variant.device).contiguous()


def _give_row_values(context: Context, batch: Batch, index: int) -> list[Tensor]:
    """Point a batch at the row values for sweep number `index`. They must outlive its call."""
    if batch.kernel.variant.rows == "whole" or not context.rule.program.sweeps[index].rows.outputs:
        return []
    given = []
    for i in batch.members:
        sweeps, values = context.of(i)
        shape = next(iter(context.row_results[i].values())).shape
        row_values = leaf.row_values(sweeps[index], values).values()
        given.append(torch.stack([x.expand(shape) for x in row_values]).contiguous())
    batch.table.write("given", [x.data_ptr() for x in given])
    return given


def _reduce_rows(context: Context, index: int) -> None:
    """Reduce the rows that a kernel cannot, as they are long, transposed, complex or split."""
    partials = []
    for i in context.plan.given:
        sweeps, values = context.of(i)
        values |= leaf.row_values(sweeps[index], values)
        ndim, groups = context.columns["param"][i].ndim, context.plan.layouts[i].split.rows
        results = leaf.reduced(context.rule, sweeps[index], context.tensors(i), values, ndim)
        for name, _, operation in sweeps[index].reductions:
            result = context.row_results[i][name] = results[name].contiguous().clone()
            partials.append(sharding.Partial(result, operation, groups))
    sharding.complete(partials)


def _of_elements(context: Context, index: int) -> Tensor:
    """Return a row for each reduction of sweep number `index`, with an entry for each leaf."""
    plan, sweep, like = context.plan, context.rule.program.sweeps[index], _like(context)
    totals = like.new_empty(len(sweep.reductions), len(plan.layouts))
    for batch in plan.batches:
        given = _give_row_values(context, batch, index)
        known = _totals(context, batch)
        results = batch.kernel.reduce(sweep, batch.table, _coefficients(context, batch), known)
        members = slice(None) if batch.is_all else uploaded(batch.members, torch.int64, like.device)
        totals[:, members] = torch.stack(results).to(like)
        del given
    for i in plan.eager:
        totals[:, i] = _stacked(context, eager.reduce(context, i, index))
    return totals


def _of_totals(context: Context, sweep: Sweep) -> Tensor:
    """Do the same for values that are alike at all of a leaf's elements, without visiting those."""
    sizes, values = _by_leaf(context)
    rows = [
        torch.where(sizes > 0, x * sizes if operation == "sum" else x, leaf.IDENTITY[operation])
        for x, (_, _, operation) in zip(
            sweep.elements.call(**values), sweep.reductions, strict=True
        )
    ]
    return torch.stack(rows)


def _reduce_totals(context: Context, index: int) -> None:
    plan, sweep = context.plan, context.rule.program.sweeps[index]
    totals = _of_elements(context, index) if sweep.reads_elements else _of_totals(context, sweep)
    sharding.complete(
        sharding.Partial(column[i], reduced.operation, layout.split.param)
        for i, layout in enumerate(plan.layouts)
        if layout.split.param
        for column, reduced in zip(totals, sweep.reductions, strict=True)
    )
    for column, (name, scope, operation) in zip(totals, sweep.reductions, strict=True):
        if scope == "Model":
            column = (column.sum() if operation == "sum" else column.max()).expand_as(column)
        context.totals[name] = column


def _by_leaf(context: Context) -> tuple[Tensor, leaf.Values]:
    """Return the leaves' sizes, and their coefficients, facts and totals, each as a vector."""
    program, like, coefficients = context.rule.program, _like(context), context.cohorts.coefficients
    if not isinstance(coefficients, Tensor):
        coefficients = uploaded(coefficients, like.dtype, like.device)
    if len(coefficients) > 1:
        coefficients = coefficients[uploaded(context.cohorts.of_leaves, torch.int64, like.device)]
    sizes, *facts = moved(context.plan.sizes_and_facts.to(like.dtype), like.device).t()
    values = dict(zip(program.coefficients, coefficients.to(like).t(), strict=False))
    values |= zip(program.facts, facts, strict=True)
    return sizes, values | context.totals | {"like": like}


def _next_singles(context: Context) -> dict[str, Tensor]:
    """Return the next value of each buffer that has one for a parameter, for all the leaves."""
    program = context.rule.program
    results = program.next_single.call(**_by_leaf(context)[1])
    return {
        slot: x.expand(len(context.plan.layouts))
        for slot, x in zip(program.next_single.outputs, results, strict=True)
    }
