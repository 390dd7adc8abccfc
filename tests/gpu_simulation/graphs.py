"""Stand-ins for CUDA's graphs, streams and events, over the simulated GPU."""

import contextlib
import itertools
import time
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from ranger_compiled import options
from tests.gpu_simulation import driver

aten = torch.ops.aten


class Graph(TorchDispatchMode):
    """Records ops and launches with their tensors. It fails on an upload, or a read by the host."""

    def __init__(self):
        super().__init__()
        self.nodes, self._made_on_host = [], []

    def _check(self, arguments):
        for x in filter(torch.is_tensor, tree_leaves(arguments)):
            is_a_buffer = not x.untyped_storage().resizable()
            is_a_literal = any(x.untyped_storage() is y for y in self._made_on_host)
            assert not (is_a_buffer or is_a_literal), "the recording has an upload"

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert op is not aten._local_scalar_dense.default, "the host read the device"

        def run():
            return op(*arguments, **keywords or {})

        if op is aten.lift_fresh.default:
            self._made_on_host.append(arguments[0].untyped_storage())
        if op.is_view or op.namespace == "profiler":
            return run()
        self._check(arguments)
        if op._schema.is_mutable:  # a capture records, and does not run
            self.nodes.append(run)
            return arguments[0] if op._schema.returns else None
        results = run()

        def again():
            for old, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
                old.copy_(new)

        self.nodes.append(again)
        return results

    def record_launch(self, run, arguments):
        self._check(arguments)
        self.nodes.append(lambda keep=arguments: run())

    @torch.no_grad()
    def replay(self):
        for node in self.nodes:
            node()


@contextlib.contextmanager
def _capture(graph):
    with (
        mock.patch.object(torch.cuda, "is_initialized", lambda: True),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        mock.patch.object(torch.Tensor, "tolist", None),
        mock.patch.object(driver, "submit", graph.record_launch),
        graph,
    ):
        yield


class _Event:
    def __init__(self, **_):
        self.time = None

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class _Stream:
    """Every third is the one that captures, as one of torch's 32 is."""

    _handed_out = itertools.count()

    def __init__(self, device=None):
        self.captures = next(self._handed_out) % 3 == 0

    def wait_event(self, event):
        assert event.time, "the event was never recorded"


@contextlib.contextmanager
def _on(stream):
    if stream.captures:
        yield
        return
    with (
        _disable_current_modes(),
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: False),
    ):
        yield


def install(monkeypatch):
    """Have `torch.cuda.graph` record, and take options that are tensors to be on the GPU."""
    stand_ins = {"CUDAGraph": Graph, "graph": _capture, "Event": _Event, "Stream": _Stream}
    stand_ins |= {"current_stream": _Stream, "stream": _on}
    for name, x in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, x)
    monkeypatch.setattr(options, "_is_readable", lambda x: False)
