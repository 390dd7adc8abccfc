"""CPU kernels: a C++ shell that shares out tiles among threads, and calls Inductor's loops."""

import functools
import textwrap
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from ranger_compiled.functional.precision import NOISE_PERIOD
from ranger_compiled.kernels import routines, table
from ranger_compiled.kernels.routines import Routines
from ranger_compiled.kernels.variant import (
    LONG_ROW,
    PIECE,
    Generated,
    Launch,
    Memory,
    Target,
    Variant,
)

if TYPE_CHECKING:
    from ranger_compiled.kernels.inductor import Loops

# What starting a row and a leaf costs a thread, in elements.
_PER_ROW, _PER_LEAF = 16, 256
_TYPES = {
    torch.float16: "at::Half",
    torch.bfloat16: "at::BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int32_t",
    torch.bool: "bool",
}

_HEAD = """\
#include <torch/csrc/inductor/cpp_prefix.h>

#ifdef _MSC_VER
#define __builtin_prefetch(address)
#elif defined(_LIBGOMP_OMP_LOCK_DEFINED) && __GNUC__ >= 9
// A forked child would wait for ever for GCC's threads, so they are stopped before a fork.
#include <pthread.h>
#pragma weak omp_pause_resource_all
static const int on_fork = pthread_atfork(
    [] {{ if (omp_pause_resource_all) omp_pause_resource_all(omp_pause_soft); }}, nullptr, nullptr);
#endif

struct Step {{
    int64_t leaves;
    const int64_t* table;
    const {real}* coefficients;
    const double* totals;
    double* partials;
    const int32_t* noise;
    int64_t entry(int column, int64_t leaf) const {{ return table[column * (leaves + 1) + leaf]; }}
}};
enum {{ {columns} }};
"""

_SWEEP = """
static void {name}_tiles(const Step step, int64_t leaf, int64_t first, int64_t last) {{
    const int64_t size = step.entry(SIZE, leaf), width = step.entry(WIDTH, leaf);
    const int64_t span = step.entry(SPAN, leaf), rows = step.entry(ROWS, leaf);
    const auto coefficients = step.coefficients + {count} * step.entry(COHORT, leaf);
{look_ups}
    for (int64_t tile = first; tile < last; tile++) {{
{find}
        for (int64_t at = start; at < stop; at += {piece}) {{
            const int64_t n = std::min<int64_t>({piece}, stop - at);
{calls}
        }}
    }}
}}
"""

# Each row's values are repeated for its elements, so that narrow rows are stepped many at once.
# One by one, each would wait for the masked store of the one before.
_FIND_WHOLE_ROWS = """\
const int64_t start = tile * span, stop = std::min(start + span, size);"""
# Nearly always, the one test of the whole tile finds nothing.
_RESTART = """
const auto is_far = [&](int64_t at, int64_t n) {{
    {real} is_far_ptr[1];
    {judge}
    return *is_far_ptr != 0;
}};
if (*reach_steps_ptr && is_far(start, stop - start)) {{
    for (int64_t at = start; at < stop; at += size / rows) {{
        const int64_t n = std::min(size / rows, stop - at);
        if (is_far(at, n)) {restart}
    }}
}}"""
_MEASURE = """
for (int64_t at = start, n = std::min(width, stop - start); at < stop; at += n) {{
    {call}
    for (int64_t i = 0; i < n && i < {piece}; i += 16) {{
{spread}
    }}
}}"""
_FIND_PART_OF_A_RUN = """\
const int64_t parts = (width + span - 1) / span, run = tile / parts, column = tile % parts * span;
const int64_t start = run * width + column, stop = start + std::min(span, width - column);"""

