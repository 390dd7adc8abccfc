"""Check a leaf's tensors before they are trusted, and fit its state to its parameter."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import Rule
from ranger_compiled.options import Options
from ranger_compiled.runtime import memory, sharding


def check_param(rule: Rule, param: Tensor, options: Options) -> None:
    """Raise if `param` cannot be stepped."""
    precision.state_dtypes(rule, param.dtype, None)
    if sharding.is_flattened(param) and needs_shapes(rule, 4, options):
        raise ValueError(
            "FullyShardedDataParallel flattens parameters, so the shapes that gradient "
            "centralization and other reductions need are gone. Use fully_shard (FSDP2), or "
            "pass use_gc=False to a rule with no other reduction, and no max_grad_norm."
        )


def needs_shapes(rule: Rule, ndim: int, options: Options) -> bool:
    """Say whether flattening a parameter of `ndim` dimensions could change its update."""
    by_rows, *_ = rule.program.describe(ndim, 8, 16, *options.flags)
    return bool(by_rows or rule.program.totals or rule.program.norm)


def is_built(param: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(param)


def has_slow_weights(param: Tensor, state: leaf.State) -> bool:
    """Say whether `state` still describes `param`, which may be quantised, emptied or freed."""
    slow = state.get("slow_buffer")
    return is_whole(param) and isinstance(slow, Tensor) and slow.shape == param.shape


def is_whole(param: Tensor) -> bool:
    """Say whether `param` has its memory, and a dtype that can be stepped."""
    return param.dtype in precision.SUPPORTED and not memory.is_freed(sharding.local(param))


def _is_expanded(x: Tensor) -> bool:
    return (
        0 in x.stride()
        and x.numel() > 0
        and any(n > 1 and not x.stride(d) for d, n in enumerate(x.shape))
    )


def check_tensors(tensors: leaf.Tensors, label: str) -> None:
    """Raise unless a leaf's local tensors of elements can be read, and all but `grad` written."""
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
        if memory.is_freed(x):
            raise RuntimeError(f"the memory of the {name} of {label} has been freed")
    if param.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{label} was made in inference mode, so it is read-only. Clone it.")


def check_state(rule: Rule, state: leaf.State, param: Tensor, label: str) -> None:
    """Raise unless `state` has what the rule needs for `param`, but for dtypes and devices."""
    if missing := [name for name in ("step", *rule.buffers) if name not in state]:
        raise ValueError(
            f"the state of {label} is partial, or is another rule's: it lacks {', '.join(missing)}"
        )
    of_elements = param.shape, param.is_complex(), getattr(param, "placements", None)
    for name in (*rule.buffers, "residual") if "residual" in state else rule.buffers:
        x = state[name]
        shape, is_complex, placements = (
            ((), False, None) if name in rule.program.single else of_elements
        )
        if not isinstance(x, Tensor) or x.shape != shape or x.is_complex() != is_complex:
            found = f"{x.dtype} {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(
                f"{label} is {param.dtype} {tuple(param.shape)}, but its {name} is {found}, "
                f"where the rule needs a {'complex' if is_complex else 'real'} {tuple(shape)}"
            )
        if getattr(x, "placements", None) != placements:
            raise ValueError(
                f"the {name} of {label} is not sharded as the parameter is. "
                "Reshard checkpoints with torch.distributed.checkpoint."
            )


@torch.inference_mode(False)  # the state has to outlive the mode in which it was made
def fitted(rule: Rule, state: leaf.State, param: Tensor, options: Options) -> leaf.State:
    """Return `state` with its buffers on the device and in the dtypes that `param` needs now."""
    new = {name: x for name, x in state.items() if name != "residual"}
    for name, dtype in precision.state_dtypes(rule, param.dtype, options.state_dtype).items():
        x = state[name] if name in state else torch.zeros_like(param, dtype=dtype)
        new[name] = x.to(sharding.local(param).device, dtype, copy=x.is_inference())
    return new


def count(step: Any, label: str) -> int:
    """Return a step count as an int."""
    number = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(number, int | Real) or number < 0 or number % 1 != 0:
        raise ValueError(f"the step of {label} must be a whole number, 0 or more, but is {step!r}")
    return int(number)  # type: ignore[arg-type]
