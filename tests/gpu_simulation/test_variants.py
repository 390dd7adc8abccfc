"""Whole steps through every kind of Triton kernel, against eager ones."""

import itertools
import re

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.kernels import triton
from tests import rules
from tests.gpu_simulation import driver
from tests.training import assert_same, joined, parameters, snapshot, train

pytestmark = pytest.mark.simulated
WIDTHS = 40, 600, 2504  # one for each height of tile


def laid_out(rows, width, dtype):
    """Return parameters whose runs in memory have `width` real elements."""
    if rows == "pairs":
        return parameters([(3, width // 2)], dtype=dtype.to_complex())
    shape = {"whole": (3, width), "runs": (2, 3, width), "columns": (3, width)}[rows]
    (x,) = parameters([shape], dtype=dtype)
    return [x if rows == "whole" else x.detach().transpose(0, 1).requires_grad_()]


def compare(make, steps=7, tolerance=1e-5, **options):
    """Return the variants of the kernels that took the same steps as the eager path."""
    options |= {"lr": 0.1, "k": 3, "degenerated_to_sgd": True}
    compiled = Ranger(make(), compile=True, **options)
    kernels = compiled.explain().kernels  # their checks launch them too
    before = len(driver.launches)
    train(compiled, steps)
    assert {x.ptx for x in driver.launches[before:]} <= {x.ptx for x in driver.launches[:before]}
    assert len(driver.launches) - before >= steps * len(kernels) > 0
    eager = train(Ranger(make(), compile=False, **options), steps)
    assert_same(joined(snapshot(compiled)), joined(snapshot(eager)), tolerance=tolerance)
    return [kernel.variant for kernel in kernels]


@pytest.mark.parametrize(
    ("rows", "width", "aligned"),
    list(itertools.product(["whole", "runs", "pairs", "columns"], WIDTHS, [True, False])),
)
def test_each_layout_width_and_alignment(rows, width, aligned):
    (variant,) = compare(lambda: laid_out(rows, width + 2 * (not aligned), torch.float32))
    assert rows in variant
    assert ("aligned" in variant) == aligned


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
def test_each_dtype(dtype, aligned):
    compare(lambda: laid_out("whole", 600 + (not aligned), dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_bf16_state(dtype):
    compare(lambda: laid_out("whole", 600, dtype), tolerance=0.05, state_dtype=torch.bfloat16)


@pytest.mark.parametrize("rows", ["whole", "columns"])
@pytest.mark.parametrize("name", rules.ALL)
def test_each_kind_of_rule(name, rows):
    compare(lambda: laid_out(rows, 600, torch.float32), tolerance=1e-4, rule=rules.ALL[name])


def test_one_launch_steps_leaves_of_all_widths_and_more_tiles_than_one_axis_holds(monkeypatch):
    monkeypatch.setattr(triton, "_TALLEST_GRID", 7)
    shapes = [(5, 3), (0, 5), (130, 2), (9, 129), (2, 1025), (4099,)]
    assert len(compare(lambda: parameters(shapes))) == 1
    assert driver.launches[-1].grid == (1, 7, 2)


@pytest.mark.parametrize("rows", ["whole", "runs", "columns"])
def test_aligned_rows_get_wide_stores_and_usual_steps_their_own_kernel(rows):
    optimizer = Ranger(laid_out(rows, 2504, torch.float32), compile=True)
    for steps, wanted in (6, 4 + 3), (1, 3):
        train(optimizer, steps)
        stores = re.findall(r"st\.global\S*", driver.launches[-1].ptx)
        assert sum("v4" in x for x in stores) >= wanted
    assert sum("v4" in x for x in stores) == 3


def test_a_gradient_that_moves_to_an_unaligned_address_changes_kernel():
    pair = [train(Ranger(parameters([(4, 64)]), compile=x), 7) for x in (True, False)]
    for optimizer in pair:
        (param,) = optimizer.state
        param.grad = torch.ones(257)[1:].view(4, 64).copy_(param.grad)
        optimizer.step()
    assert_same(*pair, tolerance=1e-6)
