"""The function that Inductor compiles: one step of every row that a table lists.

A kernel takes no parameter as an argument. It takes all of the device's memory, as a tensor at
address 0, and looks up where each row is. So one call steps any number of tensors whose rows have
the same width, and nothing is copied to bring them together. There are three tables:

    tiles         (leaf, offset) for each run of `height` rows; the offset counts elements
    table         a column of cohorts, one of means, then one of addresses for each of SLOTS
    coefficients  a row for each cohort: the leaves that share a step count and options
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import lower

SLOTS = ("grad", *lower.STORED, "residual")
COLUMNS = ("cohort", "mean", *SLOTS)
ROW_LENGTH = len(lower.COEFFICIENTS) + 1
ALIGNMENT = 16  # elements in an aligned row's unit, and bytes in an aligned address's

# With "inline", the kernel sums each row itself, and centres those whose `mean` entry is not 0.
# Otherwise that entry is the address of the means: one for each `span` elements ("row"), or one
# for each element, repeating after `span` ("column", for a transposed parameter).
Means = Literal["inline", "row", "column"]


class Variant(NamedTuple):
    """All that a kernel is specialised to. No shape and no hyperparameter is part of it."""

    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # real, in the order of SLOTS; the residual may be absent
    means: Means = "inline"
    lanes: int = 1  # 2 where real and imaginary parts alternate
    aligned: bool = False  # lets Triton use wide loads
    blocks: tuple[tuple[str, int], ...] = ()  # Triton's launch configuration

    @property
    def slots(self) -> dict[str, torch.dtype]:
        return dict(zip(SLOTS, self.dtypes, strict=False))

    @property
    def working_dtype(self) -> torch.dtype:
        return precision.working_dtype(self.slots["param"])

    @property
    def unit(self) -> int:
        """What the `width` argument counts in, so that the compiler sees the alignment."""
        return ALIGNMENT if self.aligned else 1

    def __str__(self) -> str:
        dtypes = "/".join(str(x).removeprefix("torch.") for x in dict.fromkeys(self.dtypes))
        words = [str(self.device), dtypes, "complex" * (self.lanes > 1), f"{self.means} means"]
        words += ["aligned" * self.aligned, *(f"{name}={size}" for name, size in self.blocks)]
        return ", ".join(filter(None, words))


def _reader(dtype: torch.dtype) -> str:
    return f"read_{str(dtype).removeprefix('torch.')}"


def _memories(variant: Variant) -> dict[str, torch.dtype]:
    """Reads and writes take separate views of memory, or Inductor would copy between them."""
    readers = {_reader(dtype): dtype for dtype in (*variant.dtypes, variant.working_dtype)}
    writers = {f"write_{name}": dtype for name, dtype in variant.slots.items() if name != "grad"}
    return readers | writers


def _step_rows(
    variant: Variant,
    *,
    leaves: int,
    first: int,
    rows: int,
    height: int,
    width: int,
    span: int,
    **memory: Tensor,
) -> tuple[()]:
    from ranger_compiled.engine.primitives import load, store

    def look_up(name: str, index: Tensor) -> Tensor:
        return load(memory[name], index, 1)[:, 0]

    width *= variant.unit
    row = torch.arange(rows, device=variant.device)
    column = torch.arange(width, dtype=torch.int32, device=variant.device)
    tile = 2 * (first + row // height)
    owner = look_up("tiles", tile)
    offset = look_up("tiles", tile + 1) + row % height * width
    entry = {name: look_up("table", i * leaves + owner) for i, name in enumerate(COLUMNS)}
    cohort = entry["cohort"] * ROW_LENGTH
    coefficients = [load(memory["coefficients"], cohort + i, 1) for i in range(ROW_LENGTH)]

    def start(address: Tensor, dtype: torch.dtype) -> Tensor:
        grain = ALIGNMENT // dtype.itemsize if variant.aligned else 1
        grains = torch.div(
            address + offset * dtype.itemsize, grain * dtype.itemsize, rounding_mode="trunc"
        )
        return grains * grain

    # On a step that does not need a buffer, another of its dtype stands in: that is read twice
    # and written twice with one value, which costs no traffic. So one kernel serves every step.
    slots = variant.slots
    stand_ins = {}
    for name, index in lower.NEEDED_WHEN.items():
        other = next(x for x in SLOTS[1:] if x != name and slots[x] == slots[name])
        stand_ins[name] = (needed := coefficients[index] != 0), other
        entry[name] = torch.where(needed[:, 0], entry[name], entry[other])
    starts = {name: start(entry[name], dtype) for name, dtype in slots.items()}
    stored = {
        name: load(memory[_reader(dtype)], starts[name], width) for name, dtype in slots.items()
    }
    grad = stored.pop("grad")

    def by_lane(value: Callable[[int], Tensor]) -> Tensor:
        return value(0) if variant.lanes == 1 else torch.where(column % 2 == 0, value(0), value(1))

    def inline_mean(lane: int) -> Tensor:
        part = grad if variant.lanes == 1 else torch.where(column % 2 == lane, grad, 0)
        means = leaf.row_means(leaf.row_sums(part), width // variant.lanes)
        return torch.where(entry["mean"][:, None] != 0, means, 0)

    means = memory[_reader(variant.working_dtype)]
    base = torch.div(entry["mean"], means.element_size(), rounding_mode="trunc")
    if variant.means == "inline":
        mean = by_lane(inline_mean)
    elif variant.means == "row":
        mean = by_lane(lambda lane: load(means, base + offset // span * variant.lanes + lane, 1))
    else:
        mean = load(means, base + offset % span, width)

    position = (offset & 0xFFFF).int()[:, None] + column
    new = leaf.advance(lower.update, stored, grad, mean, coefficients, position)
    for name, (needed, other) in stand_ins.items():
        new[name] = torch.where(needed, new[name], new[other])
    for name, value in new.items():
        store(memory[f"write_{name}"], starts[name], value)
    return ()


class Kernel:
    """A compiled variant, with its FX `graph` and the `source` that Inductor generated."""

    def __init__(self, variant: Variant) -> None:
        from ranger_compiled.engine import inductor  # slow to import, and eager users never need it

        sizes = {
            "leaves": 64,
            "first": 32,
            "rows": 4096,
            "height": 8,
            "width": 1024 // variant.unit,
            "span": 2048,
        }
        tables = {"tiles": torch.int64, "table": torch.int64, "coefficients": variant.working_dtype}
        memories = _memories(variant)
        self.variant = variant
        self._memory = [torch.empty(0, dtype=x, device=variant.device) for x in memories.values()]
        self._call, self.graph, self.source = inductor.build(
            functools.partial(_step_rows, variant),
            sizes,
            tables | memories,
            variant.device,
            dict(variant.blocks),
        )

    def __call__(self, sizes: tuple[int, ...], tables: tuple[Any, ...]) -> None:
        """Run on (leaves, first tile, rows, height, width in units, span) and the three tables."""
        self._call([*sizes, *tables, *self._memory])
