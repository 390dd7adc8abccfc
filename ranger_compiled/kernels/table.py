"""The table that tells a kernel where its leaves are. No tensor is an argument of a kernel.

It has a column for each of `columns(variant)` and an entry in it for each leaf, and one more.
"""

import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from ranger_compiled.functional import schedule
from ranger_compiled.ir import Rule, reach
from ranger_compiled.kernels.variant import Variant

FIXED_COLUMNS = "first_tile", "first_work", "size", "width", "span", "rows", "cohort", "given"


class Geometry(NamedTuple):
    """How a leaf's memory is cut into tiles, which are numbered through all of a table's leaves."""

    size: int  # in real elements
    width: int  # elements in a whole row, or in a run
    span: int  # elements in a tile: some whole rows, or part of a run
    rows: int  # how many the parameter has here
    tiles: int
    work: int


def geometry(variant: Variant, size: int, width: int, rows: int) -> Geometry:
    span, runs = variant.target.span(variant, width), -(-size // width)
    tiles = -(-size // span) if variant.rows == "whole" else runs * -(-width // span)
    return Geometry(
        size, width, span, rows, tiles, variant.target.work(variant, size, width, tiles)
    )


def columns(variant: Variant) -> dict[str, int]:
    """Number the columns. `given` and the slots hold addresses, and the facts hold float64."""
    own = *pointers(variant).values(), *variant.rule.program.facts
    names = *FIXED_COLUMNS, *(f"{name}_ptr" for name in own)
    return {name: i for i, name in enumerate(names)}


def coefficient_names(rule: Rule) -> tuple[str, ...]:
    """Name the numbers in a cohort's row of coefficients."""
    return *schedule.coefficient_names(rule), *(() if reach.obstacle(rule) else reach.LIMITS)


def pointers(variant: Variant) -> dict[str, str]:
    """Return the name that each slot has in generated code: its symbol's."""
    return {slot: variant.rule.program.symbols.get(slot, slot) for slot in variant.slots}


def given_place(variant: Variant, index: int) -> str:
    """Return where a tile finds a row value, past `given`, as an expression of C++ and Python."""
    if variant.rows == "columns":
        return f"({index} * width + column)"
    return f"({index} * rows + run % rows){' * 2' if variant.rows == 'pairs' else ''}"


class Table:
    """`numbers` is the table itself. The caller writes the columns that change between steps."""

    def __init__(
        self,
        numbered: dict[str, int],
        geometries: Sequence[Geometry],
        facts: Sequence[Sequence[float]],
    ) -> None:
        self.leaves, self._columns = len(geometries), numbered
        self.numbers = array("q", bytes(8 * (self.leaves + 1) * len(numbered)))
        self._pack = struct.Struct(f"{self.leaves}Q").pack_into

        *fixed, tiles, work = zip(*geometries, strict=True)
        for name, column in zip(Geometry._fields, fixed, strict=False):
            self.write(name, column)
        self.write("first_tile", accumulate(tiles), start=1)
        self.write("first_work", accumulate(work), start=1)
        self.tiles, self.work = self.numbers[self.leaves], self.numbers[2 * self.leaves + 1]
        for i, column in enumerate(zip(*facts, strict=True), len(numbered) - len(facts[0])):
            struct.pack_into(f"{self.leaves}d", self.numbers, 8 * i * (self.leaves + 1), *column)

    def write(self, column: str, entries: Iterable[int], start: int = 0) -> None:
        self._pack(self.numbers, 8 * (self._columns[column] * (self.leaves + 1) + start), *entries)
