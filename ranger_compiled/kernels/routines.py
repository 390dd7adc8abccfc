"""The pure functions of one row, or of a piece of one, that Inductor compiles for a kernel.

Each is either read-only or a single loop, so a result may be stored over the input it replaces.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, overwritten
from ranger_compiled.ir import reach
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.kernels import table
from ranger_compiled.kernels.variant import Variant

EACH = -1  # the length of an array that has an entry for each element


class Array(NamedTuple):
    dtype: torch.dtype
    length: int = 1


class Routine(NamedTuple):
    """`function(n, inputs)` returns arrays by name. Those named as an input replace that input."""

    name: str
    inputs: dict[str, Array]
    function: Callable[[Any, dict[str, Tensor]], dict[str, Tensor]]


class Routines(NamedTuple):
    """What one sweep of a kernel calls."""

    sweep: Sweep
    measure: Routine | None  # from a whole row to its row values
    main: Routine  # updates a piece, or adds it to a tile's partial results
    usual: Routine | None  # `main`, for steps on which the rare conditions are false
    judge: Routine | None  # says whether a weight is beyond the optimizer's reach
    restart: Routine | None  # sets the slow weights to the weights

    @property
    def all(self) -> list[Routine]:
        return [x for x in (self.judge, self.restart, self.measure, self.main, self.usual) if x]


def _common_inputs(variant: Variant) -> dict[str, Array]:
    program, names = variant.rule.program, table.pointers(variant)
    inputs = {names[slot]: Array(dtype, EACH) for slot, dtype in variant.dtypes}
    inputs |= dict.fromkeys(program.coefficients, Array(variant.working_dtype))
    return inputs | dict.fromkeys((*program.facts, *program.totals), Array(torch.float64))


def _unpacked(
    variant: Variant, n: Any, inputs: Mapping[str, Tensor], row_values: Iterable[str] = ()
) -> tuple[leaf.Tensors, leaf.Values]:
    program, dtype = variant.rule.program, variant.working_dtype
    tensors = {slot: inputs[name] for slot, name in table.pointers(variant).items()}
    names = *program.coefficients, *program.facts, *program.totals, *row_values
    values = {name: inputs[name].to(dtype) for name in names}
    for name in row_values if variant.rows == "pairs" else ():
        is_real = torch.arange(n, dtype=torch.int32, device=values[name].device) % 2 == 0
        values[name] = torch.where(is_real, values[name][0], values[name][1])
    return tensors, values | {"like": tensors["grad"].new_empty(0, dtype=dtype)}


def _measure(variant: Variant, sweep: Sweep, n: Any, inputs: dict[str, Tensor]) -> leaf.Values:
    tensors, values = _unpacked(variant, n, inputs)
    if variant.long:
        values["like"] = values["like"].double()
    row_values = leaf.measured(variant.rule, sweep, tensors, values, ndim=1)
    return {name: x.to(variant.working_dtype) for name, x in row_values.items()}


def _reduce(variant: Variant, sweep: Sweep, n: Any, inputs: dict[str, Tensor]) -> leaf.Values:
    tensors, values = _unpacked(variant, n, inputs, sweep.rows.outputs)
    # float64 is three times slower on the CPU, where the host can see an overflow and sum again.
    if sweep is variant.rule.program.norm and variant.target.runs_behind:
        values["like"] = values["like"].double()
    results = leaf.reduced(variant.rule, sweep, tensors, values, ndim=1)
    return {
        name: leaf.COMBINE[operation](inputs[name], results[name])
        for name, _, operation in sweep.reductions
    }


def _update(variant: Variant, sweep: Sweep, n: Any, inputs: dict[str, Tensor]) -> leaf.Values:
    tensors, values = _unpacked(variant, n, inputs, sweep.rows.outputs)
    new = leaf.advanced(variant.rule, sweep, tensors, values, inputs["noise"])
    return {table.pointers(variant)[slot]: x.expand(n) for slot, x in new.items()}


def _judge(variant: Variant, sweep: Sweep, n: Any, inputs: dict[str, Tensor]) -> leaf.Values:
    tensors, _ = _unpacked(variant, n, inputs, ())
    return {"is_far": overwritten.elements(tensors, inputs).to(variant.working_dtype).amax()}


def _restart(variant: Variant, sweep: Sweep, n: Any, inputs: dict[str, Tensor]) -> leaf.Values:
    tensors, _ = _unpacked(variant, n, inputs, ())
    slow = overwritten.weights(tensors).to(variant.slots["slow_buffer"])
    return {table.pointers(variant)["slow_buffer"]: slow}


def of(variant: Variant, spread: bool) -> list[Routines]:
    """Return the routines of each sweep that is not over rows.

    With `spread`, the values of whole rows come repeated for each element, so that one piece can
    cover several rows.
    """
    program, common = variant.rule.program, _common_inputs(variant)
    lengths = {"whole": EACH if spread else 1, "runs": 1, "pairs": 2, "columns": EACH}
    row_value = Array(variant.working_dtype, lengths[variant.rows])

    def routine(name: str, function: Any, sweep: Sweep, inputs: dict[str, Array]) -> Routine:
        return Routine(name, common | inputs, functools.partial(function, variant, sweep))

    result = []
    for sweep in program.kernel_sweeps:
        name, inputs = sweep.elements.call.__name__, dict.fromkeys(sweep.rows.outputs, row_value)
        measure = usual = judge = restart = None
        if variant.rows == "whole" and sweep.rows.outputs:
            measure = routine(f"measure_for_{name}", _measure, sweep, {})
        if sweep.reductions:
            inputs |= {x.name: Array(torch.float64) for x in sweep.reductions}
            main = routine(name, _reduce, sweep, inputs)
        else:
            inputs["noise"] = Array(torch.int32, EACH)
            main = routine(name, _update, sweep, inputs)
            if program.rare:
                usual = routine("usual_update", _update, program.usual, inputs)
            if not reach.obstacle(variant.rule):
                limits = dict.fromkeys(reach.LIMITS, Array(variant.working_dtype))
                judge = routine("judge", _judge, sweep, limits)
                restart = routine("restart", _restart, sweep, {})
        result.append(Routines(sweep, measure, main, usual, judge, restart))
    return result
