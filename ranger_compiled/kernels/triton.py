"""CUDA kernels: a Triton shell in which each program finds its tile, and calls Inductor's code."""

import functools
import textwrap
from array import array
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ranger_compiled.functional.precision import NOISE_PERIOD
from ranger_compiled.ir import clipping
from ranger_compiled.kernels import routines, table
from ranger_compiled.kernels.routines import Routines
from ranger_compiled.kernels.variant import (
    ALIGNMENT,
    LONG_ROW,
    Generated,
    Launch,
    Memory,
    Target,
    Variant,
    as_tensor,
)

if TYPE_CHECKING:
    from ranger_compiled.kernels.inductor import Loops

_WARPS = {128: 1, 256: 2, 1024: 8}  # by block
_UNIT = 8  # the elements of 16 bits in one wide load
_TALLEST_GRID = 65535

_HEAD = """\
import triton
import triton.language as tl
{imports}
"""

# Inductor's code takes axis 0 of the grid for its own, so the tiles lie along the other two.
_SWEEP = """

@triton.jit(do_not_specialize=["leaves", "tiles"])
def {name}_tiles(leaves, tiles, table, coefficients, totals, partials, noise, scratch):
    index = tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if index < tiles:
        leaf, high = leaves * 0, leaves
        while high - leaf > 1:
            middle = (leaf + high) // 2
            is_before = tl.load(table + middle) <= index
            leaf, high = tl.where(is_before, middle, leaf), tl.where(is_before, high, middle)
        entry, step = table + leaf, leaves + 1
{body}
"""
_FOOT = """

SWEEPS = [{sweeps}]  # each with the scratch that a tile needs
"""
_FIND_A_WHOLE_ROW = """\
start = (index - first_tile) * width
n = tl.minimum(width, size - start).to(tl.int32)"""
_FIND_PART_OF_A_RUN = """\
parts = tl.cdiv(width, span)
run, column = (index - first_tile) // parts, (index - first_tile) % parts * span
start = run * width + column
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


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def _function(loops: "Loops") -> str:
    sizes = [f"{x}: tl.constexpr" if x.isupper() else x for x in loops.sizes]
    signature = ",\n".join([*loops.arrays, *sizes])
    body = textwrap.indent(loops.body, "    ")
    return f"\n\n@triton.jit\ndef {loops.name}(\n{textwrap.indent(signature, '    ')}\n):\n{body}\n"


def _call(loops: "Loops", moving: Collection[str] = (), at: str = "at", n: str = "n - at") -> str:
    """Call `loops` on the whole tile, or on the `n` elements that are `at` some `moving` arrays."""
    names = [x if x.endswith("_tmp") else x.rpartition("_")[0] for x in loops.arrays]
    arrays = [f"{x}_ptr + {at}" if x in moving else f"{x}_ptr" for x in names]
    sizes = [n if x == "n" and moving else x for x in loops.sizes.values()]
    return f"{loops.name}({', '.join([*arrays, *sizes])})"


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
        place = f"scratch + {len(scratch)} * index + {i}"
        places[name] = f"({place}).to(tl.pointer_type({_type(dtype)}))"
    return places


def _sweep(variant: Variant, parts: Routines, loops: dict[str, "Loops"]) -> tuple[str, int]:
    """Return the shell of a sweep, and how many numbers each tile keeps in `scratch`."""
    arrays = {name: dtype for one in loops.values() for name, dtype in one.arrays.items()}
    scratch = {name: dtype for name, dtype in arrays.items() if name.endswith("_tmp")}
    if parts.measure:
        scratch |= dict.fromkeys(parts.sweep.rows.outputs, variant.working_dtype)
    if parts.judge:
        scratch["is_far"] = variant.working_dtype
    used = {*scratch, *variant.rule.program.rare, "noise_key"}
    may_skip = variant.rule.program.norm and not parts.sweep.reductions
    used |= {clipping.skipped.name} if may_skip else set()
    used |= {name.rpartition("_")[0] for name in arrays}

    wanted = [x for x in table.FIXED_COLUMNS if x not in ("first_work", "given")]
    lines = [f"{x} = tl.load(entry + {table.FIXED_COLUMNS.index(x)} * step)" for x in wanted]
    lines.append(_FIND_A_WHOLE_ROW if variant.rows == "whole" else _FIND_PART_OF_A_RUN)
    lines += [f"{x}_ptr = {y}" for x, y in _places(variant, parts, scratch).items() if x in used]
    if may_skip:  # the host cannot know, and leave out the launch
        lines.append(f"n = tl.where(tl.load({clipping.skipped}_ptr) != 0, 0, n)")
    if variant.aligned:
        lines.append(f"n = n // {_UNIT} * {_UNIT}  # the same number, but the compiler sees why")
    moving = {*table.pointers(variant).values(), "noise"}
    if parts.judge and parts.restart:
        judge, restart = loops[parts.judge.name], loops[parts.restart.name]
        lines.append(
            _RESTART.format(
                judge_tile=_call(judge),
                judge_row=_call(judge, moving, n="end - at"),
                restart=_call(restart, moving, at="piece", n="end - piece"),
                block=variant.block,
            )
        )
    if parts.measure:
        lines += [_call(loops[parts.measure.name]), "tl.debug_barrier()"]

    moving |= {*parts.sweep.rows.outputs} if variant.rows == "columns" else set()
    loop = f"for at in range(0, n, {variant.block}):"
    if parts.sweep.reductions:  # it has a loop of its own
        lines.append(_call(loops[parts.main.name]))
    elif parts.usual:
        rare = " | ".join(f"(tl.load({name}_ptr) != 0)" for name in variant.rule.program.rare)
        for branch, routine in (f"if {rare}:", parts.main), ("else:", parts.usual):
            lines += [branch, f"    {loop}", f"        {_call(loops[routine.name], moving)}"]
    else:
        lines += [loop, f"    {_call(loops[parts.main.name], moving)}"]
    body = textwrap.indent("\n".join(lines), " " * 8)
    return _SWEEP.format(name=parts.main.name, body=body), len(scratch)


class Triton(Target):
    suffix = ".py"
    runs_behind = True

    def gpu(self, device: torch.device) -> torch.device:
        """Return the GPU that steps the tensors on `device`."""
        return device

    def longest_row(self, rows: int) -> int:
        return LONG_ROW

    def specialised(
        self, variant: Variant, size: int, width: int, addresses: Iterable[int]
    ) -> Variant:
        aligned = size % _UNIT == width % _UNIT == 0 and not any(x % ALIGNMENT for x in addresses)
        block = 128 if width <= 128 else 256 if width <= 1024 else 1024
        return variant._replace(aligned=aligned, block=block)

    def span(self, variant: Variant, width: int) -> int:
        return width if variant.rows == "whole" else variant.block

    def hardware(self, device: torch.device) -> str:
        import triton

        return f"{torch.cuda.get_device_name(self.gpu(device))}, Triton {triton.__version__}"

    def generate(self, variant: Variant) -> Generated:
        from ranger_compiled.kernels import inductor

        code, graphs, sweeps = _HEAD.format(imports=inductor.TRITON_IMPORTS), [], []
        gpu = self.gpu(variant.device)
        for parts in routines.of(variant, spread=False):
            loops = {x.name: inductor.compiled(x, gpu, variant.block) for x in parts.all}
            graphs += [x.graph for x in loops.values()]
            shell, scratch = _sweep(variant, parts, loops)
            code += "".join(map(_function, loops.values())) + shell
            sweeps.append(f"({parts.main.name}_tiles, {scratch})")
        code += _FOOT.format(sweeps=", ".join(sweeps))
        return Generated("\n".join(graphs), code, code)

    def upload(self, numbers: array, device: torch.device) -> Tensor:
        return as_tensor(numbers).pin_memory().to(device, non_blocking=True)

    def prepare(
        self, kernel: Any, sweep: int, leaves: int, tiles: int, memory: tuple[Memory, ...]
    ) -> Launch:
        return functools.partial(self.launch, kernel, sweep, leaves, tiles, memory)

    def launch(
        self, kernel: Any, sweep: int, leaves: int, tiles: int, memory: tuple[Memory, ...]
    ) -> None:
        if not tiles:
            return
        device, (function, scratch) = kernel.variant.device, kernel.module.SWEEPS[sweep]
        tensors = [self.upload(x, device) if isinstance(x, array) else x for x in memory]
        tensors.append(torch.empty(tiles * scratch, dtype=torch.float64, device=device))
        layers = -(-tiles // _TALLEST_GRID)
        # Fused multiply-adds could give a value other bits in one routine than in another.
        options = {"num_warps": _WARPS[kernel.variant.block], "enable_fp_fusion": False}
        with torch.cuda.device(self.gpu(device)):
            function[1, -(-tiles // layers), layers](
                leaves, tiles, *tensors, num_stages=1, **options
            )
