"""The private names of torch that make a step quicker, each with what to do if it is gone."""

import importlib
import operator
from typing import Any

import torch
from torch import Tensor


def _find(module: str, name: str, otherwise: Any) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return otherwise


def _traits(x: Any) -> tuple[Any, ...] | None:
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        return None
    lazy = x.is_conj(), x.is_neg(), x.is_inference(), not x.data_ptr()
    return type(x), x.dtype, x.device, x.shape, x.stride(), lazy, torch.is_inference_mode_enabled()


class _PythonGuard:
    def __init__(self, *tensors: Tensor, **_: Any) -> None:
        self._expected = list(map(_traits, tensors))

    def check(self, *tensors: Any) -> bool:
        return list(map(_traits, tensors)) == self._expected


_Guard = _find("torch", "_C._dynamo.guards.TensorGuards", _PythonGuard)
passes = _find("torch", "_C._dynamo.guards.TensorGuards.check", _PythonGuard.check)


def guard(*tensors: Tensor) -> Any:
    """Return a guard. Tensors like these in type, dtype, device, shape and strides `passes` it."""
    return _Guard(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _copy_one_by_one(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


copy_each = _find("torch", "_foreach_copy_", _copy_one_by_one)
increment_version = _find("torch", "_C._increment_version", torch.autograd.graph.increment_version)
backward_pass = _find("torch", "_C._current_graph_task_id", lambda: -1)  # -1 outside one
comptime = _find("torch._dynamo.comptime", "comptime", lambda _: None)
pytree = _find("torch", "utils._pytree", None)  # only `functional` needs it

_GLOBAL_PRE_HOOKS = _find("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)
_GLOBAL_POST_HOOKS = _find("torch.optim.optimizer", "_global_optimizer_post_hooks", True)


def may_be_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Say whether a hook or the profiler may want to see a step."""
    return bool(
        getattr(optimizer, "_optimizer_step_pre_hooks", True)
        or getattr(optimizer, "_optimizer_step_post_hooks", True)
        or _GLOBAL_PRE_HOOKS
        or _GLOBAL_POST_HOOKS
        or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    )


def make_symbolic(frame: Any) -> None:
    """For `comptime`: keep Dynamo from fixing the value of the float in the local `option`."""
    with torch._dynamo.config.patch(assume_static_by_default=False):
        frame.get_local("option").is_dynamic()  # Dynamo decides when it first looks
