import itertools

import mpmath
import pytest
import torch

from ranger_compiled.functional import leaf
from ranger_compiled.ir import lower, spec
from ranger_compiled.options import Options, for_schedule

STEPS = 1, 2, 5, 6, 7, 100, 10**4, 10**6, 2**24 + 1, 10**9


def exact(t, beta1, beta2):
    beta1, beta2 = mpmath.mpf(beta1), mpmath.mpf(beta2)
    top = 2 / (1 - beta2) - 1
    rho = top - 2 * t * beta2**t / (1 - beta2**t)
    ratio = (1 - beta2**t) * (rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho)
    r = mpmath.sqrt(ratio) if rho >= 5 else 1
    return [float(x) for x in (rho, r, 1 - beta1**t, 1 - beta2**t, r / (1 - beta1**t))]


@pytest.mark.parametrize("beta1", [0, 0.95, 1 - 1e-6])
@pytest.mark.parametrize("beta2", [0.0, 0.9, 0.999, 0.9999, 1 - 1e-6])
def test_scalars_match_fifty_digits(beta1, beta2):
    options = Options(lr=1.0, beta1=float(beta1), beta2=beta2, degenerated_to_sgd=True)
    scalars = lower.scalars(spec.rho_t, spec.r_t, spec.bias1, spec.bias2, spec.step_size)
    on_tensors = leaf.tensor_coefficients(torch.tensor(STEPS), options)
    for t, row in zip(STEPS, on_tensors.tolist(), strict=True):
        with mpmath.workdps(50):
            wanted = exact(t, beta1, beta2)
        assert scalars(t, *for_schedule(options)) == pytest.approx(wanted, rel=1e-9, abs=0)
        assert row[lower.COEFFICIENTS.index(spec.step_size)] == pytest.approx(
            wanted[-1], rel=1e-9, abs=0
        )
        assert row == pytest.approx([float(x) for x in leaf.coefficients(t, options)], rel=1e-9)


def test_the_in_place_update_equals_the_pure_one_in_every_branch():
    inputs = torch.rand(6, 9, dtype=torch.float64)
    for t, k, decouple, maximize, alpha, beta1 in itertools.product(
        (1, 2, 12), (1, 5), (True, False), (True, False), (0.0, 0.3, 1.0), (0.0, 0.9)
    ):
        options = Options(0.7, alpha, k, 5, True, 0.2, decouple, maximize=maximize, beta1=beta1)
        row = leaf.coefficients(t, options)[:-1]
        folded = lower.eager_update((None, *[int(x) if x in (0, 1) else None for x in row]))
        expected = lower.update(*inputs, *torch.tensor(row, dtype=torch.float64))
        scratch = inputs.clone()
        torch.testing.assert_close(folded(*scratch, *row), expected, rtol=1e-13, atol=1e-13)
        assert torch.equal(scratch[4:], inputs[4:])
