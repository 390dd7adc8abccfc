"""The step inside a user's `torch.compile`: one opaque op that calls the same engine.

Tracing the update would take many seconds for each model, and give slower kernels. The state and
the counts stay out of the graph, so neither warm-up nor a sync makes it recompile.
"""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options, private
from ranger_compiled.functional import schedule
from ranger_compiled.ir import Rule, extras, ranger21, spec
from ranger_compiled.optimizer import clipping
from ranger_compiled.runtime import memory
from ranger_compiled.runtime.engine import Clipped

if TYPE_CHECKING:
    from ranger_compiled.optimizer.base import RuleOptimizer

_optimizers: "weakref.WeakValueDictionary[int, RuleOptimizer]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class Tensors(NamedTuple):
    """The parameters that have a gradient, as a graph has them."""

    positions: list[int]
    params: list[Tensor]
    grads: list[Tensor]


class Registered(NamedTuple):
    """How a graph refers to an optimizer, and carries its options."""

    handle: int
    reals: tuple[str, ...]  # as tensors
    scheduled: tuple[str, ...]  # those of `reals` that are expected to change
    constants: tuple[str, ...]


def register(optimizer: "RuleOptimizer", rule: Rule) -> Registered:
    handle = next(_handles)
    _optimizers[handle] = optimizer
    return named(handle, rule)


def named(handle: int, rule: Rule) -> Registered:
    base = ranger21.DEFAULTS if ranger21.is_ranger21(rule) else spec.DEFAULTS | extras.DEFAULTS
    reals = tuple(options.real_names(rule))
    scheduled = "lr", "beta1", *(name for name in reals if name not in base)
    return Registered(handle, reals, scheduled, tuple(x for x in rule.options if x not in reals))


def _run(
    params: list[Tensor],
    grads: list[Tensor],
    reals: list[Tensor],
    rest: list[float],
    handle: int,
    positions: list[int],
    thresholds: Sequence[Tensor | None] = (),
) -> None:
    optimizer = _optimizers[handle]
    names, groups, values, constants = optimizer._traced, [], iter(reals), iter(rest)
    for group, threshold in itertools.zip_longest(optimizer.param_groups, thresholds):
        now: dict[str, Any] = {
            name: x.item() if x.is_cpu else x for name, x in zip(names.reals, values, strict=False)
        }
        now |= zip(names.constants, constants, strict=False)
        now[clipping.KEY] = None if threshold is None else threshold.item()
        groups.append(group | options.as_group(now))
    optimizer._update(groups, Tensors(positions, params, grads))


