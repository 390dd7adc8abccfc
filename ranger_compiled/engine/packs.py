"""Copy small tensors into flat buffers, so that each eager op serves many of them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.plan import Leaf
from ranger_compiled.functional import leaf

Columns = Mapping[str, list[Tensor]]  # each slot's tensors, by leaf

_FEWEST = 3  # tensors that repay the copying


def _limits(param: Tensor) -> tuple[int, int]:
    """Return the most elements in a tensor that is worth packing, and in a pack."""
    return (1 << 14, 1 << 17) if param.is_cpu else (1 << 17, 1 << 20)


class Pack:
    """Some leaves, laid out in `scratch`. `widths` has each one's row width, or 0 without GC."""

    def __init__(
        self, widths: dict[int, int], params: list[Tensor], scratch: dict[str, Tensor]
    ) -> None:
        self.members = [*widths]
        params = [params[i] for i in widths]
        sizes = [*map(Tensor.numel, params)]
        self._flat = {name: x[: sum(sizes)] for name, x in scratch.items()}
        self._mean = self._flat.pop("mean")
        self._views = {
            name: [*map(Tensor.view_as, x.split_with_sizes(sizes), params)]
            for name, x in self._flat.items()
        }
        self._rows, start = [], 0  # the gradients and their means, for each run of one width
        for width, run in groupby(zip(widths.values(), sizes, strict=True), lambda pair: pair[0]):
            at = slice(start, start := start + sum(size for _, size in run))
            if width:
                pair = self._flat["grad"][at], self._mean[at]
                self._rows.append([x.unflatten(0, (-1, width)) for x in pair])

    def apply(self, step: Callable[..., None], columns: Columns, unused: Collection[str]) -> None:
        """Call `step(tensors, mean)` on flat copies, and copy its results back."""
        flat = {name: x for name, x in self._flat.items() if name not in unused}
        ours = [x for name in flat for x in self._views[name]]
        theirs = [columns[name][i] for name in flat for i in self.members]
        torch._foreach_copy_(ours, theirs)
        if self._rows:
            self._mean.zero_()
        for grad, mean in self._rows:
            mean.copy_(leaf.means_of(grad))
        step(flat, self._mean if self._rows else None)
        grads = len(self.members)  # they come first, and are never written
        torch._foreach_copy_(theirs[grads:], ours[grads:])


class Packer:
    """Sorts leaves into packs. Those of one kind share their buffers."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self._leaves = leaves
        self._scratch: dict[Any, dict[str, Tensor]] = {}

    def packs(self, columns: Columns, cohorts: Mapping[int, int]) -> Iterator[Pack]:
        """Pack what is worth packing of the leaves in `cohorts`. A pack has one cohort."""
        params = columns["param"]
        batches: dict[Any, dict[int, int]] = {}
        filled: Counter[Any] = Counter()
        for width, i in sorted((self._leaves[i].rows.width, i) for i in cohorts):
            if kind := self._kind(i, params[i]):
                filled[kind, cohorts[i]] += params[i].numel()
                number = filled[kind, cohorts[i]] // _limits(params[i])[1]
                batches.setdefault((kind, cohorts[i], number), {})[i] = width
        for (kind, _, _), widths in batches.items():
            if len(widths) >= _FEWEST:
                if kind not in self._scratch:
                    self._scratch[kind] = self._buffers(columns, next(iter(widths)))
                yield Pack(widths, params, self._scratch[kind])

    def _kind(self, i: int, param: Tensor) -> Any:
        """Return what the members of a pack have in common, or None if a leaf is never packed."""
        one = self._leaves[i]
        if one.alone or one.rows.groups or not 0 < param.numel() <= _limits(param)[0]:
            return None
        return *one.layout.variant[:2], param.is_complex()

    def _buffers(self, columns: Columns, i: int) -> dict[str, Tensor]:
        """Return buffers that hold any pack of leaf `i`'s kind."""
        params = columns["param"]
        kind = self._kind(i, params[i])
        total = sum(x.numel() for j, x in enumerate(params) if self._kind(j, x) == kind)
        size = min(total, sum(_limits(params[i])))
        slots = self._leaves[i].layout.variant.slots
        buffers = {name: columns[name][i].new_empty(size) for name in slots}
        wide = torch.promote_types(buffers["param"].dtype, torch.float32)
        return buffers | {"mean": leaf.as_real(buffers["param"].new_empty(size, dtype=wide))}
