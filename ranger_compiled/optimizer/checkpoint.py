"""The checkpoint format: tensors and plain values, the same for every device and mode."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.engine import inputs
from ranger_compiled.functional import leaf
from ranger_compiled.optimizer import allocate, peers

FORMAT_VERSION = 1
Group = dict[str, Any]


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def write(packed: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """Complete what `Optimizer.state_dict` has packed.

    Each trainable parameter gets an entry, at step 0 if need be, because a distributed checkpoint
    must hold the same buffers as the optimizer that it is loaded into.
    """
    states = {}
    for saved, group in zip(packed["param_groups"], groups, strict=True):
        saved |= options.plain(group)
        for key, param in zip(saved["params"], group["params"], strict=True):
            if state := packed["state"].get(key):
                states[key] = {**state, "step": int(state["step"])}
            elif is_trainable(param):
                # Expanded zeros take no room, but a distributed checkpoint cannot load into them.
                like = (
                    param if dist.is_available() and dist.is_initialized() else param.new_empty(())
                )
                zeros = leaf.buffers(like, group["state_dtype"])
                states[key] = {
                    "step": 0,
                    **{name: x.expand(param.shape) for name, x in zeros.items()},
                }
    return {**packed, "state": states}


def read(
    checkpoint: dict[str, Any], groups: list[Group]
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

    new_groups, keyed = [], {}
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        if (version := saved.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, but this release reads version "
                f"{FORMAT_VERSION}. Upgrade ranger-compiled."
            )
        if missing := options.DEFAULTS.keys() - saved.keys():
            raise ValueError(f"a group in the checkpoint lacks {', '.join(sorted(missing))}")
        settings = options.read(saved)
        if settings.state_dtype != group["state_dtype"]:
            notice = f"The checkpoint's state_dtype={settings.state_dtype} replaces "
            notice += f"{group['state_dtype']}. If torch.distributed.checkpoint read it, the state "
            notice += "may have been rounded: load again, with the same state_dtype."
        new_groups.append({**saved, **settings.group(), "format_version": FORMAT_VERSION})
        for key, param in zip(saved["params"], group["params"], strict=True):
            if checkpoint["state"].get(key):
                keyed[param] = key, settings

    states = allocate.states({x: y.state_dtype for x, (_, y) in keyed.items()}, torch.empty_like)
    for param, (key, settings) in keyed.items():
        label = f"parameter {key} of the checkpoint"
        state = inputs.fitted(checkpoint["state"][key], param, settings, label)
        buffers = states.pop(param)
        if state["step"]:
            states[param] = {name: _copy(x, buffers.get(name), param) for name, x in state.items()}
    if notice:
        warnings.warn(notice, stacklevel=2)
    return new_groups, states


@torch.inference_mode(False)
def _copy(value: Any, buffer: Any, param: Tensor) -> Any:
    """Copy into `buffer`, or for an entry of the user's own, into the parameter's layout."""
    if not isinstance(value, Tensor) or value.shape != param.shape:
        return value
    if not isinstance(buffer, Tensor):
        buffer = torch.empty_like(param, dtype=value.dtype)
    return buffer.copy_(value.detach())
