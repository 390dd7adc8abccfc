"""The pure step of one tensor. The pytree step, the kernels and the eager path all run this."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import precision
from ranger_compiled.ir import lower
from ranger_compiled.options import Options, for_schedule

State = dict[str, Any]


def buffers(param: Tensor, state_dtype: torch.dtype | None) -> State:
    """Return zeroed buffers, laid out as `param` is. The first step sets the slow weights."""
    dtypes = precision.state_dtypes(param.dtype, state_dtype)
    return {name: torch.zeros_like(param, dtype=dtype) for name, dtype in dtypes.items()}


def coefficients(t: int, options: Options) -> tuple[float, ...]:
    """Return the update's coefficients at step `t`, followed by the key for rounding noise."""
    key = precision.noise_key(t, options.seed) if options.state_dtype else 0
    return (*lower.schedule(t, *for_schedule(options)), key)


@torch.compiler.allow_in_graph
def float_as_tensor(x: float, device: torch.device | str) -> Tensor:
    """Pass a float on without fixing its value, in a node that AOTAutograd will not cache.

    If the caller also computes with the float, a hit in that cache loses its guard and freezes it.
    """
    # Dynamo keeps a float symbolic in a product, but recompiles for each value in `full`.
    return torch.ones((), dtype=torch.float64, device=device) * x


def tensor_coefficients(t: Tensor, options: Options) -> Tensor:
    """Return a float64 row of `coefficients` for each of the counts `t`, without reading them."""

    def as_tensor(x: Any) -> Tensor:
        if isinstance(x, Tensor):
            return x.reshape(()).to(t.device, torch.float64)
        if isinstance(x, int):
            return torch.full(
                (), x, dtype=torch.bool if type(x) is bool else t.dtype, device=t.device
            )
        return float_as_tensor(x, t.device)

    columns = lower.tensor_schedule(t, *[as_tensor(getattr(options, x)) for x in lower.OPTIONS])
    key = precision.noise_key(t, as_tensor(options.seed)) if options.state_dtype else t * 0
    return torch.stack([x.double().expand_as(t) for x in (*columns, key)], dim=-1)


def is_centred(shape: Sequence[int], options: Options) -> bool:
    """Say whether GC applies. A row of one element is left alone, or it would never move."""
    enough_dimensions = len(shape) > (3 if options.gc_conv_only else 1)
    return options.use_gc and enough_dimensions and math.prod(shape[1:]) > 1


def as_real(x: Tensor) -> Tensor:
    """View a complex tensor with a last dimension of real and imaginary parts."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def row_sums(grad: Tensor) -> Tensor:
    """Sum over all dimensions but the first. The result broadcasts against `as_real(grad)`."""
    dimensions = list(range(1, grad.ndim))
    return as_real(grad).sum(dimensions, keepdim=True, dtype=precision.working_dtype(grad.dtype))


def row_means(sums: Tensor, width: int) -> Tensor:
    """Divide exactly. The residue of a product with 1/width is one that Adam magnifies."""
    if sums.is_cuda or torch.compiler.is_compiling():  # both take that product, so widen it
        return lower.row_mean(sums.double(), width).to(sums.dtype)
    return lower.row_mean(sums, width)


def means_of(grad: Tensor) -> Tensor:
    """Return the means of a gradient whose rows are whole."""
    return row_means(row_sums(grad), math.prod(grad.shape[1:]))


def advance(
    update: Callable[..., Any],
    stored: Mapping[str, Tensor],
    grad: Tensor,
    mean: Tensor | None,
    row: Sequence[Any],
    noise: Tensor | None = None,
) -> dict[str, Tensor]:
    """Return the next value of each of the real tensors in `stored`, in its own dtype.

    `row` holds the coefficients. A buffer that this step does not need may be left out.
    """
    param = stored["param"]
    dtype = precision.working_dtype(param.dtype)
    wide = {name: x if x.dtype == dtype else x.to(dtype) for name, x in stored.items()}
    if "residual" in stored:
        wide["param"] = precision.join(param, stored["residual"])
    grad = grad if grad.dtype == dtype else grad.to(dtype)
    mean = mean if mean is None or mean.dtype == dtype else mean.to(dtype)
    *row, key = row
    results = update(
        *[wide.get(name) for name in lower.STORED], grad, 0 if mean is None else mean, *row
    )
    new = {name: x for name, x in zip(lower.STORED, results, strict=True) if name in stored}
    if "residual" in stored:
        new["param"], new["residual"] = precision.split(new["param"], param.dtype)
    if too_wide := [name for name, x in stored.items() if new[name].dtype != x.dtype]:
        if noise is None:
            places = torch.arange(param.numel(), device=param.device).view(param.shape)
            noise = precision.noise(places + (key.long() if isinstance(key, Tensor) else key))
        new |= {name: precision.round_stochastically(new[name], noise) for name in too_wide}
    return new
