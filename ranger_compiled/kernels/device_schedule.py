"""Two launches that do on a GPU what the host does around a step, for each live leaf.

The first works out the coefficients, clipping's too. The second, after the update, stores the next
count and reach, so that a step which fails is not counted.
"""

import functools
import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.functional import precision, schedule
from ranger_compiled.ir import Rule, clipping, lower, reach
from ranger_compiled.kernels import table, triton_shell, uploads
from ranger_compiled.kernels.routines import Array, Routine
from ranger_compiled.kernels.variant import Generated, Launch
from ranger_compiled.options import Options

# A group's entry in the table has its numbers, then a size for each, then its seed. Where a size
# is not 0, the number is the address of a float of that many bytes.
_SHELL = """

@triton.jit(do_not_specialize=["leaves"])
def schedule_leaves(
    leaves, table, counts, reaches, grad_norm, skipped_steps, squares, numbers, doubles, singles
):
    leaf = tl.program_id(0)
    position, group = tl.load(table + leaf), tl.load(table + leaves + leaf)
    entry = table + 2 * leaves + (2 * {length} + 1) * group
    i = tl.arange(0, {padded})
    word, size = tl.load(entry + i, i < {length}), tl.load(entry + {length} + i, i < {length}, 0)
    single = tl.load(word.to(tl.pointer_type(tl.float32)), size == 4).to(tl.float64)
    double = tl.load(word.to(tl.pointer_type(tl.float64)), size == 8)
    pointed = tl.where(size == 4, single, double)
    number = tl.where(size == 0, word.to(tl.float64, bitcast=True), pointed)
    own = numbers + ({length} + {fields} + 1) * leaf
    tl.store(own + i, number, i < {length})
    tl.debug_barrier()
{body}
    tl.debug_barrier()
    at, exists = {width} * leaf + i, i < {width}
    tl.store(singles + at, tl.load(doubles + at, exists).to(tl.float32), exists)


@triton.jit
def count_leaves(table, counts, reaches, numbers):
    leaf, i = tl.program_id(0), tl.arange(0, {padded})
    position, own = tl.load(table + leaf), numbers + ({length} + {fields} + 1) * leaf + {length}
    tl.store(reaches + {fields} * position + i, tl.load(own + i, i < {advanced}), i < {advanced})
    tl.store(counts + position, tl.load(own + {fields}).to(tl.int64, bitcast=True))
"""


class Scheduling(NamedTuple):
    """What a `DeviceSchedule` is specialised to."""

    rule: Rule
    target: Any
    device: torch.device

    def __str__(self) -> str:
        return f"{self.device}, the schedule"


class Progress(NamedTuple):
    """What the launches update in place. The last two have a second element, which is spare."""

    counts: Tensor  # by position
    reaches: Tensor
    grad_norm: Tensor
    skipped_steps: Tensor

    @staticmethod
    def start(size: int, device: torch.device) -> "Progress":
        return Progress(
            torch.zeros(size, dtype=torch.int64, device=device),
            torch.zeros(size, len(reach.FIELDS), dtype=torch.float64, device=device),
            torch.full((2,), math.nan, dtype=torch.float64, device=device),
            torch.zeros(2, dtype=torch.int64, device=device),
        )


def _numbers(rule: Rule) -> list[str]:
    """Name a group's numbers. The prefixes here keep a rule's own names apart from the others."""
    return [*(f"given_{x}" for x in rule.program.schedule.arguments[1:]), "rounding", "threshold"]


