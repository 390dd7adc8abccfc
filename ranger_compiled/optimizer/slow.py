"""Move the slow weights into the model and out again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ranger_compiled.functional.leaf import State
from ranger_compiled.ir import Rule
from ranger_compiled.runtime import sharding


def check_rule(rule: Rule) -> None:
    if "slow_buffer" in rule.program.single:
        raise RuntimeError("this rule has no slow weights: its phi_t does not follow the weights")


def _stepped(states: Mapping[Tensor, State]) -> dict[Tensor, State]:
    """Before its first step, a parameter is its own slow weight."""
    return {param: state for param, state in states.items() if state and state["step"]}


@torch.no_grad()
def _overwrite(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Set the weights, and drop the copies of them that a forward pass would use instead."""
    if any(map(sharding.is_sharded, params)):
        sharding.drop_gathered_weights()
    for param, value in zip(params, values, strict=True):
        param.copy_(value)
    torch.clear_autocast_cache()


@contextlib.contextmanager
def shown(states: Mapping[Tensor, State]) -> Iterator[None]:
    stepped = _stepped(states)
    if any(map(sharding.is_flattened, stepped)):
        raise RuntimeError("slow_weights() cannot reach FSDP1's gathered weights. Use fully_shard.")
    with torch.no_grad():  # a DTensor cannot be detached in inference mode
        fast = [param.clone() for param in stepped]
    try:
        _overwrite(list(stepped), [state["slow_buffer"] for state in stepped.values()])
        yield
    finally:
        _overwrite(list(stepped), fast)


@torch.no_grad()
def reset(states: Mapping[Tensor, State]) -> None:
    for param, state in _stepped(states).items():
        state["slow_buffer"].copy_(param)
        if "residual" in state:
            state["residual"].zero_()
