"""The pure step over a pytree of tensors."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.functional import leaf, precision, schedule
from ranger_compiled.ir import Rule, extras, spec
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.ir.printer import tensor
from ranger_compiled.private import pytree


class _Leaf(NamedTuple):
    param: Tensor
    tensors: leaf.Tensors
    values: leaf.Values


def init(
    params: Any,
    *,
    state_dtype: torch.dtype | None = None,
    rule: Rule = spec.RANGER,
    adanorm: bool = False,
) -> Any:
    """Return the state for `params`: the same tree, with a dict of tensors at each leaf."""
    state_dtype = options.parse(rule, {"state_dtype": state_dtype}).state_dtype
    rule = extras.added(
        rule, ["adanorm"] if adanorm and "adanorm" not in rule.program.options else []
    )

    def state(param: Tensor) -> leaf.State:
        count = param.new_zeros((), dtype=torch.int64)
        return {"step": count, **leaf.buffers(rule, param, state_dtype)}

    return pytree.tree_map(state, params)


def step(
    params: Any,
    grads: Any,
    state: Any,
    *,
    rule: Rule = spec.RANGER,
    max_grad_norm: float | Tensor | None = None,
    **hyperparameters: Any,
) -> tuple[Any, Any]:
    """Return the parameters and the state after one step. No input is changed.

    Args:
        params: a pytree of tensors.
        grads: the same tree. A leaf whose gradient is None is left as it is.
        state: what `init` or the previous step returned.
        rule: the one that `init` was given.
        max_grad_norm: clips the gradients, and skips the step if their norm is not finite.
        **hyperparameters: those of `Ranger` and of the rule. The real-valued ones may be tensors.
    """
    options.check_rule(rule)
    rule, hyperparameters = extras.applied(rule, hyperparameters)
    settings = options.parse(rule, hyperparameters)
    if not isinstance(max_grad_norm, Tensor):
        max_grad_norm = options.max_grad_norm(max_grad_norm)
    weights, tree = pytree.tree_flatten(params)
    gradients, states = tree.flatten_up_to(grads), tree.flatten_up_to(state)
    live = [i for i, grad in enumerate(gradients) if grad is not None]
    if not live:
        return params, state
    if any(x.dtype == torch.bfloat16 for i in live for x in states[i].values()):  # as `init` was
        settings = options.parse(rule, {**hyperparameters, "state_dtype": torch.bfloat16})

    if max_grad_norm is not None:
        _lower_clipped(rule.text)
        rule = rule.clipped

    device = weights[live[0]].device
    if precision.widest_dtype(device) != torch.float64:  # which the schedule needs
        device = torch.device("cpu")
    counts = torch.stack([states[i]["step"].to(device) for i in live]) + 1
    if rule.program.reads_run_count:
        settings = settings.at(torch.stack([x["step"].to(device) for x in states]).max())
    coefficients = schedule.tensor_coefficients(rule, counts, settings)
    held = [{"grad": gradients[i], "param": weights[i], **states[i]} for i in live]
    for i, tensors in zip(live, held, strict=True):
        del tensors["step"]
        _check(rule, tensors, settings, f"leaf {i}")
    if max_grad_norm is not None:
        parts = [leaf.squares(rule, leaf.as_real(x["grad"])).to(device) for x in held]
        squares = functools.reduce(torch.add, parts)
        coefficients, _, is_skipped = schedule.clipped(coefficients, squares, max_grad_norm)
    rows = coefficients.unbind()
    leaves = [_leaf(rule, x, row, settings) for x, row in zip(held, rows, strict=True)]

    for sweep in rule.program.differentiable[:-1]:
        _reduce(rule, sweep, leaves)
    for i, count, one in zip(live, counts.unbind(), leaves, strict=True):
        old = {**states[i], "param": weights[i]}
        new = {"step": count.to(one.param.device), **_updated(rule, one)}
        if max_grad_norm is not None:
            new = {x: torch.where(is_skipped.to(y.device), old[x], y) for x, y in new.items()}
        weights[i] = new.pop("param")
        states[i] = {**states[i], **new}
    return pytree.tree_unflatten(weights, tree), pytree.tree_unflatten(states, tree)


@torch.compiler.assume_constant_result
def _lower_clipped(text: str) -> bool:
    """Have Dynamo run the lowering, which the rule then keeps, instead of tracing it."""
    return all(rule.clipped for rule in Rule.with_text(text))


def _check(rule: Rule, tensors: leaf.Tensors, settings: options.Options, label: str) -> None:
    param = tensors["param"]
    wanted = precision.state_dtypes(rule, param.dtype, settings.state_dtype)
    found = {slot: x.dtype for slot, x in tensors.items() if slot not in ("grad", "param")}
    if found != wanted:
        raise ValueError(
            f"{label} needs {wanted}, but has {found}. "
            "Make its state with init(), for this rule and this adanorm."
        )
    for slot, x in tensors.items():
        shape = () if slot in rule.program.single else tuple(param.shape)
        if tuple(x.shape) != shape or x.layout != torch.strided:
            raise ValueError(
                f"{label} has shape {tuple(param.shape)}, so its "
                f"{'gradient' if slot == 'grad' else slot} must be dense and of shape {shape}, "
                f"but it is {x.layout} of shape {tuple(x.shape)}"
            )


def _leaf(rule: Rule, tensors: leaf.Tensors, row: Tensor, settings: options.Options) -> _Leaf:
    param, program = tensors["param"], rule.program
    like = row.to(precision.working_dtype(param.dtype)).to(param.device)
    values = dict(zip(schedule.coefficient_names(rule), like.unbind(), strict=True))
    by_rows, facts = schedule.facts(rule, param, settings)
    for name, x in zip(program.facts, facts, strict=True):
        values[name] = tensor(x, like).to(like.dtype)
    for slot in program.single:
        values[program.symbols[slot]] = tensors[slot]
    if not by_rows:
        values.update(leaf.unused_rows(rule, like))
    values["like"] = like
    return _Leaf(param, {slot: leaf.as_real(x) for slot, x in tensors.items()}, values)


def _reduce(rule: Rule, sweep: Sweep, leaves: list[_Leaf]) -> None:
    """Add the results of `sweep` to the values of each leaf."""
    leaves = [x for x in leaves if sweep.reductions[0].name not in x.values]
    results = [
        leaf.reduced(rule, sweep, tensors, values | leaf.row_values(sweep, values), param.ndim)
        for param, tensors, values in leaves
    ]
    for name, scope, operation in sweep.reductions:
        parts = [result[name] for result in results]
        if scope == "Model":
            parts = [x.to(parts[0].device) for x in parts]
            parts = [functools.reduce(leaf.COMBINE[operation], parts)] * len(parts)
        for one, x in zip(leaves, parts, strict=True):
            one.values[name] = x if scope == "Row" else x.to(one.values["like"])


def _updated(rule: Rule, one: _Leaf) -> dict[str, Tensor]:
    update, single = rule.program.differentiable[-1], rule.program.next_single
    values = one.values | leaf.row_values(update, one.values)
    new = leaf.advanced(rule, update, one.tensors, values, rounding=precision.round_differentiably)
    for slot, x in new.items():
        if slot not in update.elements.fresh:
            x = x.expand_as(one.tensors["param"]).clone()
        new[slot] = torch.complex(x[..., 0], x[..., 1]) if one.param.is_complex() else x
    for slot, x in zip(single.outputs, single.call(**values), strict=True):
        new[slot] = x.clone()
    return new
