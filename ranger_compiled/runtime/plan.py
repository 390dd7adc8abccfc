"""Sort the live leaves into batches, each of which one kernel takes in one call."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.ir import Rule
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.table import Table
from ranger_compiled.runtime.layout import Layout


def _by_split(numbered: Iterable[tuple[int, Layout]]) -> dict[Any, list[int]]:
    """Sort the numbers of layouts by the process groups among which the parameter is split."""
    result = defaultdict(list)
    for number, layout in numbered:
        result[layout.split.param].append(number)
    return result


class Batch:
    """The `members` that share a kernel, and their table."""

    def __init__(self, kernel: Kernel, members: list[int], layouts: list[Layout]) -> None:
        self.kernel, self.members = kernel, members
        self.is_all = len(members) == len(layouts)
        own = self._layouts = self.pick(layouts)
        self.table = Table(kernel.columns, [x.geometry for x in own], [x.facts for x in own])
        self._written: dict[str, list[int]] = {}

    @functools.cached_property
    def by_split(self) -> dict[Any, list[int]]:
        return _by_split(enumerate(self._layouts))

    def pick(self, column: list[Any]) -> list[Any]:
        return column if self.is_all else list(map(column.__getitem__, self.members))

    def point(self, addresses: Mapping[str, list[int]], cohorts: list[int]) -> None:
        """Bring the table up to date. A list that is the same object as before has not changed."""
        for slot, column in self.kernel.slot_columns.items():
            if (now := addresses[slot]) is not self._written.get(slot):
                self.table.write(column, self.pick(now))
                self._written[slot] = now
        if cohorts != self._written.get("step"):
            self.table.write("cohort", self.pick(cohorts))
            self._written["step"] = cohorts


class Plan:
    """It lasts for as long as the same leaves are live, with the same layouts and the same ties."""

    def __init__(self, rule: Rule, layouts: list[Layout], tied: set[int]) -> None:
        self.layouts, self.tied = layouts, tied
        kernels = [x.kernel for x in layouts]
        for i in tied:
            kernels[i] = None

        def members(kernel: Kernel | None) -> list[int]:
            return list(compress(range(len(layouts)), map(operator.is_, kernels, repeat(kernel))))

        self.batches = [Batch(x, members(x), layouts) for x in dict.fromkeys(kernels) if x]
        self.eager = members(None)
        # The leaves whose rows are reduced ahead of the sweep that needs them.
        given = [i for i in self.eager if layouts[i].variant.rows != "whole"]
        given += [i for x in self.batches if x.kernel.variant.rows != "whole" for i in x.members]
        self.given = sorted(given)
        # The leaves whose kernel cannot tell one row from the next, to restart Lookahead in it.
        self.scattered = [i for i, x in enumerate(layouts) if x.is_scattered and kernels[i]]
        self.is_direct = not (self.eager or self.given or rule.program.totals)
        self.launches_in_c = all(x.kernel.variant.target.launches_in_c for x in self.batches)
        self.packs: Any = None  # the eager path's, for the cohorts that it last met

    @functools.cached_property
    def sizes_and_facts(self) -> Tensor:
        """A row for each leaf, on the host. The size is of this process's part."""
        rows = [(x.geometry.size, *x.facts) for x in self.layouts]
        return torch.tensor(rows, dtype=torch.float64, device="cpu")

    @functools.cached_property
    def splits(self) -> list[Any]:
        return list(dict.fromkeys([x.split.param for x in self.layouts]))

    @functools.cached_property
    def eager_by_split(self) -> dict[Any, list[int]]:
        return _by_split((i, self.layouts[i]) for i in self.eager)

    @functools.cached_property
    def devices(self) -> set[Any]:
        return {x.kernel.variant.device for x in self.batches}

    @functools.cached_property
    def runs_behind(self) -> bool:
        """Whether every leaf has a kernel on a GPU."""
        return not self.eager and all(x.kernel.variant.target.runs_behind for x in self.batches)
