"""Work out a step's coefficients, once for each cohort: the leaves of one count and one group."""

import functools
import itertools
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import schedule
from ranger_compiled.ir import Rule
from ranger_compiled.kernels.uploads import uploaded
from ranger_compiled.options import Options

Key = tuple[int, int]  # a cohort's count before the step, and its group


@dataclass(slots=True)
class Cohorts:
    keys: list[Key]
    of_leaves: list[int]
    coefficients: Any  # a row for each cohort: tuples, or a tensor if an option is on a device
    usual: bool  # every leaf is known to take a usual step
    converted: dict[Any, Tensor] = field(default_factory=dict)  # by device and dtype

    def clip(self, numbers: list[float]) -> None:
        """Fill in the coefficients that the gradients' norm decides."""
        place = schedule.CLIPPING
        if isinstance(rows := self.coefficients, Tensor):
            rows[:, place] = uploaded(numbers, rows.dtype, rows.device)
        else:
            self.coefficients = [(*x[: place.start], *numbers, *x[place.stop :]) for x in rows]

    def packed(self, typecode: str, device: torch.device) -> array | Tensor:
        """Return the coefficients as a kernel takes them."""
        if isinstance(self.coefficients, Tensor):
            key = device, torch.float64 if typecode == "d" else torch.float32
            if key not in self.converted:
                self.converted[key] = self.coefficients.to(*key)
            return self.converted[key]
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
        device = None
        for one in options:
            device = device or one.device
        if not device and groups[0] == groups[-1] and counts.count(counts[0]) == len(counts):
            row = schedule.coefficients(self._rule, counts[0] + 1, options[groups[0]])
            usual = not any(map(row.__getitem__, self._rare))
            return Cohorts([(counts[0], groups[0])], [0] * len(counts), [row], usual)
        numbers: dict[Key, int] = defaultdict(itertools.count().__next__)
        of_leaves = list(map(numbers.__getitem__, zip(counts, groups, strict=True)))
        keys = list(numbers)
        if device:
            t = uploaded([count + 1 for count, _ in keys], torch.int64, device)
            on_device = self._on_device(t, [group for _, group in keys], options)
            return Cohorts(keys, of_leaves, on_device, usual=False)
        rows = [self._coefficients(count + 1, options[group]) for count, group in keys]
        return Cohorts(keys, of_leaves, rows, not any(row[i] for i in self._rare for row in rows))

    @torch.no_grad()
    def _on_device(self, t: Tensor, groups: list[int], options: list[Options]) -> Tensor:
        """Return the coefficients of the steps `t`, without waiting for their device."""
        runs = Counter(groups)
        rows = [
            schedule.tensor_coefficients(self._rule, part, options[group])
            for group, part in zip(runs, t.split(list(runs.values())), strict=True)
        ]
        return torch.cat(rows)
