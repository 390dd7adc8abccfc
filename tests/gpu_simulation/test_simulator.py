"""The simulator computes what a GPU would, and fails where a GPU could."""

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from triton.language.extra import libdevice

from tests.gpu_simulation import driver

pytestmark = pytest.mark.simulated

NAN, INF = float("nan"), float("inf")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def maths(xs, ys, out):
    i = tl.arange(0, 128)
    x = tl.load(xs + i)
    y = tl.load(ys + i)
    results = (
        libdevice.exp(x),
        tl.exp(x),
        libdevice.expm1(x),
        tl.log(x),
        libdevice.tanh(x),
        libdevice.pow(x, y),
        libdevice.sqrt(x),
        libdevice.rsqrt(x),
        tl.abs(x) / y,
        triton_helpers.maximum(x, y),
        triton_helpers.minimum(x, y),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + 128 * row + i, results[row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_maths_matches_torch(dtype):
    x, y = 3 * torch.randn(2, 128, dtype=dtype)
    x[:7] = torch.tensor([NAN, INF, -INF, 0, 1e-9, -2, 1])
    y[5:7] = torch.tensor([3, NAN])
    expected = [x.exp(), x.exp(), x.expm1(), x.log(), x.tanh(), x**y, x.sqrt(), x.rsqrt()]
    expected = torch.stack([*expected, x.abs() / y, x.maximum(y), x.minimum(y)])
    out = torch.empty_like(expected)
    maths[(1,)](x, y, out)
    tolerance = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(out, expected, rtol=tolerance, atol=0, equal_nan=True)


@triton.jit
def copy(source, target):
    i = tl.arange(0, 1024)
    tl.store(target + i, tl.load(source + i, eviction_policy="evict_first"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_casts_match_torch(dtype):
    x = torch.randn(1024) * torch.logspace(-42, 38, 1024)
    ties = [1 + torch.finfo(dtype).eps / 2, 1 + 3 * torch.finfo(dtype).eps / 2]
    x[:5] = torch.tensor([NAN, INF, -INF, *ties])
    narrow, wide = torch.empty(1024, dtype=dtype), torch.empty(1024)
    copy[(1,)](x, narrow)
    copy[(1,)](narrow, wide)
    assert_equal(narrow, x.to(dtype))
    assert_equal(wide, narrow.float())


@triton.jit
def divide(xs, ys, out):
    i = tl.arange(0, 128)
    x = tl.load(xs + i)
    y = tl.load(ys + i)
    tl.store(out + i, x / y)
    tl.store(out + 128 + i, tl.div_rn(x, y))


def test_only_div_rn_divides_exactly():
    x, y = torch.randn(2, 128)
    out = torch.empty(2, 128)
    divide[(1,)](x, y, out)
    assert_equal(out, torch.stack([x * (1 / y), x / y]))


@triton.jit
def sum_rows(addresses, out, width):
    row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    values = tl.load(addresses + row).to(out.dtype)
    total = tl.zeros([512], out.dtype.element_ty)
    for start in range(0, width, 512):
        i = start + tl.arange(0, 512)
        total += tl.load(values + i, i < width, other=0)
    tl.store(out + row, tl.sum(total))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_reduction_over_a_table_of_addresses(dtype):
    rows = torch.randint(-99, 99, (6, 1300), dtype=dtype)
    out = torch.empty(6, dtype=dtype)
    sum_rows[(1, 2, 3)](torch.tensor([row.data_ptr() for row in rows]), out, 1300, num_warps=8)
    assert_equal(out, rows.sum(1, dtype=dtype))
    launch = driver.launches[-1]
    assert (launch.name, launch.grid, launch.warps) == ("sum_rows", (1, 2, 3), 8)


@triton.jit
def mirror(scratch, out, BARRIER: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(scratch + i, i)
    if BARRIER:
        tl.debug_barrier()
    tl.store(out + i, tl.load(scratch + 127 - i))


@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier_gives_wrong_values(barrier):
    scratch, out = torch.zeros(2, 128, dtype=torch.int32)
    mirror[(1,)](scratch, out, barrier)
    assert (out.tolist() == list(reversed(range(128)))) == barrier


@triton.jit
def write_block_index(out):
    tl.store(out, tl.program_id(1))


def test_the_order_of_blocks_alternates():
    first, second = torch.empty(1), torch.empty(1)
    write_block_index[(1, 5)](first)
    write_block_index[(1, 5)](second)
    assert {first.item(), second.item()} == {0, 4}


@pytest.mark.parametrize("grid", [(0,), (1, 65536), (1, 1, 65536)])
def test_a_grid_outside_the_limits_raises(grid):
    with pytest.raises(RuntimeError, match="invalid grid"):
        write_block_index[grid](torch.empty(1))


@triton.jit
def copy_as_if_aligned(address, target):
    copy(tl.multiple_of(tl.load(address).to(target.dtype), 16), target)


def test_a_misaligned_wide_load_raises():
    x = torch.zeros(1025)
    with pytest.raises(RuntimeError, match="misaligned address"):
        copy_as_if_aligned[(1,)](torch.tensor([x[1:].data_ptr()]), torch.empty(1024))


@triton.jit
def run_assembly(out, CODE: tl.constexpr):
    i = tl.arange(0, 128)
    tl.store(out + i, tl.inline_asm_elementwise(CODE, "=r,r", [i], tl.int32, False, 1))


@pytest.mark.parametrize("threads", [5, 32])
def test_a_divergent_barrier_raises(threads):
    code = f"{{ .reg .pred p; setp.lt.s32 p, $1, {threads}; @p bar.sync 0; mov.b32 $0, 0; }}"
    with pytest.raises(RuntimeError, match="divergent barrier"):
        run_assembly[(1,)](torch.empty(128), code)


@pytest.mark.parametrize("code", ["brev.b32 $0, $1;", "add.sat.s32 $0, $1, $1;"])
def test_an_unknown_instruction_raises(code):
    with pytest.raises(NotImplementedError, match="unknown instruction"):
        run_assembly[(1,)](torch.empty(128), code)
