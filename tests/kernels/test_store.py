"""Generated source outlives the process, for as long as it is right."""

import pytest
import torch
from torch._inductor import codecache, config

from ranger_compiled import CompileError
from ranger_compiled.kernels import cache, store
from ranger_compiled.kernels.variant import Generated
from tests import rules
from tests.kernels.test_kernels import PLAIN
from tests.training import python

SOME = Generated("graph", "code", "source")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """Move the stored source, and leave Inductor's own files where they are."""
    path = store._path
    monkeypatch.setattr(store, "_path", lambda x: path(x) and tmp_path / path(x).name)
    monkeypatch.setattr(cache, "_kernels", {})
    return tmp_path


def test_a_second_process_does_not_trace():
    script = """
import sys
from ranger_compiled import Ranger
from ranger_compiled.kernels import cache
from tests.training import parameters, train

if sys.argv[1] == "second":
    cache.TARGETS["cpu"].generate = None
print(train(Ranger(parameters(), compile=True), 7).param_groups[0]["params"][0].tolist())
"""
    assert python("-c", script, "first") == python("-c", script, "second")


def test_other_code_settings_or_tools_do_not_get_it(folder, monkeypatch):
    store.put(PLAIN, SOME)
    assert store.get(PLAIN) == SOME
    assert store.get(PLAIN._replace(rows="runs")) is None
    assert store.get(PLAIN._replace(rule=rules.CAUTIOUS)) is None
    for setting in ({"cpp.simdlen": 256}, {"fx_graph_cache": False}):
        with config.patch(setting):
            assert store.get(PLAIN) is None
    with torch.compiler.config.patch(force_disable_caches=True):
        assert store.get(PLAIN) is None
    with monkeypatch.context() as patch:
        patch.setattr(codecache, "torch_key", lambda: b"another torch")
        assert store.get(PLAIN) is None


def test_a_package_that_changes_under_a_process_stores_nothing(folder, monkeypatch):
    store.put(PLAIN, SOME._replace(code="old"))
    monkeypatch.setattr(store, "_read_package", lambda: [b"an edited spec"])
    store.put(PLAIN, SOME._replace(code="mixed"))
    monkeypatch.setattr(store, "_IMPORTED", [b"an edited spec"])  # as the next process finds it
    assert store.get(PLAIN) is None
    assert ["old" in path.read_text() for path in folder.iterdir()] == [True]


@pytest.mark.parametrize("text", ['["gra', "null", '["a", "b"]', '["a", "b", "kernel = max"]'])
def test_a_damaged_file_is_replaced(folder, text):
    store._path(PLAIN).write_text(text)
    kernel = cache.kernel(PLAIN)
    assert store.get(PLAIN) == kernel.generated
    assert "load_pybinding" in kernel.generated.source


def test_a_kernel_that_fails_its_check_is_not_kept(folder, monkeypatch):
    monkeypatch.setattr(cache, "check", lambda _: 1 / 0)
    with pytest.raises(CompileError):
        cache.kernel(PLAIN)
    assert not [*folder.iterdir()]
