"""Find the weights that lie beyond the optimizer's reach, and so were written by someone else."""

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir import reach

SLOTS = "param", "residual", "slow_buffer", "exp_avg_sq"  # those that are read


def weights(tensors: leaf.Tensors) -> Tensor:
    """Return θ in the working dtype."""
    param = tensors["param"]
    if "residual" in tensors:
        return precision.join(param, tensors["residual"])
    return param.to(precision.working_dtype(param.dtype))


def elements(tensors: leaf.Tensors, limits: leaf.Values) -> Tensor:
    """Say of each weight whether it is beyond `limits`, which has a tensor for each of `LIMITS`."""
    theta, dtype = weights(tensors), tensors["param"].dtype
    phi, v = tensors["slow_buffer"].to(theta.dtype), tensors["exp_avg_sq"].to(theta.dtype)
    fixed, moment, weight, steps = (limits[name] for name in reach.LIMITS)
    bound = fixed + weight * phi.abs() + torch.where(moment > 0, moment * v.sqrt(), 0)

    # Each step rounds, and so does a perturbation that is added and taken away again.
    unit = torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 2)
    drift = steps * unit
    bound = bound + drift * (1 + drift) * (phi.abs() + bound) + steps * min(unit, 1e-4)

    # A number written over an infinity or a NaN is beyond any bound. A NaN is not worth keeping.
    return ~((theta - phi).abs() < bound) & (theta != phi) & (theta == theta)
