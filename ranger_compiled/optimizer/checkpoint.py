"""The checkpoint format: tensors and plain values, the same for every device and mode."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.functional import leaf
from ranger_compiled.ir import Rule, spec
from ranger_compiled.optimizer import allocate, peers
from ranger_compiled.runtime import inputs

FORMAT_VERSION = 1
Group = dict[str, Any]


def marks(rule: Rule) -> Group:
    """Return what each group records beside its options. Distributed checkpoints keep no more."""
    if rule.buffers == spec.RANGER.buffers:
        return {"format_version": FORMAT_VERSION}
    return {"format_version": FORMAT_VERSION, "rule_buffers": rule.buffers}


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def write(rule: Rule, packed: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """Complete what `Optimizer.state_dict` has packed.

    Each trainable parameter gets an entry, at step 0 if need be, because a distributed checkpoint
    must hold the same buffers as the optimizer that it is loaded into.
    """
    states = {}
    for saved, group in zip(packed["param_groups"], groups, strict=True):
        saved |= options.plain(rule, group)
        for key, param in zip(saved["params"], group["params"], strict=True):
            if state := packed["state"].get(key):
                states[key] = {**state, "step": int(state["step"])}
            elif is_trainable(param):
                # Expanded zeros take no room, but a distributed checkpoint cannot load into them.
                like = (
                    param if dist.is_available() and dist.is_initialized() else param.new_empty(())
                )
                states[key] = {"step": 0}
                for name, x in leaf.buffers(rule, like, group["state_dtype"]).items():
                    states[key][name] = x if name in rule.program.single else x.expand(param.shape)
    return {**packed, "state": states}


def read(
    rule: Rule, checkpoint: dict[str, Any], groups: list[Group]
) -> tuple[list[Group], dict[Tensor, leaf.State]]:
    """Return the groups, and a private copy of the state. Raise if it does not fit `groups`."""
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            f"a checkpoint needs 'state' and 'param_groups', but has {list(checkpoint)[:5]}"
        )
    found, wanted = (
        [len(group["params"]) for group in x] for x in (checkpoint["param_groups"], groups)
    )
    if found != wanted:
        raise ValueError(
            f"the checkpoint's groups have {found} parameters, but the optimizer's have {wanted}"
        )
    keys = {key for group in checkpoint["param_groups"] for key in group["params"]}
    if strays := checkpoint["state"].keys() - keys:
        raise ValueError(
            f"the checkpoint has state for parameters that are in none of its groups: {strays}"
        )
    if checkpoint["state"] and not any(checkpoint["state"].values()):
        raise ValueError(
            "every state in the checkpoint is empty. "
            "To load a flattened one, call get_optimizer_state_dict first."
        )
    notice = ""
    if any("format_version" not in group for group in checkpoint["param_groups"]):
        checkpoint, notice = peers.convert(checkpoint, groups)

    new_groups, params, states, state_dtypes = [], [], [], []
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        saved = _checked_group(rule, saved, group)
        settings = options.Reader(rule).read(saved)
        if settings.state_dtype != group["state_dtype"]:
            notice = f"The checkpoint's state_dtype={settings.state_dtype} replaces "
            notice += f"{group['state_dtype']}. If torch.distributed.checkpoint read it, the state "
            notice += "may have been rounded: load again, with the same state_dtype."
        new_groups.append({**saved, **options.group_of(rule, settings), **marks(rule)})
        for key, param in zip(saved["params"], group["params"], strict=True):
            if state := checkpoint["state"].get(key):
                label = f"parameter {key} of the checkpoint"
                inputs.check_state(rule, state, param, label)
                if count := inputs.count(state["step"], label):
                    params.append(param)
                    states.append({**state, "step": count})
                    state_dtypes.append(settings.state_dtype)

    copies = allocate.states(rule, params, state_dtypes, torch.empty_like)
    _fill(copies, states, params)
    if notice:
        warnings.warn(notice, stacklevel=2)
    return new_groups, dict(zip(params, copies, strict=True))


def _checked_group(rule: Rule, saved: Group, group: Group) -> Group:
    """Return `saved`, with the values in `group` for any added options that it lacks."""
    if (version := saved.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade ranger-compiled."
        )
    if missing := options.defaults(spec.RANGER).keys() - saved.keys():
        raise ValueError(f"a group in the checkpoint lacks {', '.join(sorted(missing))}")
    if differing := {*saved.get("rule_buffers", spec.RANGER.buffers)} ^ {*rule.buffers}:
        raise ValueError(
            f"the checkpoint is from another rule: only one of the two has the buffer "
            f"{', '.join(sorted(differing))}. Build the optimizer with the rule of the saved run."
        )
    return {name: group[name] for name in options.defaults(rule)} | saved


@torch.inference_mode(False)  # the state has to outlive that mode
@torch.no_grad()
def _fill(copies: list[leaf.State], states: list[leaf.State], params: list[Tensor]) -> None:
    """Copy `states` into new ones. An entry of the user's own is copied if it is like a buffer."""
    for copy, state, param in zip(copies, states, params, strict=True):
        if "residual" in copy and "residual" not in state:
            copy["residual"].zero_()
        for name, x in state.items():
            if name != "step" and name in copy:
                copy[name].copy_(x)
            elif name != "residual":
                is_like = isinstance(x, Tensor) and x.shape == param.shape
                copy[name] = torch.empty_like(param, dtype=x.dtype).copy_(x) if is_like else x
