"""The pure sweeps of one leaf. The pytree step, the kernels and the eager path all run these.

`tensors` has real tensors by slot. `values` has all else that a lowered function may read, by name.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import precision
from ranger_compiled.ir import Rule
from ranger_compiled.ir.lower import Sweep

State = dict[str, Any]
Tensors = Mapping[str, Tensor]
Values = dict[str, Any]

IDENTITY = {"sum": 0.0, "max": -math.inf}
COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"sum": torch.add, "max": torch.maximum}


def buffers(rule: Rule, param: Tensor, state_dtype: torch.dtype | None) -> State:
    """Return zeroed buffers, laid out as `param` is. The first step sets the slow weights."""
    return {
        name: torch.zeros((), dtype=dtype, device=param.device)
        if name in rule.program.single
        else torch.zeros_like(param, dtype=dtype)
        for name, dtype in precision.state_dtypes(rule, param.dtype, state_dtype).items()
    }


def as_real(x: Tensor) -> Tensor:
    """View a complex tensor with a last dimension of real and imaginary parts."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def row_values(sweep: Sweep, values: Values) -> Values:
    """Return the row values of `sweep`, from the results of its row sweeps in `values`."""
    dtype, results = values["like"].dtype, sweep.rows.call(**values)
    return {name: x.to(dtype) for name, x in zip(sweep.rows.outputs, results, strict=True)}


def _results(rule: Rule, sweep: Sweep, tensors: Tensors, values: Values) -> dict[str, Tensor]:
    function, dtype, loaded = sweep.elements, values["like"].dtype, {}
    for slot, name in rule.program.symbols.items():
        if name in function.inputs and slot not in rule.program.single:
            x = tensors[slot]
            if slot == "param" and "residual" in tensors:
                x = precision.join(x, tensors["residual"])
            loaded[name] = x if x.dtype == dtype else x.to(dtype)
    return dict(zip(function.outputs, function.call(**values, **loaded), strict=True))


def reduced(rule: Rule, sweep: Sweep, tensors: Tensors, values: Values, ndim: int) -> Values:
    """Return the reductions of `sweep` over these tensors. `values` must have its row values.

    `ndim` leaves out the dimension of real and imaginary parts, which `Row` keeps apart.
    """
    shape, results = tensors["grad"].shape, _results(rule, sweep, tensors, values)
    dims = list(range(1 if ndim > 1 else 0, ndim) if sweep.is_over_rows else range(len(shape)))
    for name, _, operation in sweep.reductions:
        x = results[name] if results[name].shape == shape else results[name].expand(shape)
        if dims and operation == "max" and 0 not in shape:
            x = x.amax(dims, keepdim=sweep.is_over_rows)
        elif dims:
            x = x.sum(dims, keepdim=sweep.is_over_rows)
            x = x if operation == "sum" else x + IDENTITY["max"]
        # These two may divide by a rounded reciprocal, whose residue in a mean Adam magnifies.
        if not sweep.is_over_rows or x.is_cuda or torch.compiler.is_compiling():
            x = x.to(precision.widest_dtype(x.device))
        results[name] = x
    return results


def squares(rule: Rule, grad: Tensor) -> Tensor:
    """Return the part of a clipping rule's `grad_squares` that is from one real gradient."""
    assert rule.program.norm
    like = grad.new_empty(0, dtype=precision.widest_dtype(grad.device))
    (total,) = reduced(rule, rule.program.norm, {"grad": grad}, {"like": like}, grad.ndim).values()
    return total


def measured(rule: Rule, sweep: Sweep, tensors: Tensors, values: Values, ndim: int) -> Values:
    """Return the row values of `sweep` for tensors of whole rows.

    It first runs each row sweep whose results are not yet in `values`.
    """
    for earlier in sweep.row_sweeps:
        if earlier.reductions[0].name not in values:
            ready = values | row_values(earlier, values) if earlier.rows.outputs else values
            values = values | reduced(rule, earlier, tensors, ready, ndim)
    return row_values(sweep, values)


def unused_rows(rule: Rule, like: Tensor) -> Values:
    """Return results to stand for the `Row` reductions of a leaf that does not use them."""
    return {x.name: like.new_zeros(()) for x in rule.program.reductions if x.scope == "Row"}


def advanced(
    rule: Rule,
    update: Sweep,
    tensors: Tensors,
    values: Values,
    noise: Tensor | None = None,
    rounding: Callable[[Tensor, Tensor], Tensor] = precision.round_stochastically,
) -> dict[str, Tensor]:
    """Return the next value of each slot that `update` changes, in the slot's own dtype."""
    param, new = tensors["param"], _results(rule, update, tensors, values)
    if "residual" in tensors:
        new["param"], new["residual"] = precision.split(new["param"], param.dtype)
    if too_wide := [slot for slot, x in new.items() if x.dtype != tensors[slot].dtype]:
        if noise is None:
            key = values["noise_key"]
            places = torch.arange(param.numel(), device=param.device).view(param.shape)
            noise = precision.noise(places + (key.long() if isinstance(key, Tensor) else int(key)))
        new |= {slot: rounding(new[slot], noise) for slot in too_wide}
    return new
