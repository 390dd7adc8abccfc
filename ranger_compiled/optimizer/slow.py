"""Move the slow weights into the model and out again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.functional import leaf, overwritten, precision
from ranger_compiled.ir import Rule, reach
from ranger_compiled.runtime import inputs, ledger, restart, sharding


class _Stepped(NamedTuple):
    param: Tensor
    state: leaf.State
    reach: ledger.Entry | None
    alpha: float | Tensor


def has_lookahead(rule: Rule) -> bool:
    return "slow_buffer" in rule.buffers and "slow_buffer" not in rule.program.single


def check_rule(rule: Rule) -> None:
    if not has_lookahead(rule):
        raise RuntimeError("this rule has no slow weights: its phi_t does not follow the weights")


def check_reachable(states: Mapping[Any, Any]) -> None:
    if any(map(sharding.is_flattened, states)):
        raise RuntimeError("slow_weights() cannot reach FSDP1's gathered weights. Use fully_shard.")


def stepped(
    groups: list[dict[str, Any]], states: Mapping[Any, Any], reaches: ledger.Ledger
) -> list[_Stepped]:
    """Return the parameters that have slow weights. Before its first step, one is its own."""
    result = []
    for key, cohort in ledger.members(groups, states).items():
        found = ledger.on_host(reaches.find(key))
        _, alpha = options.lookahead(groups[key[1]])
        result += [_Stepped(*x, found, alpha) for x in cohort if inputs.has_slow_weights(*x)]
    return result


def _slow_weights(one: _Stepped) -> Tensor:
    """Return φ, but for the rows in which the next sync would restart it."""
    param, slow = one.param, one.state["slow_buffer"]
    if one.reach is not None:
        held = {**one.state, "param": param}
        local = {x: sharding.local(held[x]) for x in overwritten.SLOTS if x in held}
        tensors = {slot: leaf.as_real(x.to(local["param"].device)) for slot, x in local.items()}
        limits = dict(zip(reach.LIMITS, one.reach, strict=False))
        if restart.is_suspect(tensors, limits):
            slow = slow.to(local["param"].device, copy=True)
            tensors["slow_buffer"] = leaf.as_real(sharding.local(slow))
            restart.restart(tensors, limits, param.ndim)
    return precision.saturated(slow, param.dtype)


@contextlib.contextmanager
def _writing(leaves: Sequence[_Stepped]) -> Iterator[None]:
    """Drop the copies of the weights that a forward pass would use instead of them."""
    if any(sharding.is_sharded(x.param) for x in leaves):
        sharding.drop_gathered_weights()
    with torch.no_grad():
        yield
    torch.clear_autocast_cache()


@contextlib.contextmanager
def shown(leaves: Sequence[_Stepped]) -> Iterator[None]:
    with torch.no_grad():  # a DTensor cannot be detached in inference mode
        fast = [x.param.clone() for x in leaves]
    try:
        with _writing(leaves):
            for one in leaves:
                one.param.copy_(_slow_weights(one))
        yield
    finally:
        with _writing(leaves):
            for one, weights in zip(leaves, fast, strict=True):
                one.param.copy_(weights)


@torch.no_grad()
def reset(leaves: Sequence[_Stepped]) -> None:
    for param, state, *_ in leaves:
        state["slow_buffer"].copy_(param)
        if "residual" in state:
            state["residual"].zero_()


def sync(leaves: Sequence[_Stepped]) -> None:
    """Move φ towards θ, and set θ to it, as a step that syncs does last of all."""
    with _writing(leaves):
        for one in leaves:
            held = {**one.state, "param": one.param, "slow_buffer": _slow_weights(one)}
            slots = [x for x in overwritten.SLOTS if x in held]
            local = {x: leaf.as_real(sharding.local(held[x]).to(one.param.device)) for x in slots}
            theta = overwritten.weights(local)
            phi = local["slow_buffer"].to(theta.dtype)
            merged = torch.where(phi.isinf(), phi, phi + (one.alpha * (theta - phi)).view_as(phi))
            new = {"param": merged, "slow_buffer": merged}
            if "residual" in local:
                new["param"], new["residual"] = precision.split(merged, one.param.dtype)
            for slot, x in new.items():
                target = one.param if slot == "param" else one.state[slot]
                leaf.as_real(sharding.local(target)).copy_(x)
            torch.autograd.graph.increment_version(one.param)
