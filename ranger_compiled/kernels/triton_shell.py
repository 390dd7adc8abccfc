"""The Triton around Inductor's: each program finds its tile, and calls Inductor's code on it.

That code is for one row. Given a tensor of addresses in place of one, it serves several at once.
"""

import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch

from ranger_compiled.functional.precision import NOISE_PERIOD
from ranger_compiled.ir import clipping
from ranger_compiled.kernels import table
from ranger_compiled.kernels.routines import Routines
from ranger_compiled.kernels.variant import ALIGNMENT, Variant

if TYPE_CHECKING:
    from ranger_compiled.kernels.inductor import Loops

BLOCK = 1024  # the elements that a program's threads take at once
UNIT = 8  # the elements of 16 bits in one wide load
_HEIGHTS = {128: 32, 1024: 4}  # the rows in a tile, up to each width. A wider row is alone

# Inductor's code takes axis 0 of the grid for its own, so the tiles lie along the other two.
_SWEEP = """

@triton.jit(do_not_specialize=["leaves", "tiles"])
def {name}_tiles(
    leaves, tiles, table, coefficients, totals, partials, noise, scratch, USUAL: tl.constexpr
):
    index = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if index < tiles:
        leaf, high = leaves * 0, leaves
        while high - leaf > 1:
            middle = (leaf + high) // 2
            is_before = tl.load(table + middle) <= index
            leaf, high = tl.where(is_before, middle, leaf), tl.where(is_before, high, middle)
        entry, step = table + leaf, leaves + 1
        work = tl.load(table + step + leaves)
{body}
"""
_FIND_WHOLE_ROWS = """\
start = (index - first_tile) * span
n = tl.minimum(span, size - start).to(tl.int32)
place = first_work + (index - first_tile) * (span.to(tl.int32) // width.to(tl.int32))
width = width.to(tl.int32)"""
_FIND_PART_OF_A_RUN = """\
parts = tl.cdiv(width, span)
run, column = (index - first_tile) // parts, (index - first_tile) % parts * span
start, place = run * width + column, index
n = tl.minimum(span, width - column).to(tl.int32)"""
# Nearly always, the one test of the whole tile finds nothing.
_RESTART = """\
if tl.load(reach_steps_ptr) != 0:
    {judge_tile}
    tl.debug_barrier()
    if tl.load(is_far_ptr) != 0:
        row = tl.minimum(size // rows, n).to(tl.int32)
        for at in range(0, n, row):
            end = tl.minimum(at + row, n)
            tl.debug_barrier()
            {judge_row}
            tl.debug_barrier()
            if tl.load(is_far_ptr) != 0:
                for piece in range(at, end, {block}):
                    {restart}
    tl.debug_barrier()"""


def height(width: int) -> int:
    """Return how many whole rows a tile has room for."""
    return next((rows for widest, rows in _HEIGHTS.items() if width <= widest), 1)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def function(loops: "Loops") -> str:
    sizes = [f"{x}: tl.constexpr" if x.isupper() else x for x in loops.sizes]
    signature = ",\n".join([*loops.arrays, *sizes])
    body = textwrap.indent(loops.body, "    ")
    return f"\n\n@triton.jit\ndef {loops.name}(\n{textwrap.indent(signature, '    ')}\n):\n{body}\n"


def call(
    loops: "Loops",
    offsets: Mapping[str, str] | None = None,
    n: str = "n",
    blocks: Mapping[str, int] | None = None,
) -> str:
    """Call `loops` on `n` elements, with `offsets` added to the addresses of some arrays."""
    offsets, blocks = offsets or {}, blocks or {}
    names = [x if x.endswith("_tmp") else x.rpartition("_")[0] for x in loops.arrays]
    arrays = [f"{x}_ptr + {offsets[x]}" if x in offsets else f"{x}_ptr" for x in names]
    sizes = [n if x == "n" else str(blocks.get(name, x)) for name, x in loops.sizes.items()]
    return f"{loops.name}({', '.join([*arrays, *sizes])})"


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _places(variant: Variant, parts: Routines, scratch: dict[str, torch.dtype]) -> dict[str, str]:
    """Return the address of each array that a routine may take, for the start of the tile."""
    program, columns = variant.rule.program, table.columns(variant)

    def pointer(column: str, dtype: torch.dtype, offset: str, wide: bool) -> str:
        place = f"tl.load(entry + {columns[column]} * step).to(tl.pointer_type({_type(dtype)}))"
        place += f" + {offset}"
        return f"tl.multiple_of({place}, {ALIGNMENT})" if wide and variant.aligned else place

    places = {}
    for slot, name in table.pointers(variant).items():
        places[name] = pointer(f"{name}_ptr", variant.slots[slot], "start", wide=True)
    coefficients = table.coefficient_names(variant.rule)
    for i, name in enumerate(coefficients):
        places[name] = f"coefficients + {len(coefficients)} * cohort + {i}"
    places["noise"] = f"noise + (start + tl.load(noise_key_ptr).to(tl.int64)) % {NOISE_PERIOD}"
    for name in program.facts:
        place = f"entry + {columns[name + '_ptr']} * step"
        places[name] = f"({place}).to(tl.pointer_type(tl.float64))"
    places |= {name: f"totals + {i} * leaves + leaf" for i, name in enumerate(program.totals)}
    for i, reduced in enumerate(parts.sweep.reductions):
        places[reduced.name] = f"partials + {i} * tiles + index"
    for i, name in enumerate(parts.sweep.rows.outputs):
        offset = table.given_place(variant, i)
        places[name] = pointer("given", variant.working_dtype, offset, variant.rows == "columns")
    for i, (name, dtype) in enumerate(scratch.items()):
        place = f"scratch + {i} * work + place"
        places[name] = f"({place}).to(tl.pointer_type({_type(dtype)}))"
    return places


