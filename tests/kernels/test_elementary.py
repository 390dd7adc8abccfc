import math

import pytest
import sympy
import torch

from ranger_compiled import Ranger
from ranger_compiled.ir import spec


@pytest.mark.cpp
@pytest.mark.parametrize("name", ["exp", "log"])
def test_a_kernel_has_them_to_a_few_last_places_over_all_of_float32(name):
    bits = torch.arange(-(2**31), 2**31, 9973).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1, 1e-45, 88.72, 88.73, -103.9, math.inf, -math.inf])
    param = torch.zeros(len(bits) + len(edges))
    param.grad = torch.cat([bits, edges])
    rule = spec.RANGER.edit({spec.theta_t: getattr(sympy, name)(spec.g)})
    Ranger([param], rule=rule, compile=True).step()
    wanted = getattr(param.grad.double(), name)().float()
    torch.testing.assert_close(param, wanted, rtol=4e-7, atol=2e-45, equal_nan=True)