# Threads that take turns on small tiles are up to 1.8 times slower than with one share each.
_ENTRY = """
extern "C" void kernel(int64_t sweep, int64_t leaves, uintptr_t table, uintptr_t coefficients,
                       uintptr_t totals, uintptr_t partials, uintptr_t noise) {{
    const Step step{{leaves, (int64_t*)table, ({real}*)coefficients, (double*)totals,
                    (double*)partials, (int32_t*)noise}};
    static constexpr decltype(&update_tiles) sweeps[] = {{{sweeps}}};
    const int64_t work = step.entry(FIRST_WORK, leaves);
    #pragma omp parallel if(work > 32768)  // less is done before a second thread could help
    for (int64_t leaf = 0; leaf < leaves; leaf++) {{
        // Each thread has an equal share of the work, in memory order.
        const double from = step.entry(FIRST_WORK, leaf), to = step.entry(FIRST_WORK, leaf + 1);
        const int64_t tiles = step.entry(FIRST_TILE, leaf + 1) - step.entry(FIRST_TILE, leaf);
        auto first_tile_of = [&](int thread) -> int64_t {{
            const double done = double(work) * thread / omp_get_num_threads();
            return tiles * std::clamp((done - from) / (to - from), 0.0, 1.0);
        }};
        const int64_t first = first_tile_of(omp_get_thread_num());
        const int64_t last = first_tile_of(omp_get_thread_num() + 1);
        if (first < last) sweeps[sweep](step, leaf, first, last);
    }}
}}
"""

_MODULE = """\
{loader}

kernel = Bindings.load_pybinding(["int64_t"] * 2 + ["uintptr_t"] * 5, r'''
{code}''')
"""


def _indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


def _function(loops: "Loops") -> str:
    parameters, local = [], [f"const int64_t {size} = n;" for size in loops.sizes]
    for name, dtype in loops.arrays.items():
        if name.endswith("_tmp"):
            local.append(f"{_TYPES[dtype]} {name}[1];")
        else:
            parameters.append(f"{'const ' * name.endswith('_in')}{_TYPES[dtype]}* {name}")
    signature = ",\n        ".join([*parameters, "int64_t n"])
    body = _indented([*local, loops.body], 1)
    return f"\nstatic C10_ALWAYS_INLINE void {loops.name}(\n        {signature}) {{\n{body}\n}}\n"


def _call(loops: "Loops", places: dict[str, str]) -> str:
    arrays = [x.rpartition("_")[0] for x in loops.arrays if not x.endswith("_tmp")]
    return f"{loops.name}({', '.join([*(places.get(x, f'{x}_ptr') for x in arrays), 'n'])});"


def _look_ups(variant: Variant, used: set[str]) -> list[str]:
    """Copy a leaf's numbers to local arrays, where the compiler sees that no store changes them."""
    program, real = variant.rule.program, _TYPES[variant.working_dtype]
    columns, lines = table.columns(variant), {}
    for slot, name in table.pointers(variant).items():
        address = f"step.entry({columns[name + '_ptr']}, leaf)"
        lines[name] = f"const auto {name}_ptr = ({_TYPES[variant.slots[slot]]}*){address};"
    for i, name in enumerate(table.coefficient_names(variant.rule)):
        lines[name] = f"const {real} {name}_ptr[] = {{coefficients[{i}]}};"
    for name in program.facts:
        value = f"c10::bit_cast<double>(step.entry({columns[name + '_ptr']}, leaf))"
        lines[name] = f"const double {name}_ptr[] = {{{value}}};"
    for i, name in enumerate(program.totals):
        lines[name] = f"const double {name}_ptr[] = {{step.totals[{i} * step.leaves + leaf]}};"
    return [line for name, line in lines.items() if name in used]


