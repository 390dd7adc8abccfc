"""Test a new kernel against the eager step: Inductor has miscompiled updates silently."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, overwritten, precision
from ranger_compiled.ir import clipping, reach, spec
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.kernels import table
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.variant import Variant

# (rows, width): narrow, odd, in several tiles, and wider than a piece. Together they start threads.
_SHAPES = (3, 1), (6, 37), (2, 3100), (70, 21), (5, 130), (9, 3001)


class _Scratch(NamedTuple):
    """A random leaf. Each tensor has one more row than the kernel may touch."""

    tensors: dict[str, Tensor]
    values: dict[str, float]
    given: Tensor  # for each row value, as the kernel takes them


def _scratch(variant: Variant, place: int, usual: bool, generator: torch.Generator) -> _Scratch:
    def random(*shape: int) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)

    program, (rows, width) = variant.rule.program, _SHAPES[place]
    width = width + -width % (8 if variant.aligned else 2 if variant.rows == "pairs" else 1)
    tensors = {slot: random(rows + 1, width) + 0.5 for slot in variant.slots}
    tensors["grad"] *= (random(rows + 1, width) - 0.25).sign()
    if "residual" in tensors:
        tensors["residual"] *= 2**-12

    # The numbers are large, as a small lr would hide a stale read. Every branch is taken.
    values = {
        name: 0.3 + 0.6 * random().item() for name in (*program.coefficients, *program.totals)
    }
    values |= dict.fromkeys(program.facts, float(width))
    for name in sorted(program.conditions & values.keys()):
        is_rare = name in program.rare
        is_true = (False, True, not is_rare)[place] if place < 3 else random().item() < 0.6
        values[name] = float(is_true)
    for i, name in enumerate(program.rare if place >= 3 else ()):
        values[name] = float(i == place - 3)
    values |= dict.fromkeys(program.rare if usual else (), 0.0)
    values["noise_key"] = 1000.0 * place
    if program.norm:
        values[clipping.skipped.name] = 0.0
    if not reach.obstacle(variant.rule):
        # Every other row has weights beyond the limits: in each tile, where it has several.
        tensors["slow_buffer"][::2, -1 if variant.rows == "whole" else slice(None)] += 4
        is_sync = bool(values[spec.sync.name])
        values |= zip(reach.LIMITS, [x * is_sync for x in (1.1, 0.1, 0.1, 2.0)], strict=True)

    count = max(len(sweep.rows.outputs) for sweep in program.sweeps)
    length = {"whole": 0, "runs": rows, "pairs": 2 * rows, "columns": width}[variant.rows]
    tensors = {slot: x.to(variant.slots[slot]) for slot, x in tensors.items()}
    return _Scratch(tensors, values, random(count, length).to(variant.working_dtype))


def _eager(variant: Variant, sweep: Sweep, one: _Scratch, nudge: float) -> dict[str, Tensor]:
    """Run `sweep` without a kernel. With a `nudge`, the results show how rounding can move them."""
    rule, like = variant.rule, one.given
    tensors = {slot: x[:-1] for slot, x in one.tensors.items()}
    rows, width = tensors["grad"].shape
    values = {x: like.new_tensor(y) for x, y in one.values.items()} | {"like": like}
    for i, name in enumerate(sorted(one.values.keys() - {"noise_key", *rule.program.conditions})):
        values[name] *= 1 + nudge * (-1) ** i * (1 + i % 3)
    if nudge:
        tensors["grad"] = tensors["grad"].to(like.dtype) * (1 + nudge)
    if one.values.get("reach_steps") and not sweep.reductions:
        is_far = overwritten.elements(tensors, values).any(1, keepdim=True)
        slow = tensors["slow_buffer"]
        tensors["slow_buffer"] = torch.where(is_far, overwritten.weights(tensors).to(slow), slow)
    if variant.rows == "whole":
        values |= leaf.measured(rule, sweep, tensors, values, ndim=2)
    for name, x in zip(
        sweep.rows.outputs if variant.rows != "whole" else (), one.given, strict=False
    ):
        x = x[None] if variant.rows == "columns" else x.view(rows, -1)
        values[name] = x.repeat(1, width // x.shape[1])
    if sweep.reductions:
        return leaf.reduced(rule, sweep, tensors, values, ndim=2)
    new = tensors | leaf.advanced(rule, sweep, tensors, values)
    new["grad"] = one.tensors["grad"][:-1]
    return {x: torch.cat([new[x].expand(rows, width), old[-1:]]) for x, old in one.tensors.items()}


def _comparable(results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    results = {name: x.cpu() for name, x in results.items()}
    if "residual" in results:  # only the sum is determined: a last bit can tip the rounding
        results["param"] = precision.join(results["param"], results.pop("residual"))
    return results


def _compare(variant: Variant, sweep: Sweep, one: _Scratch, got: Mapping[str, Tensor]) -> None:
    eps = torch.finfo(variant.working_dtype).eps
    wanted, nudged = (_comparable(_eager(variant, sweep, one, x)) for x in (0, 32 * eps))
    terms = one.tensors["grad"].numel() ** 0.5 if sweep.reductions else 1
    for name, x in _comparable(got).items():
        right, error = wanted[name].double(), (x.double() - wanted[name]).abs()
        tolerance = torch.finfo(x.dtype).eps if x.dtype.itemsize == 2 else 200 * eps
        allowed = tolerance * (terms + right.abs()) + 4 * (nudged[name] - right).abs()
        if (wrong := allowed.isfinite() & ~(error <= allowed)).any():
            raise RuntimeError(
                f"the compiled kernel disagrees with eager on {name}, by {error[wrong].max():.3g}"
            )


def check(kernel: Kernel) -> None:
    """Raise if a sweep of `kernel` disagrees with eager on scratch tensors."""
    _check(kernel, usual=False)
    if kernel.has_usual_kernel:
        _check(kernel, usual=True)


def _check(kernel: Kernel, usual: bool) -> None:
    variant, generator = kernel.variant, torch.Generator().manual_seed(0)
    rule, device = variant.rule, variant.device
    scratch = [_scratch(variant, place, usual, generator) for place in range(len(_SHAPES))]
    copies = [{slot: x.to(device, copy=True) for slot, x in one.tensors.items()} for one in scratch]
    given = [one.given.to(device) for one in scratch]

    def values(names: tuple[str, ...]) -> list[list[float]]:
        return [[one.values[name] for name in names] for one in scratch]

    geometries = []
    for height, width in (one.tensors["grad"][:-1].shape for one in scratch):
        rows = width if variant.rows == "columns" else height
        geometries.append(table.geometry(variant, height * width, width, rows))
    leaves = table.Table(kernel.columns, geometries, values(rule.program.facts))
    leaves.write("cohort", range(len(scratch)))
    leaves.write("given", [x.data_ptr() for x in given])
    for slot, column in kernel.slot_columns.items():
        leaves.write(column, [tensors[slot].data_ptr() for tensors in copies])
    by_leaf = values(table.coefficient_names(rule))
    coefficients = array(kernel.typecode, [x for row in by_leaf for x in row])
    by_total = torch.tensor(values(rule.program.totals), dtype=torch.float64, device=device)
    # Triton compiles anew for an argument that is None, so pass what a step will.
    totals = by_total.t().contiguous() if rule.program.totals else None

    *reducing, update = kernel.sweeps
    for sweep in () if usual else reducing:
        known = (None, None) if sweep is rule.program.norm else (coefficients, totals)
        results = kernel.reduce(sweep, leaves, *known)
        for i, one in enumerate(scratch):
            got = {x.name: y[i] for x, y in zip(sweep.reductions, results, strict=True)}
            _compare(variant, sweep, one, got)
    kernel.prepare_update(leaves, coefficients, totals, usual)()
    for one, got in zip(scratch, copies, strict=True):
        _compare(variant, update, one, got)
