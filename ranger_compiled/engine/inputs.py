"""Check a parameter's tensors before their addresses are trusted, and fit its state to it."""

import operator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine import layout, sharding
from ranger_compiled.functional import leaf, precision
from ranger_compiled.options import Options


def labels(groups: list[dict[str, Any]], params: list[Tensor]) -> list[str]:
    """Name parameters: by the names that they were given, or else by their places."""
    names = {
        id(param): group["param_names"][place]
        if place < len(group.get("param_names", ()))
        else f"parameter {place} of group {index}"
        for index, group in enumerate(groups)
        for place, param in enumerate(group["params"])
    }
    return [names[id(param)] for param in params]


def check_param(param: Tensor, options: Options) -> None:
    """Raise if `param` cannot be stepped."""
    precision.state_dtypes(param.dtype, None)
    if options.use_gc and sharding.is_flattened(param):
        raise ValueError(
            "FullyShardedDataParallel flattens parameters, so the rows that gradient "
            "centralization needs are gone. Use fully_shard (FSDP2), or pass use_gc=False."
        )


def _is_expanded(x: Tensor) -> bool:
    return (
        0 in x.stride()
        and x.numel() > 0
        and any(n > 1 and not x.stride(d) for d, n in enumerate(x.shape))
    )


def is_freed(x: Tensor) -> bool:
    """Say whether the storage of `x` has shrunk, so that some of its elements are gone."""
    end = x.storage_offset() * x.element_size() + layout.extent(x)
    return x.untyped_storage().nbytes() < end and x.numel() > 0


def check_tensors(tensors: dict[str, Tensor], label: str) -> None:
    """Raise unless the local tensors of one parameter can be read, and all but `grad` written."""
    param = tensors["param"]
    for name, x in tensors.items():
        if x.layout != torch.strided:
            raise RuntimeError(
                f"Ranger cannot use sparse tensors, but the {name} of {label} is {x.layout}. "
                "For an embedding, pass sparse=False."
            )
        if (x.shape, x.device, x.is_complex()) != (param.shape, param.device, param.is_complex()):
            raise RuntimeError(
                f"{label} is {param.dtype} {tuple(param.shape)} on {param.device}, "
                f"but its {name} is {x.dtype} {tuple(x.shape)} on {x.device}"
            )
        if name != "grad" and _is_expanded(x):
            raise RuntimeError(
                f"the {name} of {label} is expanded, so it cannot be written. Clone it."
            )
        if is_freed(x):
            raise RuntimeError(f"the memory of the {name} of {label} has been freed")
    if param.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{label} was made in inference mode, so it is read-only. Clone it.")


def check_apart(leaves: list[dict[str, Tensor]], labels: list[str]) -> None:
    """Raise if a buffer starts where another does, or a parameter. Parameters may be tied."""
    owners: dict[int, tuple[str, str]] = {}
    for tensors, label in zip(leaves, labels, strict=True):
        for name, x in tensors.items():
            if name != "grad" and x.numel() and (start := x.data_ptr()):
                if (other := owners.get(start)) and {name, other[0]} != {"param"}:
                    raise RuntimeError(
                        f"the {name} of {label} shares memory with the {' of '.join(other)}. "
                        "Clone it."
                    )
                owners[start] = name, label


def check_ties(traced: list[Tensor], params: list[Tensor]) -> None:
    """Raise if a graph would step one weight's memory in place of another's.

    Where weights are tied, it rebuilds all in their storage from one, at the offsets that they had.
    """
    if all(map(operator.is_, traced, params)):
        return
    storages = [x.untyped_storage().data_ptr() for x in traced]
    shifts: dict[int, set[int]] = {storages[i]: set() for i in layout.sharing_memory(traced)}
    for storage, x, param in zip(storages, traced, params, strict=True):
        if storage in shifts and x.numel():
            shifts[storage].add(x.data_ptr() - param.data_ptr())  # not 0 if the graph has a copy
    if any(len(found) > 1 for found in shifts.values()):
        raise RuntimeError(
            "weights that shared a storage were untied after this step was compiled, and "
            "torch.compile does not notice. Call torch.compiler.reset() after untying them."
        )


@torch.inference_mode(False)  # the state has to outlive the mode in which it was made
def fitted(state: dict[str, Any], param: Tensor, options: Options, label: str) -> leaf.State:
    """Return `state` with its buffers on the device and in the dtypes that `param` needs now."""
    dtypes = precision.state_dtypes(param.dtype, options.state_dtype)
    if missing := [name for name in ("step", *dtypes) if name != "residual" and name not in state]:
        raise ValueError(f"the state of {label} is partial: it lacks {', '.join(missing)}")
    new = {name: x for name, x in state.items() if name != "residual"}
    for name, dtype in dtypes.items():
        x = state[name] if name in state else torch.zeros_like(param, dtype=dtype)
        if (
            not isinstance(x, Tensor)
            or x.shape != param.shape
            or x.is_complex() != param.is_complex()
        ):
            found = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{label} is {param.dtype} {tuple(param.shape)}, but its {name} is {found}"
            )
        if getattr(x, "placements", None) != getattr(param, "placements", None):
            raise ValueError(
                f"the {name} of {label} is not sharded as the parameter is. "
                "Reshard checkpoints with torch.distributed.checkpoint."
            )
        new[name] = x.to(sharding.local(param).device, dtype, copy=x.is_inference())
    return new | {"step": _count(state["step"], label)}


def _count(step: Any, label: str) -> int:
    """Return a step count as an int."""
    number = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(number, Real) or number < 0 or number % 1 != 0:
        raise ValueError(f"the step of {label} must be a whole number, 0 or more, but is {step!r}")
    return int(number)  # type: ignore[call-overload]
