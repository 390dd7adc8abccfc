"""The step inside a user's `torch.compile`: one opaque op that calls the same engine.

Tracing the update would take many seconds for each model, and give slower kernels. The state and
the counts stay out of the graph, so neither warm-up nor a sync makes it recompile.
"""

import itertools
import operator
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options, private
from ranger_compiled.functional import schedule
from ranger_compiled.ir import spec
from ranger_compiled.runtime import memory

if TYPE_CHECKING:
    from ranger_compiled.optimizer.ranger import Ranger

_optimizers: "weakref.WeakValueDictionary[int, Ranger]" = weakref.WeakValueDictionary()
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


def register(optimizer: "Ranger") -> Registered:
    handle, rule = next(_handles), optimizer.rule
    _optimizers[handle] = optimizer
    reals = tuple(options.real_names(rule))
    scheduled = "lr", "beta1", *(name for name in reals if name not in spec.RANGER.options)
    return Registered(handle, reals, scheduled, tuple(x for x in rule.options if x not in reals))


def _run(
    params: list[Tensor],
    grads: list[Tensor],
    reals: list[Tensor],
    rest: list[float],
    handle: int,
    positions: list[int],
) -> None:
    optimizer = _optimizers[handle]
    names, groups, values, constants = optimizer._traced, [], iter(reals), iter(rest)
    for group in optimizer.param_groups:
        now: dict[str, Any] = dict(zip(names.reals, values, strict=False))
        now |= zip(names.constants, constants, strict=False)
        groups.append(group | options.as_group(now))
    optimizer._update(groups, Tensors(positions, params, grads))


_library = torch.library.Library("ranger_compiled", "FRAGMENT")
_library.define(
    "step(Tensor(a!)[] params, Tensor[] grads, Tensor[] reals, float[] rest, SymInt handle, "
    "int[] positions) -> ()",
    tags=[torch.Tag.cudagraph_unsafe],  # the counts advance on the host
)
_library.impl("step", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ranger_compiled::step", lambda *_: None)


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


def step(groups: list[dict[str, Any]], names: Registered) -> None:
    """Record a step in the graph that is being traced."""
    declare(names.handle, "step")
    params = [param for group in groups for param in group["params"]]
    positions = [i for i, param in enumerate(params) if param.grad is not None]
    params = [params[i] for i in positions]
    # The options go through the graph because Dynamo defers writes to a group until after it.
    reals, rest = [], [float(group[name]) for group in groups for name in names.constants]
    for group in groups:
        beta1, beta2 = group["betas"]
        for name in names.reals:
            option = beta1 if name == "beta1" else beta2 if name == "beta2" else group[name]
            if name in names.scheduled:  # or it would recompile at its first change
                private.comptime(private.make_symbolic)
            is_tensor = isinstance(option, Tensor)
            reals.append(option if is_tensor else schedule.float_as_tensor(option, "cpu"))
    with torch.no_grad():
        torch.ops.ranger_compiled.step(
            params, [param.grad for param in params], reals, rest, names.handle, positions
        )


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