def _schedule(rule: Rule, n: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    program, t = rule.program, inputs["count"] + 1
    *given, rounding, threshold = (inputs[name] for name in _numbers(rule))
    found = program.schedule.on_tensors(t.double(), *given)
    row = {name: x.double() for name, x in zip(program.coefficients, found, strict=True)}
    row["noise_key"] = precision.noise_key(t, inputs["seed"]).double()
    results, is_taken = {}, torch.ones_like(t, dtype=torch.bool)
    if program.norm:
        results["grad_norm"], *found = lower.clip.on_tensors(inputs["squares"], threshold)
        row |= {x.name: y.double() for x, y in zip(clipping.COEFFICIENTS, found, strict=True)}
        is_taken = row[clipping.skipped.name] == 0
        results["skipped_steps"] = inputs["skipped_steps"] + ~is_taken
    results["later_count"] = torch.where(is_taken, t, inputs["count"])
    if not reach.obstacle(rule):
        before = [inputs[name] for name in reach.Reach._fields]
        sync, *rest = map(row.__getitem__, reach.bound(rule).coefficients)
        after = reach.bound(rule).advance.on_tensors(*before, rounding, sync, *rest)
        for name, old, new in zip(reach.Reach._fields, before, after, strict=True):
            results[f"later_{name}"] = torch.where(
                is_taken, torch.where(new == new, new, reach.UNBOUNDED), old
            )
        for name, limit in zip(reach.LIMITS, before, strict=False):
            row[name] = torch.where(is_taken & (sync != 0), limit, 0)
    return results | {f"next_{name}": x.expand(1) for name, x in row.items()}


def generate(variant: Scheduling) -> Generated:
    from ranger_compiled.kernels import inductor

    rule, numbers = variant.rule, _numbers(variant.rule)
    length, fields, names = len(numbers), reach.Reach._fields, table.coefficient_names(rule)
    places = {x: f"own + {i}" for i, x in enumerate(numbers)}
    places |= {x: f"reaches + {len(fields)} * position + {i}" for i, x in enumerate(fields)}
    places |= {"count": "counts + position", "seed": f"entry + 2 * {length}", "squares": "squares"}
    places |= {x: f"{x} + tl.minimum(leaf, 1)" for x in ("grad_norm", "skipped_steps")}
    integers = "count", "seed", "skipped_steps"
    inputs = {x: Array(torch.int64 if x in integers else torch.float64) for x in places}
    places |= {f"next_{x}": f"doubles + {len(names)} * leaf + {i}" for i, x in enumerate(names)}
    places |= {f"later_{x}": f"own + {length + i}" for i, x in enumerate(fields)}
    places["later_count"] = f"(own + {length + len(fields)}).to(tl.pointer_type(tl.int64))"

    routine = Routine("schedule", inputs, functools.partial(_schedule, rule))
    loops = inductor.compiled(routine, variant.target.gpu(variant.device), block=1)
    used = {name.rpartition("_")[0] for name in loops.arrays}
    lines = [f"{name}_ptr = {place}" for name, place in places.items() if name in used]
    body = "\n".join(f"    {line}" for line in (*lines, triton_shell.call(loops)))
    shell = _SHELL.format(
        length=length,
        width=len(names),
        fields=len(fields),
        advanced=0 if reach.obstacle(rule) else len(fields),
        padded=1 << max(length, len(names)).bit_length(),
        body=body,
    )
    code = inductor.TRITON_IMPORTS + triton_shell.function(loops) + shell
    return Generated(loops.graph, code, code)


class Scheduled(NamedTuple):
    """Each leaf's row of coefficients, in both precisions, and the call that counts the step."""

    doubles: Tensor
    singles: Tensor
    count: Launch


class DeviceSchedule:
    def __init__(self, variant: Scheduling, generated: Generated) -> None:
        from ranger_compiled.kernels import inductor

        self.variant, self.generated = variant, generated
        self._module = inductor.load(generated.source)
        self._length = len(_numbers(variant.rule))
        self._width = len(table.coefficient_names(variant.rule))
        self._pack = struct.Struct(f"{self._length}d").pack

    def _entry(self, settings: Options, threshold: float, copies: list[Tensor]) -> array:
        numbers = [*settings.of_rule, precision.ROUNDING[settings.state_dtype], threshold]
        sizes, addresses, device = [0] * self._length, {}, self.variant.device
        for i, x in enumerate(numbers if settings.device else ()):
            if isinstance(x, Tensor):
                if x.device != device or x.dtype not in (torch.float32, torch.float64):
                    copies.append(x := x.to(device, torch.float64))
                numbers[i], sizes[i], addresses[i] = 0, x.itemsize, x.data_ptr()
        entry = array("q", self._pack(*numbers)) + array("q", [*sizes, settings.seed])
        for i, address in addresses.items():
            entry[i] = address
        return entry

    def run(
        self,
        progress: Progress,
        positions: list[int],
        groups: list[int],
        settings: Sequence[Options],
        max_grad_norm: float | None,
        squares: Tensor | None,
    ) -> Scheduled:
        """Work out the next step of the leaves at `positions`."""
        leaves, device = len(positions), self.variant.device
        words, copies = array("q", positions + groups), list[Tensor]()
        for one in settings:
            words += self._entry(one, max_grad_norm or 0, copies)
        words_there, own = (
            uploads.uploaded_array(words, device),
            self._length + 1 + len(reach.FIELDS),
        )
        numbers = torch.empty(leaves, own, dtype=torch.float64, device=device)
        doubles = torch.empty(leaves, self._width, dtype=torch.float64, device=device)
        singles = torch.empty_like(doubles, dtype=torch.float32)
        launch, grid = self.variant.target.launch, (leaves,)
        arguments = leaves, words_there, *progress, squares, numbers, doubles, singles
        launch(device, self._module.schedule_leaves, grid, 1, arguments)
        counted = words_there, progress.counts, progress.reaches, numbers
        count = functools.partial(launch, device, self._module.count_leaves, grid, 1, counted)
        return Scheduled(doubles, singles, count)


def check(kernel: DeviceSchedule) -> None:
    """Raise if the launch disagrees with the host, from warm-up to a late step."""
    rule, device = kernel.variant.rule, kernel.variant.device
    given = {"lr": 0.25, "weight_decay": 0.5, "state_dtype": torch.bfloat16, "seed": 2**40 + 7}
    plain = options.parse(rule, given)
    pointed = options.parse(rule, given | {"lr": torch.full((), 0.25, device=device)})
    counts, before = [0, 3, 5, 6, 11, 10**6], (0.1, 0.2, 0.3, 2.0, 0.5, 0.6)
    progress = Progress.start(len(counts), device)
    progress.counts.copy_(torch.tensor(counts))
    progress.reaches.copy_(torch.tensor(before, dtype=torch.float64))
    squares = torch.full((), 9.0, dtype=torch.float64, device=device) if rule.program.norm else None
    positions = list(range(len(counts)))
    groups = [i % 2 for i in positions]
    doubles, _, count_step = kernel.run(progress, positions, groups, [plain, pointed], 2.0, squares)
    count_step()
    rows = doubles.tolist()

    for count, row, after in zip(counts, rows, progress.reaches.tolist(), strict=True):
        wanted = list(schedule.coefficients(rule, count + 1, plain))
        if rule.program.norm:
            wanted[schedule.CLIPPING] = lower.clip(9.0, 2.0)[1:]
        if not reach.obstacle(rule):
            named = dict(zip(rule.program.coefficients, wanted, strict=False))
            sync, *rest = map(named.__getitem__, reach.bound(rule).coefficients)
            wanted += [x * sync for x in before[: len(reach.LIMITS)]]
            wanted += reach.bound(rule).advance(
                *before, precision.ROUNDING[torch.bfloat16], sync, *rest
            )
            row += after
        pair = torch.tensor([row, wanted], dtype=torch.float64)
        if not pair[0].allclose(pair[1], rtol=1e-9, atol=1e-12, equal_nan=True):
            raise RuntimeError(f"the compiled schedule disagrees with the host at step {count + 1}")
    if progress.counts.tolist() != [x + 1 for x in counts]:
        raise RuntimeError("the compiled schedule does not advance the counts")