def _like_found(params: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    """Return room for the norm and the count of skipped steps, where a graph expects them."""
    on_gpu = params and params[0].is_cuda
    norm = torch.empty((), dtype=torch.float64, device=params[0].device if on_gpu else "cpu")
    return norm, torch.empty_like(norm, dtype=torch.int64)


def _run_clipped(*arguments: Any) -> tuple[Tensor, Tensor]:
    _run(*arguments)
    params, _, _, _, handle, *_ = arguments
    (norm, skipped), found = _like_found(params), _optimizers[handle]._clipped
    return norm.copy_(found.grad_norm), skipped.copy_(found.skipped_steps)


_ARGUMENTS = (
    "Tensor(a!)[] params, Tensor[] grads, Tensor[] reals, float[] rest, SymInt handle, "
    "int[] positions"
)
_TAGS = [torch.Tag.cudagraph_unsafe]  # each step has work for the host
_library = torch.library.Library("ranger_compiled", "FRAGMENT")
_library.define(f"step({_ARGUMENTS}) -> ()", tags=_TAGS)
_library.define(f"clipped_step({_ARGUMENTS}, Tensor?[] thresholds) -> (Tensor, Tensor)", tags=_TAGS)
_library.impl("step", _run, "CompositeExplicitAutograd")
_library.impl("clipped_step", _run_clipped, "CompositeExplicitAutograd")
torch.library.register_fake("ranger_compiled::step", lambda *_: None)
torch.library.register_fake("ranger_compiled::clipped_step", _like_found)


# A graph does not know that the op changes the state. So none may both step and read the state.
_uses: "weakref.WeakKeyDictionary[torch.fx.Graph, dict[int, str]]" = weakref.WeakKeyDictionary()


def _keep_apart(frame: Any) -> None:
    """For `comptime`: end the graph if it has put the optimizer `handle` to the other `use`."""
    handle, use = (frame.get_local(name).as_python_constant() for name in ("handle", "use"))
    if _uses.setdefault(frame.graph(), {}).setdefault(handle, use) != use:
        frame.graph_break("one graph cannot both call Ranger.step() and read the optimizer's state")


def declare(handle: int, use: str) -> None:
    """Say that the graph that is being traced is about to "step", or to "read" the state."""
    private.comptime(_keep_apart)


def step(groups: list[dict[str, Any]], names: Registered, clipped: Clipped) -> None:
    """Record a step in the graph that is being traced."""
    declare(names.handle, "step")
    params = [param for group in groups for param in group["params"]]
    positions = [i for i, param in enumerate(params) if param.grad is not None]
    params = [params[i] for i in positions]
    # The options go through the graph because Dynamo defers writes to a group until after it.
    reals, rest = [], []
    for group in groups:
        for name in names.constants:
            rest.append(float(options.meant(name, group[name])))
        beta1, beta2 = group["betas"]
        for name in names.reals:
            option = beta1 if name == "beta1" else beta2 if name == "beta2" else group[name]
            if name in names.scheduled:  # or it would recompile at its first change
                private.comptime(private.make_symbolic)
            reals.append(_as_tensor(options.meant(name, option)))
    thresholds = [_as_tensor(group.get(clipping.KEY)) for group in groups]
    arguments = params, [param.grad for param in params], reals, rest, names.handle, positions
    with torch.no_grad():
        if all(x is None for x in thresholds):
            torch.ops.ranger_compiled.step(*arguments)
        else:
            found = torch.ops.ranger_compiled.clipped_step(*arguments, thresholds)
            clipped.grad_norm, clipped.skipped_steps = found


def _as_tensor(option: Any) -> Tensor | None:
    is_number = option is not None and not isinstance(option, Tensor)
    return schedule.float_as_tensor(option, "cpu") if is_number else option


def zero_grad(groups: list[dict[str, Any]], set_to_none: bool) -> None:
    for group in groups:
        for param in group["params"]:
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                with torch.no_grad():
                    param.grad.zero_()


def _tied(tensors: list[Tensor]) -> set[int]:
    return memory.overlapping(list(map(memory.address, tensors)), list(map(memory.extent, tensors)))


def check_ties(traced: list[Tensor], params: list[Tensor]) -> None:
    """Raise if a graph would step one weight's memory in place of another's.

    Where weights are tied, it rebuilds all in their storage from one, at the offsets that they had.
    Where they are not, it may step a copy of each, and write one over the other.
    """
    if all(map(operator.is_, traced, params)):
        return
    storages = [x.untyped_storage().data_ptr() for x in traced]
    tied = _tied(traced)
    if _tied(params) - tied:
        raise RuntimeError(
            "weights were tied after this step was compiled, and torch.compile does not notice. "
            "Call torch.compiler.reset() after tying them."
        )
    shifts: dict[int, set[int]] = {storages[i]: set() for i in tied}
    for storage, x, param in zip(storages, traced, params, strict=True):
        if storage in shifts and x.numel():
            shifts[storage].add(x.data_ptr() - param.data_ptr())  # not 0 if the graph has a copy
    if any(len(found) > 1 for found in shifts.values()):
        raise RuntimeError(
            "weights that shared a storage were untied after this step was compiled, and "
            "torch.compile does not notice. Call torch.compiler.reset() after untying them."
        )