def _measure(variant: Variant, loops: "Loops") -> list[str]:
    """Measure all the rows of a tile at once. Beyond the last whole one, that one is repeated."""
    lines = ["last = tl.maximum(n // width, 1) - 1"]
    tests = [f"{'elif' if i else 'if'} width <= {x}:" for i, x in enumerate(_HEIGHTS)]
    for test, rows in zip([*tests, "else:"], [*_HEIGHTS.values(), 1], strict=True):
        own = [x.removesuffix("_out") for x in loops.arrays if not x.endswith("_in")]
        offsets = dict.fromkeys(own, f"row{rows}")
        offsets |= dict.fromkeys(table.pointers(variant).values(), f"start{rows}")
        blocks = {"XBLOCK": rows, "R0_BLOCK": BLOCK // rows}
        lines += [
            test,
            f"    row{rows} = tl.arange(0, {rows})[:, None]",
            f"    start{rows} = tl.minimum(row{rows}, last) * width",
            f"    {call(loops, offsets, 'tl.minimum(width, n)', blocks)}",
        ]
    return [*lines, "tl.debug_barrier()"]


def _restart(variant: Variant, judge: "Loops", restart: "Loops") -> list[str]:
    slots = table.pointers(variant).values()
    text = _RESTART.format(
        judge_tile=call(judge),
        judge_row=call(judge, dict.fromkeys(slots, "at"), "end - at"),
        restart=call(restart, dict.fromkeys(slots, "piece"), "end - piece"),
        block=BLOCK,
    )
    return ["if not USUAL:", *_indented([text])]


def _update(variant: Variant, parts: Routines, loops: dict[str, "Loops"]) -> list[str]:
    offsets = dict.fromkeys([*table.pointers(variant).values(), "noise"], "at")
    finding = []
    if variant.rows == "columns":
        offsets |= dict.fromkeys(parts.sweep.rows.outputs, "at")
    elif parts.measure:
        offsets |= dict.fromkeys(parts.sweep.rows.outputs, "row_of")
        finding = [f"row_of = tl.minimum(at + tl.arange(0, {BLOCK}), n - 1) // width"]

    def loop(name: str) -> list[str]:
        body = [*finding, call(loops[name], offsets, "n - at")]
        return [f"for at in range(0, n, {BLOCK}):", *_indented(body)]

    if not parts.usual:
        return loop(parts.main.name)
    rare = " | ".join(f"(tl.load({name}_ptr) != 0)" for name in variant.rule.program.rare)
    usual, main = _indented(loop(parts.usual.name)), _indented(loop(parts.main.name))
    return ["if USUAL:", *usual, f"elif {rare}:", *main, "else:", *usual]


def _reduce(variant: Variant, parts: Routines, loops: "Loops") -> list[str]:
    """Add to the tile's partial results. Inductor's code has a loop of its own."""
    if not parts.measure:
        return [call(loops)]
    offsets = dict.fromkeys(table.pointers(variant).values(), "at")
    offsets |= dict.fromkeys(parts.sweep.rows.outputs, "at // width")
    body = [call(loops, offsets, "tl.minimum(width, n - at)"), "tl.debug_barrier()"]
    return ["for at in range(0, n, width):", *_indented(body)]


def sweep(variant: Variant, parts: Routines, loops: dict[str, "Loops"]) -> tuple[str, int]:
    """Return the shell of a sweep, and how many numbers each row keeps in `scratch`."""
    program, is_update = variant.rule.program, not parts.sweep.reductions
    arrays = {name: dtype for one in loops.values() for name, dtype in one.arrays.items()}
    scratch = {name: dtype for name, dtype in arrays.items() if name.endswith("_tmp")}
    if parts.measure:
        scratch |= dict.fromkeys(parts.sweep.rows.outputs, variant.working_dtype)
    if parts.judge:
        scratch["is_far"] = variant.working_dtype
    used = {*scratch, *(name.rpartition("_")[0] for name in arrays)}
    used |= {*program.rare, "noise_key", clipping.skipped.name} if is_update else set()

    wanted = [x for x in table.FIXED_COLUMNS if x != "given"]
    lines = [f"{x} = tl.load(entry + {table.FIXED_COLUMNS.index(x)} * step)" for x in wanted]
    lines.append(_FIND_WHOLE_ROWS if variant.rows == "whole" else _FIND_PART_OF_A_RUN)
    lines += [f"{x}_ptr = {y}" for x, y in _places(variant, parts, scratch).items() if x in used]
    if program.norm and is_update:  # the host cannot know, and leave out the launch
        lines.append(f"n = tl.where(tl.load({clipping.skipped}_ptr) != 0, 0, n)")
    if variant.aligned:
        lines.append("# The same numbers, but now the compiler sees that they allow wide loads.")
        lines.append(f"n, width = n // {UNIT} * {UNIT}, width // {UNIT} * {UNIT}")
    if parts.judge and parts.restart:
        lines += _restart(variant, loops[parts.judge.name], loops[parts.restart.name])
    if parts.measure:
        lines += _measure(variant, loops[parts.measure.name])
    if is_update:
        lines += _update(variant, parts, loops)
    else:
        lines += _reduce(variant, parts, loops[parts.main.name])
    body = textwrap.indent("\n".join(lines), " " * 8)
    return _SWEEP.format(name=parts.main.name, body=body), len(scratch)
