"""What a step asks of a GPU, and a rehearsal of the benchmarks that need one."""

import sys
from functools import partial

import pytest
import torch

from bench import __main__ as bench
from bench import gpu, launches, timing, workloads
from tests.gpu_simulation import graphs

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("name", ["ResNet-50", "MobileNetV2", "GPT-2", "1B decoder"])
def test_launches(name, monkeypatch):
    graphs.install(monkeypatch)
    shapes = sorted(
        {(1, *x[1:]) if len(x) > 1 else (min(x[0], 64),) for x in workloads.SHAPES[name]}
    )
    count = partial(launches.steady, shapes=shapes * 2, device="cpu", steps=1)
    plain = count(timing.ours).launches
    assert 1 <= plain <= 2
    assert count(partial(launches.rates_on, "cpu")).launches == plain + 2


def test_uploads_do_not_grow_with_the_rows():
    def uploads(rows):
        run = timing.Run(timing.ours, [(rows, 8)], "cpu")
        run.cycle(), run.assign(run.source)
        return launches.watched(run.step).uploads

    assert uploads(2) == uploads(500) != []


def test_aligned_rows_get_wide_stores_and_nothing_spills():
    for row in launches.instructions("cpu"):
        assert row["spills"] == 0, row
        assert (row["narrower stores"] == 0) == (row["case"] != "odd width"), row


@pytest.mark.parametrize("section", bench.ON_A_GPU, ids=lambda x: x.__name__)
def test_the_benchmark_runs(section, monkeypatch, tmp_path):
    graphs.install(monkeypatch)
    for name in workloads.SHAPES:
        monkeypatch.setitem(workloads.SHAPES, name, [(2, 8)])
    monkeypatch.setattr(gpu, "LARGE", gpu.LARGE[::3])
    monkeypatch.setattr(gpu, "SMALL", []), monkeypatch.setattr(gpu, "OTHERS", [])
    monkeypatch.setattr(gpu, "cold_and_warm", lambda *_, runs: [1.0] * runs)
    monkeypatch.setattr(gpu, "PROBE", 8)
    monkeypatch.setattr(torch.optim, "AdamW", lambda x, **_: torch.optim.SGD(x))
    monkeypatch.setattr(sys, "argv", ["bench", section.__name__, "--out", str(tmp_path)])
    monkeypatch.setitem(bench.SECTIONS, "cpu", bench.SECTIONS["cuda"])
    bench.main()
    assert '"rows": [\n' in (tmp_path / f"{section.__name__}-cpu.json").read_text()
