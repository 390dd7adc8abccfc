"""What `optimizer.explain()` returns."""

import html
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.explain import formulas
from ranger_compiled.functional import precision
from ranger_compiled.ir import Rule, ranger21, reach, spec
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.runtime import inputs, layout, memory, sharding

_HEADINGS = (
    "kernel",
    "runs",
    "dtype",
    "device",
    "by rows",
    "calls",
    "passes",
    "temporaries",
    "bytes/step",
    "parameters",
)


@dataclass(frozen=True)
class KernelReport:
    """One compiled kernel that `step()` calls."""

    name: str
    variant: str  # what it is specialised to
    parameters: tuple[str, ...]
    graph: str  # the FX graph that Inductor was given
    code: str  # the C++ or Triton that runs
    source: str  # the same, as the Python module that is loaded
    suffix: str  # of a file of the code
    temporaries: dict[str, int]  # how many numbers it keeps "per tile"


class _Leaf(NamedTuple):
    name: str
    layout: layout.Layout
    is_staged: bool
    k: int


def _tensors(
    rule: Rule, param: Tensor, state: Mapping[str, Any], settings: options.Options, label: str
) -> dict[str, Tensor]:
    """Return a leaf's tensors as the next step will find them, without allocating any."""
    local = sharding.local(param)
    tensors = {"grad": local if param.grad is None else sharding.local(param.grad), "param": local}
    inputs.check_tensors(tensors, label)
    for slot, dtype in precision.state_dtypes(rule, param.dtype, settings.state_dtype).items():
        if slot not in rule.program.single:
            like = sharding.local(state.get(slot, local))
            ready = slot in state and like.dtype == dtype
            tensors[slot] = like if ready else torch.empty_like(like, dtype=dtype, device="meta")
    return tensors


def _passes(one: layout.Layout) -> list[list[str]]:
    """Return the slots that each read-only pass over memory reads."""
    program, slots = one.variant.rule.program, one.variant.slots
    return [
        [slot for slot in slots if program.symbol_for(slot) in sweep.elements.inputs]
        for sweep in (program.norm, *program.sweeps[:-1])
        if sweep
        and sweep.reads_elements
        and (not sweep.is_over_rows or one.variant.rows != "whole")
    ]


def bytes_per_element(one: layout.Layout, k: int) -> float:
    """Return the least traffic of a step, averaged over a Lookahead cycle."""
    program, sizes = one.variant.rule.program, {x: y.itemsize for x, y in one.variant.dtypes}
    moved: float = sizes["grad"] + sum(sizes[slot] for slots in _passes(one) for slot in slots)
    for slot in sizes.keys() - {"grad"}:
        moved += 2 * sizes[slot] / (1 if slot in (*program.usual_slots, "residual") else k)
    return moved


def _beginning(rule: Rule, group: dict[str, Any], settings: options.Options) -> str:
    if any(
        rule.equations.get(x) != spec.RANGER.equations[x]
        for x in (*spec.SCHEDULE, spec.theta_fast, spec.theta_t)
    ):
        return "The rule has a schedule or a step of its own."
    first = formulas.first_rectified_step(settings)
    if group["degenerated_to_sgd"]:
        rest = f"and are rectified from step {first}" if first else "and are never rectified"
        return f"Updates begin at step 1 as momentum SGD, {rest}."
    return f"Updates begin at step {first}. Until then, gradients move no weight."


