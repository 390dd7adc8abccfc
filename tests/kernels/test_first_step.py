"""The first step compiles, whatever else the process is doing or has suffered."""

import signal
import threading
from unittest import mock

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.functional import leaf
from ranger_compiled.kernels import cache, inductor, kernel
from tests.kernels.test_kernels import no_kernels  # noqa: F401
from tests.training import assert_same, parameters, python, train

pytestmark = pytest.mark.usefixtures("no_kernels")


def test_a_library_that_was_left_empty_is_built_again():
    script = """
import os, sys
from ranger_compiled import Ranger
from ranger_compiled.ir import spec
from tests.training import parameters, train
rule = spec.RANGER.edit({spec.g_bar: spec.g / 7})  # so that no other test has the library open
optimizer = train(Ranger(parameters(), rule=rule, compile=True), 7)
(batch,) = optimizer._engine.tracker.plan.batches
print(batch.kernel.module.kernel.__self__.__file__)
"""
    library = python("-c", script).strip()
    open(library, "w").close()
    assert python("-c", script).strip() == library


def test_ctrl_c_waits_for_a_compile_and_is_not_taken_for_its_failure():
    def killed(*_):
        signal.raise_signal(signal.SIGINT)
        finished.append(True)
        raise RuntimeError("the same key killed the C++ compiler")

    optimizer, finished = Ranger(parameters(), compile=True), []
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch.object(cache, "_compile", killed), pytest.raises(KeyboardInterrupt):
            train(optimizer, 1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert finished and not len(optimizer.state)
    assert_same(train(optimizer, 7), train(Ranger(parameters(), compile=True), 7))


def test_another_thread_can_run_a_compiled_function_meanwhile(monkeypatch):
    double, results, advanced = torch.compile(lambda x: x * 2, backend="eager"), [], leaf.advanced
    double(torch.ones(()))

    def while_tracing(*arguments):
        thread = threading.Thread(target=lambda: results.append(double(torch.ones(())).item()))
        thread.start(), thread.join()
        calls.append(None)
        return advanced(*arguments)

    calls = []
    monkeypatch.setattr(leaf, "advanced", while_tracing)
    train(Ranger(parameters(), compile=True), 1)
    assert calls and results == [2] * len(calls)


def test_the_default_device_does_not_matter():
    def run(default):
        optimizer = Ranger(parameters(), state_dtype=torch.bfloat16, compile=True)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = param.detach().sin()
        with torch.device(default):
            for _ in range(7):
                optimizer.step()
        return optimizer

    assert_same(run("meta"), run("cpu"))


def test_cpu_parameters_leave_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", asked := mock.Mock(return_value=0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", asked)
    getattr(torch._inductor.codecache.CacheBase.get_system, "cache_clear", lambda: None)()
    with torch._inductor.config.patch(fx_graph_cache=True):
        assert inductor.cache_path(b"key")
        train(Ranger(parameters(), compile=True), 1)
    asked.assert_not_called()


def test_the_noise_is_made_on_the_device_so_that_no_copy_waits():
    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not torch.is_tensor(result) or result.is_meta
            return result

    with Watch():
        assert kernel._noise.__wrapped__(torch.device("meta")).is_meta