def _sweep(variant: Variant, parts: Routines, loops: dict[str, "Loops"]) -> str:
    program, real = variant.rule.program, _TYPES[variant.working_dtype]
    count, row_values = len(program.coefficients), parts.sweep.rows.outputs
    places = {name: f"{name}_ptr + at" for name in table.pointers(variant).values()}
    places["noise"] = f"step.noise + (at + int64_t(coefficients[{count}])) % {NOISE_PERIOD}"
    for i, reduced in enumerate(parts.sweep.reductions):
        first = "step.entry(FIRST_TILE, leaf)"
        places[reduced.name] = (
            f"step.partials + {i} * step.entry(FIRST_TILE, step.leaves) + {first} + tile"
        )
    used = {x.rpartition("_")[0] for one in loops.values() for x in one.arrays}
    used |= {*program.rare} if parts.usual else set()
    look_ups = _look_ups(variant, used - {x.name for x in parts.sweep.reductions})

    find = _FIND_WHOLE_ROWS if variant.rows == "whole" else _FIND_PART_OF_A_RUN
    if parts.judge and parts.restart:
        judge, restart = (_call(loops[x.name], places) for x in (parts.judge, parts.restart))
        find += _RESTART.format(real=real, judge=judge, restart=restart)
    if parts.measure:
        look_ups += [f"alignas(64) {real} {x}_row[1], {x}_ptr[{PIECE} + 16];" for x in row_values]
        measure = loops[parts.measure.name]
        call = _call(measure, places | {x: f"{x}_row" for x in row_values})
        spread = [f"std::fill_n({x}_ptr + (at - start) + i, 16, *{x}_row);" for x in row_values]
        # Measuring keeps the core too busy for it to fetch the next tile by itself.
        read = [x for x in table.pointers(variant).values() if f"{x}_in" in measure.arrays]
        spread += [f"__builtin_prefetch({x}_ptr + at + i + {PIECE});" for x in read]
        find += _MEASURE.format(call=call, piece=PIECE, spread=_indented(spread, 2))
    elif row_values:
        look_ups.append(f"const auto given = (const {real}*)step.entry(GIVEN, leaf);")
        places |= {x: f"given + {table.given_place(variant, i)}" for i, x in enumerate(row_values)}

    calls = [_call(loops[parts.main.name], places)]
    if parts.usual:
        rare = " || ".join(f"*{name}_ptr" for name in program.rare)
        calls = [f"if ({rare}) {calls[0]}", f"else {_call(loops[parts.usual.name], places)}"]
    return _SWEEP.format(
        name=parts.main.name,
        count=len(table.coefficient_names(variant.rule)),
        piece=PIECE,
        look_ups=_indented(look_ups, 1),
        find=_indented([find], 2),
        calls=_indented(calls, 3),
    )


class Cpp(Target):
    suffix = ".cpp"
    launches_in_c = True

    def longest_row(self, rows: int) -> int:
        # A longer row leaves the cache before its second read. Fewer would leave threads idle.
        return 1 << 20 if rows >= 16 else LONG_ROW

    def specialised(
        self, variant: Variant, size: int, width: int, addresses: Iterable[int]
    ) -> Variant:
        is_long = variant.rows == "whole" and width > LONG_ROW
        return variant._replace(long=True) if is_long else variant

    def span(self, variant: Variant, width: int) -> int:
        return width * max(1, PIECE // width) if variant.rows == "whole" else PIECE

    def work(self, variant: Variant, size: int, width: int, tiles: int) -> int:
        return _PER_LEAF + _PER_ROW * -(-size // width) + size

    def hardware(self, device: torch.device) -> str:
        from ranger_compiled.kernels import inductor

        return inductor.cpu_features()

    def generate(self, variant: Variant) -> Generated:
        from ranger_compiled.kernels import inductor

        real, graphs = _TYPES[variant.working_dtype], []
        code = _HEAD.format(real=real, columns=", ".join(table.FIXED_COLUMNS).upper())
        sweeps = routines.of(variant, spread=True)
        for parts in sweeps:
            loops = {x.name: inductor.compiled(x, variant.device) for x in parts.all}
            graphs += [x.graph for x in loops.values()]
            code += "".join(map(_function, loops.values())) + _sweep(variant, parts, loops)
        names = ", ".join(f"{parts.main.name}_tiles" for parts in sweeps)
        code += _ENTRY.format(real=real, sweeps=names)
        return Generated(
            "\n".join(graphs), code, _MODULE.format(loader=inductor.CPP_LOADER, code=code)
        )

    def prepare(
        self, kernel: Any, sweep: int, table: Any, memory: tuple[Memory, ...], usual: bool = False
    ) -> Launch:
        addresses = [
            0 if x is None else x.buffer_info()[0] if isinstance(x, array) else x.data_ptr()
            for x in (table.numbers, *memory)
        ]
        return functools.partial(kernel.module.kernel, sweep, table.leaves, *addresses)
