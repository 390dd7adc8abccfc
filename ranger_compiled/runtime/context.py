"""What a leaf's lowered functions read during one step, beside the leaf's own tensors."""

from array import array
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf
from ranger_compiled.ir import Rule
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.kernels import table
from ranger_compiled.runtime.cohorts import Cohorts
from ranger_compiled.runtime.memory import Columns
from ranger_compiled.runtime.plan import Plan


def foldable(numbers: Iterable[float]) -> tuple[int | None, ...]:
    """Keep the numbers that make terms and branches vanish."""
    return tuple([int(x) if x == 0 or x == 1 else None for x in numbers])


class Context:
    """The sweeps fill in `totals`, with an entry for each leaf, and `row_results`, by leaf."""

    def __init__(self, rule: Rule, plan: Plan, columns: Columns, cohorts: Cohorts) -> None:
        self.rule, self.plan, self.columns, self.cohorts = rule, plan, columns, cohorts
        self.totals: dict[str, Tensor] = {}
        self.row_results: dict[int, leaf.Values] = {i: {} for i in plan.given}
        self._by_cohort: dict[Any, tuple[tuple[int | None, ...] | None, leaf.Values]] = {}

    def tensors(self, i: int) -> dict[str, Tensor]:
        """Return the real tensors of leaf `i`. A usual step has only those that it touches."""
        slots = [slot for slot, _ in self.plan.layouts[i].variant.dtypes if slot in self.columns]
        return {slot: leaf.as_real(self.columns[slot][i]) for slot in slots}

    def _coefficients(self, i: int) -> tuple[tuple[int | None, ...] | None, leaf.Values]:
        """Return those that can be folded, unless they are on a device, and all of them by name."""
        variant, cohort = self.plan.layouts[i].variant, self.cohorts.of_leaves[i]
        if (key := (cohort, variant.device, variant.dtypes[1])) not in self._by_cohort:
            like = torch.empty(0, dtype=variant.working_dtype, device=variant.device)
            row, known = self.cohorts.coefficients[cohort], None
            if isinstance(row, Tensor):
                row = row.to(like)
            else:  # rounded as for a kernel, since ATen refuses a number that its dtype cannot hold
                row = array(variant.typecode, row)
                known = foldable(row[: len(self.rule.program.coefficients)])
            values = dict(zip(table.coefficient_names(self.rule), row, strict=True))
            self._by_cohort[key] = known, values | {"like": like}
        return self._by_cohort[key]

    def of(self, i: int, fold_facts: bool = True) -> tuple[tuple[Sweep, ...], leaf.Values]:
        """Return the eager sweeps for leaf `i`, and their values but for the row values."""
        program, layout = self.rule.program, self.plan.layouts[i]
        known, values = self._coefficients(i)
        like, facts = values["like"], layout.facts
        if known is None:
            sweeps, facts = program.sweeps, tuple(like.new_full((), x) for x in facts)
        else:
            sweeps = program.eager(
                known + (foldable(facts) if fold_facts else (None,) * len(facts))
            )
        values = values | dict(zip(program.facts, facts, strict=True))
        for name, column in self.totals.items():
            values[name] = column[i].to(like)
        if not layout.by_rows and any([sweep.row_sweeps for sweep in sweeps]):
            values |= leaf.unused_rows(self.rule, like)
        values.update(self.row_results.get(i, ()))
        return sweeps, values
