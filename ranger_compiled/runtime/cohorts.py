"""Work out a step's coefficients, once for each cohort: the leaves of one count and one group."""

import functools
import itertools
from array import array
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import schedule
from ranger_compiled.ir import Rule
from ranger_compiled.options import Options


@dataclass(slots=True)
class Cohorts:
    of_leaves: list[int]
    coefficients: Any  # a row for each cohort: tuples, or a tensor if an option is on a device
    usual: bool  # every leaf is known to take a usual step

    def packed(self, typecode: str, device: torch.device) -> array | Tensor:
        """Return the coefficients as a kernel takes them."""
        if isinstance(self.coefficients, Tensor):
            return self.coefficients.to(device, torch.float64 if typecode == "d" else torch.float32)
        if len(self.coefficients) == 1:
            return array(typecode, self.coefficients[0])
        return array(typecode, list(itertools.chain.from_iterable(self.coefficients)))


class Scheduler:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        # Groups are often alike, and leaves that have fallen behind repeat what others did lately.
        self._coefficients = functools.lru_cache(1024)(
            functools.partial(schedule.coefficients, rule)
        )
        self._rare = [rule.program.coefficients.index(name) for name in rule.program.rare]

    def cohorts(self, counts: list[int], groups: list[int], options: list[Options]) -> Cohorts:
        """Return the cohorts for the step that follows `counts`. `groups` must ascend."""
        for one in options:
            if one.device is not None:
                return self._on_device(counts, groups, options, one.device)
        if groups[0] == groups[-1] and counts.count(counts[0]) == len(counts):
            row = schedule.coefficients(self._rule, counts[0] + 1, options[groups[0]])
            return Cohorts([0] * len(counts), [row], not any(map(row.__getitem__, self._rare)))
        numbers: dict[tuple[int, int], int] = defaultdict(itertools.count().__next__)
        of_leaves = list(map(numbers.__getitem__, zip(counts, groups, strict=True)))
        rows = [self._coefficients(count + 1, options[group]) for count, group in numbers]
        return Cohorts(of_leaves, rows, not any(row[i] for i in self._rare for row in rows))

    @torch.no_grad()
    def _on_device(
        self, counts: list[int], groups: list[int], options: list[Options], device: torch.device
    ) -> Cohorts:
        """Each leaf is its own cohort, and nothing waits for the device."""
        t = torch.tensor(counts, device="cpu", pin_memory=device.type == "cuda")
        t = t.to(device, non_blocking=device.type == "cuda") + 1
        runs = {group: len(list(members)) for group, members in itertools.groupby(groups)}
        rows = [
            schedule.tensor_coefficients(self._rule, part, options[group])
            for group, part in zip(runs, t.split(list(runs.values())), strict=True)
        ]
        return Cohorts(list(range(len(counts))), torch.cat(rows), usual=False)
