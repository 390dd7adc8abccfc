import itertools

import mpmath
import pytest
import torch

from ranger_compiled import options
from ranger_compiled.functional import leaf, schedule
from ranger_compiled.ir import spec
from ranger_compiled.ir.spec import RANGER
from ranger_compiled.runtime.context import foldable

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
    given = {"lr": 1.0, "betas": (beta1, beta2), "degenerated_to_sgd": True}
    settings, program = options.parse(RANGER, given), RANGER.program
    scalars = program.scalars(spec.rho_t, spec.r_t, spec.bias1, spec.bias2, spec.step_size)
    on_tensors = schedule.tensor_coefficients(RANGER, torch.tensor(STEPS), settings)
    for t, row in zip(STEPS, on_tensors.tolist(), strict=True):
        with mpmath.workdps(50):
            wanted = exact(t, beta1, beta2)
        assert scalars(t, *settings.of_rule) == pytest.approx(wanted, rel=1e-9, abs=0)
        step_size = row[program.coefficients.index("step_size")]
        assert step_size == pytest.approx(wanted[-1], rel=1e-9, abs=0)
        assert row == pytest.approx(schedule.coefficients(RANGER, t, settings), rel=1e-9)


def test_the_in_place_update_equals_the_pure_one_in_every_branch():
    program, inputs = RANGER.program, torch.rand(6, 9, dtype=torch.float64)
    fixed = {"lr": 0.7, "degenerated_to_sgd": True, "weight_decay": 0.2}
    choices = {"k": (1, 5), "alpha": (0, 0.3, 1), "betas": ((0, 0.999), (0.9, 0.999))}
    choices |= dict.fromkeys(["weight_decouple", "maximize"], (True, False))

    def updated(update, row):
        *stored, g_bar = scratch = inputs.clone()
        tensors = dict(zip(program.symbols, stored, strict=True))
        values = dict(zip(program.coefficients, row, strict=True)) | {"g_bar": g_bar, "like": g_bar}
        new = tensors | leaf.advanced(RANGER, update, tensors, values)
        assert torch.equal(scratch[[0, -1]], inputs[[0, -1]])
        return new

    for t, *chosen in itertools.product((1, 2, 12), *choices.values()):
        settings = options.parse(RANGER, fixed | dict(zip(choices, chosen, strict=True)))
        row = program.schedule(t, *settings.of_rule)
        folded = program.eager(foldable(row) + (None,) * len(program.facts))[-1]
        wanted = updated(program.sweeps[-1], torch.tensor(row, dtype=torch.float64))
        torch.testing.assert_close(updated(folded, row), wanted, rtol=1e-13, atol=1e-13)
