"""The pure step over a pytree of tensors."""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ranger_compiled import options
from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import lower


def init(params: Any, *, state_dtype: torch.dtype | None = None) -> Any:
    """Return the state for `params`: the same tree, with a dict of tensors at each leaf."""
    options.parse({"state_dtype": state_dtype})

    def state(param: Tensor) -> leaf.State:
        return {"step": param.new_zeros((), dtype=torch.int64), **leaf.buffers(param, state_dtype)}

    return pytree.tree_map(state, params)


def step(params: Any, grads: Any, state: Any, **hyperparameters: Any) -> tuple[Any, Any]:
    """Return the parameters and the state after one step. No input is changed.

    Args:
        params: a pytree of tensors.
        grads: the same tree. A leaf whose gradient is None is left as it is.
        state: what `init` or the previous step returned.
        **hyperparameters: those of `Ranger`. The real-valued ones may be tensors.
    """
    settings = options.parse(hyperparameters)
    leaves, tree = pytree.tree_flatten(params)
    gradients, states = tree.flatten_up_to(grads), tree.flatten_up_to(state)
    live = [i for i, grad in enumerate(gradients) if grad is not None]
    if not live:
        return params, state
    if any(states[i]["exp_avg"].dtype == torch.bfloat16 for i in live):  # as `init` was asked
        settings = options.parse({**hyperparameters, "state_dtype": torch.bfloat16})

    device = leaves[live[0]].device
    counts = torch.stack([states[i]["step"].to(device) for i in live]) + 1
    rows = leaf.tensor_coefficients(counts, settings)
    for i, count, row in zip(live, counts.unbind(), rows.unbind(), strict=True):
        param, grad = leaves[i], gradients[i]
        stored = {"param": param, **{name: x for name, x in states[i].items() if name != "step"}}
        for name, x in {**stored, "gradient": grad}.items():
            if x.shape != param.shape or x.layout != torch.strided:
                raise ValueError(
                    f"leaf {i} has shape {tuple(param.shape)}, so its {name} must be dense and "
                    f"of that shape, but it is {x.layout} of shape {tuple(x.shape)}"
                )
        wanted = {"param": param.dtype, **precision.state_dtypes(param.dtype, settings.state_dtype)}
        if (found := {name: x.dtype for name, x in stored.items()}) != wanted:
            raise ValueError(
                f"leaf {i} needs {wanted}, but has {found}. Make its state with init()."
            )
        mean = None
        if leaf.is_centred(param.shape, settings):
            mean, width = leaf.means_of(grad), math.prod(param.shape[1:])
            if isinstance(width, torch.SymInt):  # an exported program may meet rows of one element
                mean = torch.where(mean.new_ones(()).mul(cast(int, width)) > 1, mean, 0)
        new = leaf.advance(
            lower.differentiable_update,
            {name: leaf.as_real(x) for name, x in stored.items()},
            leaf.as_real(grad),
            mean,
            row.to(param.device, precision.working_dtype(param.dtype)).unbind(),
        )
        if param.is_complex():
            new = {name: torch.complex(x[..., 0], x[..., 1]) for name, x in new.items()}
        leaves[i] = new.pop("param")
        states[i] = {"step": count.to(param.device), **new}
    return pytree.tree_unflatten(leaves, tree), pytree.tree_unflatten(states, tree)
