"""Follow each leaf's tensors from step to step, at a cost that follows what has changed.

A step passes every tensor that it uses through a guard, and reads its address afresh. Only a leaf
that fails its guard is described again, and only a tensor that has moved is checked again.
The loops over all live leaves are written with `map`, which is several times quicker than `for`.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from itertools import compress, count, repeat
from typing import Any

from torch import Tensor

from ranger_compiled import private
from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import Rule
from ranger_compiled.kernels.variant import ALIGNMENT
from ranger_compiled.runtime import memory
from ranger_compiled.runtime.catalogue import Catalogue, Description
from ranger_compiled.runtime.live import Live
from ranger_compiled.runtime.memory import Columns
from ranger_compiled.runtime.plan import Plan


class Tracker:
    """It holds no tensor of the user's. After `follow`, its public attributes are current."""

    def __init__(self, rule: Rule, compile: bool | None) -> None:
        self._rule, self._catalogue = rule, Catalogue(rule, compile)
        self._rare_slots = [x for x in rule.buffers if x not in rule.program.usual_slots]
        # By position, for every parameter that has been live.
        self._described: dict[int, Description] = {}
        self._checked: dict[str, dict[int, int]] = defaultdict(dict)  # addresses, for each slot
        # For the leaves that are live.
        self._key: Any = None
        self._leaves: list[Description] = []
        self._has_residual = self._is_aligned = False
        self._address: Callable[[Tensor], int] = Tensor.data_ptr  # quicker than `memory.address`
        self._leaf_guards: dict[str, list[Any]] = {}
        self._column_guards: dict[str, Any] = {}
        self.plan = Plan(rule, [], set())
        self.addresses: dict[str, list[int]] = {}  # a list is replaced, and never edited
        self.staging: dict[int, Any] = {}
        # For the step under way.
        self.is_new = self._needs_plan = True
        self._before_fitting: list[tuple[State, State]] = []

    def follow(self, live: Live, usual: bool) -> Columns:
        """Return the tensors that this step uses, or raise with nothing changed."""
        key = live.positions, live.groups, [x.static for x in live.options], live.placements
        self.is_new, self._key = key != self._key, None
        columns: Columns = {}
        try:
            if self.is_new:
                self._line_up(live)
            moved = self._follow(live, self._rule.program.usual_slots, columns)
            if self._has_residual:
                moved += self._follow(live, ["residual"], columns)
            if moved or self.is_new or not usual:
                moved += self._follow(live, self._rare_slots, columns)
            if moved or self.is_new:
                memory.check_apart(columns, self.addresses, live.label)
            if self._needs_plan or "param" in moved:
                self._update_plan()
        except BaseException:
            for state, old in reversed(self._before_fitting):  # fitting may have rounded a buffer
                state.clear()
                state.update(old)
            raise
        finally:
            self._before_fitting.clear()
        self._key = key
        return columns

    def _line_up(self, live: Live) -> None:
        """Start on another set of live leaves, with what is known of each."""
        self._leaves = list(map(self._described.get, live.positions))  # type: ignore[arg-type]
        self._leaf_guards, self._column_guards, self.addresses = {}, {}, {}
        self._needs_plan = True
        placements = live.placements or repeat(None)
        for i, (known, group, placement) in enumerate(
            zip(self._leaves, live.groups, placements, strict=False)
        ):
            if known is None or known.assumed != (live.options[group].static, placement):
                self._describe(live, i)
        distinct = set(self._leaves)
        self._has_residual = any(x.has_residual for x in distinct)
        self._is_aligned = any(x.layout.variant.aligned for x in distinct)
        self.staging = {i: x.staging for i, x in enumerate(self._leaves) if x.staging}

    def _describe(self, live: Live, i: int) -> None:
        old, (new, fitted) = self._leaves[i], self._catalogue.describe(live, i)
        self._leaves[i] = self._described[live.positions[i]] = new
        self._needs_plan = self._needs_plan or new.layout != old.layout
        self._has_residual |= new.has_residual
        self._is_aligned |= new.layout.variant.aligned
        if live.params[i].is_mps:
            self._address = memory.address
        for slot, guards in self._leaf_guards.items():
            guards[i] = new.guards[slot]
        self.staging.pop(i, None)
        if new.staging:
            self.staging[i] = new.staging
        if fitted is not None:
            state = live.states[i]
            self._before_fitting.append((state, dict(state)))
            state.pop("residual", None)
            state.update(fitted)
        for slot in list(self._column_guards):  # each holds only if the old description did
            if not private.passes(old.guards[slot], live.tensors(i, [slot])[slot]):
                del self._column_guards[slot]

    def _follow(self, live: Live, slots: Any, columns: Columns) -> list[str]:
        """Add `slots` to `columns`. Return those in which a tensor has moved."""
        moved = []
        for slot in slots:
            column = live.column(slot)
            guard = self._column_guards.get(slot)
            if guard is None or not guard.check(*column):
                column = self._guard_each(live, slot, column)
            columns[slot], now = column, list(map(self._address, column))
            if slot == "grad":  # most are new at each step, so they get a quicker check
                if suspects := memory.may_be_freed(column, now):
                    memory.check_not_freed(slot, column, suspects, live.label)
            elif now == self.addresses.get(slot):
                continue
            elif self._check_moves(live, slot, column, now):
                moved.append(slot)
            self.addresses[slot] = now
            if self._is_aligned:
                self._check_alignment(live, slot, now)
        return moved

    def _guard_each(self, live: Live, slot: str, column: list[Tensor]) -> list[Tensor]:
        """Describe again the leaves that fail. If a column stays the same, guard it whole."""
        if slot not in self._leaf_guards:
            self._leaf_guards[slot] = [x.guards[slot] for x in self._leaves]
        passed = list(map(private.passes, self._leaf_guards[slot], column))
        if not all(passed):
            for i in compress(count(), map(operator.not_, passed)):
                self._describe(live, i)
            return live.column(slot)
        if not self.is_new:  # one call is quicker than many, and a shared guard stays in the cache
            alike = (guard for guard in self._column_guards.values() if guard.check(*column))
            self._column_guards[slot] = next(alike, None) or private.guard(*column)
        return column

    def _check_moves(self, live: Live, slot: str, column: list[Tensor], now: list[int]) -> bool:
        checked = self._checked[slot]
        before = self.addresses.get(slot) or map(checked.get, live.positions)
        changed = list(compress(count(), map(operator.ne, now, before)))
        memory.check_not_freed(slot, column, changed, live.label)
        checked.update({live.positions[i]: now[i] for i in changed})
        return bool(changed)

    def _check_alignment(self, live: Live, slot: str, now: list[int]) -> None:
        for i in compress(count(), map(operator.mod, now, repeat(ALIGNMENT))):
            if self._leaves[i].layout.variant.aligned and slot not in self._rule.program.single:
                self._describe(live, i)

    def _update_plan(self) -> None:
        layouts = [x.layout for x in self._leaves]
        tied = memory.overlapping(self.addresses["param"], [x.extent for x in layouts])
        if self._needs_plan or tied != self.plan.tied:
            self.plan, self._needs_plan = Plan(self._rule, layouts, tied), False
