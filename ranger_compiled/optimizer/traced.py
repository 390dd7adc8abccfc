"""The step inside a user's `torch.compile`: one opaque op that calls the same engine.

Tracing the update would take many seconds for each model, and give slower kernels. The state and
the counts stay out of the graph, so neither warm-up nor a sync makes it recompile.
"""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime

from ranger_compiled import options
from ranger_compiled.functional import leaf

if TYPE_CHECKING:
    from ranger_compiled.optimizer.ranger import Ranger

_optimizers: "weakref.WeakValueDictionary[int, Ranger]" = weakref.WeakValueDictionary()
_handles = itertools.count()
_REST = [x for x in options.DEFAULTS if x not in (*options.REAL, "betas", "state_dtype", "seed")]


def register(optimizer: "Ranger") -> int:
    """Return the number by which a graph refers to `optimizer`."""
    handle = next(_handles)
    _optimizers[handle] = optimizer
    return handle


def _run(
    params: list[Tensor],
    grads: list[Tensor],
    reals: list[Tensor],
    rest: list[float],
    handle: int,
    positions: list[int],
) -> None:
    optimizer = _optimizers[handle]
    groups, values, constants = [], iter(reals), iter(rest)
    for group in optimizer.param_groups:
        now: dict[str, Any] = dict(zip(options.REAL, values, strict=False))
        now |= dict(zip(_REST, constants, strict=False))
        groups.append({**group, **now, "betas": (now["beta1"], now["beta2"])})
    optimizer._update(groups, zip(positions, params, grads, strict=True))


_library = torch.library.Library("ranger_compiled", "FRAGMENT")
_library.define(
    "step(Tensor(a!)[] params, Tensor[] grads, Tensor[] reals, float[] rest, SymInt handle, "
    "int[] positions) -> ()",
    tags=[torch.Tag.cudagraph_unsafe],  # the counts advance on the host
)
_library.impl("step", _run, "CompositeExplicitAutograd")
torch.library.register_fake("ranger_compiled::step", lambda *_: None)


def _expect_a_scheduler(frame: ComptimeContext) -> None:
    """Make symbolic the floats that schedulers change. Each would recompile at its first change."""
    with torch._dynamo.config.patch(assume_static_by_default=False):
        for name in ("lr", "beta1"):
            frame.get_local(name).is_dynamic()  # Dynamo decides when it first looks


def step(groups: list[dict[str, Any]], handle: int) -> None:
    """Record a step in the graph that is being traced."""
    params = [param for group in groups for param in group["params"]]
    positions = [i for i, param in enumerate(params) if param.grad is not None]
    params = [params[i] for i in positions]
    # The options go through the graph because Dynamo defers writes to a group until after it.
    reals, rest = [], [float(group[name]) for group in groups for name in _REST]
    for group in groups:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        comptime(_expect_a_scheduler)
        named = {**group, "lr": lr, "beta1": beta1, "beta2": beta2}
        for name in options.REAL:
            x = named[name]
            reals.append(x if isinstance(x, Tensor) else leaf.float_as_tensor(x, "cpu"))
    with torch.no_grad():
        torch.ops.ranger_compiled.step(
            params, [param.grad for param in params], reals, rest, handle, positions
        )
