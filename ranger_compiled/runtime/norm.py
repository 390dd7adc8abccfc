"""Sum the squares of all the live gradients, on all processes, for `max_grad_norm`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import Rule
from ranger_compiled.kernels.uploads import uploaded
from ranger_compiled.runtime import blocks, sharding
from ranger_compiled.runtime.plan import Batch
from ranger_compiled.runtime.tracker import Tracker

Groups = tuple[Any, ...]  # the process groups among which a parameter is split
_SMALL = 1 << 12  # elements, up to which a copy is quicker than ops of its own


def _is_sound(total: float) -> bool:
    """A CPU kernel sums in the working dtype, which may have overflowed or underflowed."""
    return 1e-25 < total < math.inf


def squares_on_host(rule: Rule, tracker: Tracker, grads: list[Tensor], cohorts: list[int]) -> float:
    """Return the sum as a number. Ops on tensors would add a third to a small model's step."""
    plan, total = tracker.plan, 0.0
    if plan.eager or tracker.staging or not plan.launches_in_c or any(plan.splits):
        return squares(rule, tracker, grads, cohorts).item()
    for batch in plan.batches:
        batch.point(tracker.addresses, cohorts)
        total += batch.kernel.squares_on_host(batch.table)
    return total if _is_sound(total) else squares(rule, tracker, grads, cohorts).item()


@torch.no_grad()
def squares(rule: Rule, tracker: Tracker, grads: list[Tensor], cohorts: list[int]) -> Tensor:
    """Return the sum, without waiting for it. Only `grads` are read."""
    plan, addresses, copies = tracker.plan, tracker.addresses, list[Tensor]()
    for i, how in tracker.staging.items():
        if "grad" in how.slots:
            if not copies:
                addresses = addresses | {"grad": list(addresses["grad"])}
            copies.append(how.copy(grads[i]))
            addresses["grad"][i] = copies[-1].data_ptr()

    parts: dict[Groups, list[Tensor]] = defaultdict(list)
    for batch in plan.batches:
        batch.point(addresses, cohorts)
        for groups, part in _by_kernel(batch):
            if batch.kernel.variant.target.runs_behind or _is_sound(part.item()):
                parts[groups].append(part)
            else:
                members = [batch.members[place] for place in batch.by_split[groups]]
                parts[groups] += _eagerly(rule, [grads[i] for i in members])
    for groups, members in plan.eager_by_split.items():
        parts[groups] += _eagerly(rule, [grads[i] for i in members])

    device = plan.layouts[0].variant.device
    # Ranks may sort their leaves into other batches, but must reduce in one order.
    totals = {x: _added(parts[x], device) for x in plan.splits}
    if any(totals):
        sharding.complete(sharding.Partial(x, "sum", groups) for groups, x in totals.items())
    return _added(list(totals.values()), device)


def _added(numbers: list[Tensor], device: torch.device) -> Tensor:
    if len(numbers) == 1 and numbers[0].device == device:
        return numbers[0]
    dtype = precision.widest_dtype(device)
    return torch.stack([x.to(dtype).to(device) for x in numbers]).sum()


def _by_kernel(batch: Batch) -> Iterator[tuple[Groups, Tensor]]:
    kernel, device = batch.kernel, batch.kernel.variant.device
    arguments = kernel.sweeps[0], batch.table, None, None
    if len(batch.by_split) == 1:
        yield next(iter(batch.by_split)), kernel.reduce_tiles(*arguments).sum()
        return
    (by_leaf,) = kernel.reduce(*arguments)
    for groups, places in batch.by_split.items():
        yield groups, by_leaf[uploaded(places, torch.int64, device)].sum()


def _eagerly(rule: Rule, grads: list[Tensor]) -> Iterator[Tensor]:
    small, large = defaultdict(list), []
    for grad in map(leaf.as_real, grads):
        if grad.numel() <= _SMALL:
            small[grad.device].append(grad.reshape(-1))
        else:
            large.append(grad)
    for grad in *large, *map(torch.cat, small.values()):
        for cut in blocks.cuts(grad):
            yield leaf.squares(rule, grad[cut])