class Report:
    """What an optimizer runs. Print it for a table, or read `kernels` for the generated code."""

    def __init__(
        self,
        rule: Rule,
        groups: list[dict[str, Any]],
        state: Mapping[Tensor, Any],
        compile: bool | None,
    ) -> None:
        self.rule = rule
        self.kernels: list[KernelReport] = []
        self.eager: list[str] = []  # each reason for which parameters have no kernel
        self._rows: list[tuple[str, ...]] = []
        leaves, starts, beginnings = [], [], defaultdict(list)
        for index, group in enumerate(groups):
            plain = options.plain(rule, group)
            settings = options.Reader(rule).read(plain)
            beginnings[_beginning(rule, plain, settings)].append(str(index))
            for place, param in enumerate(group["params"]):
                was_stepped = inputs.has_slow_weights(param, state.get(param, {}))
                if param.requires_grad or param.grad is not None or was_stepped:
                    names = group.get("param_names", ())
                    name = names[place] if place < len(names) else f"{index}.{place}"
                    tensors = _tensors(rule, param, state.get(param, {}), settings, name)
                    found, staging = layout.describe(rule, param, tensors, settings, compile)
                    leaves.append(_Leaf(name, found, bool(staging), options.lookahead(plain)[0]))
                    starts.append(memory.address(tensors["param"]))
        self._describe(leaves, memory.overlapping(starts, [x.layout.extent for x in leaves]))

        self._notes = [
            text if len(beginnings) == 1 else f"Group {', '.join(indices)}: {text}"
            for text, indices in beginnings.items()
        ]
        self._notes.append(
            "bytes/step is the least that those parameters move, averaged over a Lookahead cycle."
        )
        if "slow_buffer" not in rule.buffers:
            self._notes.append("Lookahead is off.")
        elif obstacle := reach.obstacle(rule):
            self._notes.append(
                f"Overwritten weights are not noticed under this rule, as {obstacle}. "
                "Call reset_slow_weights() after setting any."
            )
        elif any(x["weight_decay"] and not x.get("normalize_gradients", True) for x in groups):
            self._notes.append(
                "Overwritten weights may go unnoticed, as without normalize_gradients the decay "
                "has no useful bound. Call reset_slow_weights() after setting any."
            )
        else:
            self._notes.append("Overwritten weights are kept: Lookahead restarts in their rows.")
        name, base = "Ranger", spec.RANGER
        if ranger21.is_ranger21(rule):
            parts = frozenset(ranger21.PARTS).difference(ranger21.left_out(rule))
            name, base = "Ranger21", ranger21.with_only(parts)
        edits = [f"  {x} = {y}" for x, y in rule.equations.items() if base.equations.get(x) != y]
        self._notes += [f"The rule differs from {name} in:", *edits] if edits else []

    def _describe(self, leaves: list[_Leaf], tied: set[int]) -> None:
        served: dict[Kernel, list[_Leaf]] = defaultdict(list)
        eager: dict[tuple[Any, ...], list[_Leaf]] = defaultdict(list)
        for i, one in enumerate(leaves):
            if one.layout.kernel and i not in tied:
                served[one.layout.kernel].append(one)
            else:
                variant = one.layout.variant
                eager[one.layout.eager or layout.TIED, variant.device, variant.dtypes].append(one)

        for kernel, members in served.items():
            variant, name = kernel.variant, f"kernel_{len(self.kernels)}"
            per_tile = kernel.per_tile
            self.kernels.append(
                KernelReport(
                    name,
                    str(variant),
                    tuple(x.name for x in members),
                    *kernel.generated,
                    variant.target.suffix,
                    {"per tile": per_tile} if per_tile else {},
                )
            )
            temporaries = [f"{per_tile} per tile"] if per_tile else []
            if staged := sum(x.is_staged for x in members):
                temporaries.append(f"copies for {staged} oddly laid out")
            calls, passes = len(kernel.sweeps), 1 + len(_passes(members[0].layout))
            cells = str(calls), str(passes), ", ".join(temporaries) or "none"
            self._add_row(name, "compiled", members, cells)
        for (why, *_), members in eager.items():
            self.eager.append(f"eager: {why}")
            self._add_row("-", self.eager[-1], members, ("-", "one per op", "a block of rows"))

    def _add_row(self, name: str, runs: str, members: list[_Leaf], cells: tuple[str, ...]) -> None:
        variant = members[0].layout.variant
        dtype = str(variant.slots["param"]).removeprefix("torch.")
        by_rows = f"{sum(x.layout.by_rows for x in members)} of {len(members)}"
        moved = sum(x.layout.geometry.size * bytes_per_element(x.layout, x.k) for x in members)
        names = ", ".join(x.name for x in members[:3])
        names += f" and {len(members) - 3} more" if len(members) > 3 else ""
        self._rows.append(
            (name, runs, dtype, str(variant.device), by_rows, *cells, f"{moved:,.0f}", names)
        )

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*table, "", *self._notes])

    def _repr_markdown_(self) -> str:
        table = html.escape(str(self)).replace("$", "&#36;")
        return f"<pre>{table}</pre>\n\n$$\n{formulas.latex(self.rule)}$$\n"

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Write each stage to a file in `directory`, and return the paths."""
        files = {
            "report.txt": f"{self}\n",
            "spec.txt": formulas.text(self.rule),
            "spec.tex": formulas.latex(self.rule),
            "lowered.py": formulas.python(self.rule),
        }
        for kernel in self.kernels:
            files["report.txt"] += (
                f"\n{kernel.name} ({kernel.variant}):\n  " + "\n  ".join(kernel.parameters) + "\n"
            )
            files[f"{kernel.name}.graph.txt"] = kernel.graph
            files[f"{kernel.name}.py"] = kernel.source
            files[kernel.name + kernel.suffix] = kernel.code
        folder = Path(directory).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(content, encoding="utf-8")
        return [folder / name for name in files]
