"""The same sweeps without a compiler. Large tensors are cut into blocks, and small ones packed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import Rule
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.runtime import blocks, restart
from ranger_compiled.runtime.context import Context
from ranger_compiled.runtime.packs import Packs


def _blocks(
    context: Context, i: int, index: int
) -> Iterator[tuple[Sweep, leaf.Tensors, leaf.Values]]:
    """Yield what sweep number `index` needs, for each block of whole rows of leaf `i`."""
    (sweeps, values), tensors = context.of(i), context.tensors(i)
    param = context.columns["param"][i]
    parts = [(tensors, values)]
    if len(cuts := blocks.cuts(param)) > 1:
        by_row = context.row_results.get(i, {}) if param.ndim > 1 else {}
        parts = [
            (
                {slot: x[cut] for slot, x in tensors.items()},
                values | {name: x[cut] for name, x in by_row.items()},
            )
            for cut in cuts
        ]
    for tensors, values in parts:
        rows = leaf.measured(context.rule, sweeps[index], tensors, values, param.ndim)
        yield sweeps[index], tensors, values | rows


def reduce(context: Context, i: int, index: int) -> list[Tensor]:
    """Return the reductions of sweep number `index`, over this process's part of leaf `i`."""
    totals: list[Tensor] = []
    for sweep, tensors, values in _blocks(context, i, index):
        results = leaf.reduced(context.rule, sweep, tensors, values, tensors["grad"].ndim)
        totals = [
            leaf.COMBINE[operation](totals[j], results[name]) if totals else results[name]
            for j, (name, _, operation) in enumerate(sweep.reductions)
        ]
    return totals


def _update(rule: Rule, sweep: Sweep, tensors: leaf.Tensors, values: leaf.Values) -> list[str]:
    """Update `tensors` in place, and return the slots that changed."""
    if "residual" in tensors:
        return _update_16_bits(rule, sweep, dict(tensors), values)
    new = leaf.advanced(rule, sweep, tensors, values)
    pending = {slot: x for slot, x in new.items() if x is not tensors[slot]}
    for slot, x in pending.items():
        if any(x is tensors[other] for other in pending):  # it is about to be overwritten
            pending[slot] = x.clone()
    for slot, x in pending.items():
        tensors[slot].copy_(x)
    return list(new)


def _update_16_bits(
    rule: Rule, sweep: Sweep, tensors: dict[str, Tensor], values: leaf.Values
) -> list[str]:
    """Do as `precision.join` and `split` would, in a quarter of the ops: here a cast does round."""
    param, residual = tensors["param"], tensors.pop("residual")
    wide = param.float().add_(residual)
    if not param.is_cpu or not torch.equal(wide.to(param.dtype), param):
        wide = precision.join(param, residual)  # some weights may have been overwritten
    changed = _update(rule, sweep, tensors | {"param": wide}, values)
    wide = precision.saturated(wide, param.dtype)
    torch.sub(wide, param.copy_(wide), out=residual).nan_to_num_(0, 0, 0)
    return [*changed, "residual"]


def update(context: Context) -> None:
    """Update the leaves that have no kernel."""
    plan = context.plan
    if plan.packs is None or plan.packs.cohorts != context.cohorts.of_leaves:
        plan.packs = Packs(context)
    params = context.columns["param"]
    for pack in plan.packs.packs:
        sweep, tensors, values = pack.gather(context)
        if restart.is_suspect(tensors, values):
            for i, views in pack.views():
                restart.restart(views, values, params[i].ndim)
        pack.write_back(context, _update(context.rule, sweep, tensors, values))
    for i in plan.packs.rest:
        if not context.cohorts.usual:
            restart.restart(context.tensors(i), context.of(i)[1], params[i].ndim)
        for block in _blocks(context, i, -1):
            _update(context.rule, *block)
