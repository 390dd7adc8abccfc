"""What is compiled, when, and what happens if it cannot be."""

import contextlib
import functools
import gc
import logging
import weakref

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ranger_compiled import CompileError, EagerFallbackWarning, Ranger
from ranger_compiled.ir import spec
from ranger_compiled.kernels import cache, inductor, routines
from ranger_compiled.kernels.check import check
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.variant import Variant
from tests import rules
from tests.training import assert_same, parameters, python, set_gradients, train

FLOAT32 = tuple((slot, torch.float32) for slot in ("grad", *spec.STORED))
PLAIN = Variant(spec.RANGER, cache.TARGETS["cpu"], torch.device("cpu"), FLOAT32)


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(cache, "_kernels", {})
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def test_the_loops_are_inductors_own_text(monkeypatch):
    from torch._inductor.codegen.cpp import KernelGroup

    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines())

    written, finish = [], KernelGroup.codegen_group
    monkeypatch.setattr(
        KernelGroup, "codegen_group", lambda x: written.append(x.loops_code.getvalue()) or finish(x)
    )
    code = lines(PLAIN.target.generate(PLAIN).code)
    assert len(list(filter(None, written))) == 5
    assert all(lines(loops) in code for loops in written)


def test_a_step_allocates_no_tensor():
    optimizer = train(Ranger(parameters([(300, 1031), (67, 9), (9,)]), compile=True), 5)
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step(), optimizer.step()
    assert {x.name for x in profile.events()} == {"Optimizer.step#Ranger.step"}
    assert not any(x.cpu_memory_usage for x in profile.events())


def test_an_update_in_two_loops_is_refused(monkeypatch):
    """The second would read what the first had overwritten."""
    monkeypatch.setattr(inductor._Choices, "can_fuse", staticmethod(lambda *_: False))
    with pytest.raises(RuntimeError, match="did not fuse update into one loop"):
        PLAIN.target.generate(PLAIN)


def test_a_temporary_as_long_as_a_row_is_refused():
    def twice(n, inputs):
        heavy = inputs["g"].exp()  # on the CPU, Inductor stores this and does not repeat it
        return {"spread": (heavy - heavy.sum()).square().sum()}

    routine = routines.Routine("twice", {"g": routines.Array(torch.float64, routines.EACH)}, twice)
    with pytest.raises(RuntimeError, match="temporary as long as a row"):
        inductor.compiled(routine, torch.device("cpu"))


def test_slow_weights_are_neither_read_nor_written_between_syncs():
    """The first parameter's lie in a page that any access would fault on.

    Beside it is a parameter that syncs, or else enough others to fill a pack.
    """
    script = """
import ctypes, itertools, mmap, torch
from ranger_compiled import Ranger
from tests.training import assert_same, parameters, train

def make(compile, others, k):
    first, *rest = parameters([(16, 64)] * (1 + others))
    groups = [{"params": [first, *rest[1:]], "k": 12}, {"params": rest[:1], "k": k}]
    return train(Ranger(groups, compile=compile), 1), first

def protect(x, access):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.data_ptr()), x.nbytes, access)

for compile, (others, k) in itertools.product((True, False), [(1, 2), (4, 12)]):
    optimizer, first = make(compile, others, k)
    state = optimizer.state[first]
    page = torch.frombuffer(mmap.mmap(-1, first.nbytes), dtype=first.dtype).view_as(first)
    state["slow_buffer"] = page.copy_(state["slow_buffer"])
    protect(page, 0)
    train(optimizer, 10, start=1)
    protect(page, mmap.PROT_READ | mmap.PROT_WRITE)
    wanted, _ = make(compile, others, k)
    assert_same(train(optimizer, 1, start=11), train(wanted, 11, start=1))
"""
    python("-c", script)


def test_shapes_options_and_optimizers_share_kernels_and_nothing_leaks(device, caplog):
    shapes = [(2 + i, 17 + 16 * (i % 7)) for i in range(39)] + [(300, 305)]
    train(Ranger(parameters([shapes[0], shapes[-1]], device), compile=True), 1)
    caplog.set_level(logging.INFO, "ranger_compiled")
    caplog.clear()
    references = []
    for i in range(200):
        params = parameters([shapes[i % 40]], device)
        optimizer = train(Ranger(params, lr=1e-3 * i, k=1 + i % 7, compile=True), 2)
        references += map(weakref.ref, (optimizer, *params, optimizer.state[params[0]]["exp_avg"]))
    del optimizer, params
    gc.collect()
    assert not caplog.records
    assert not any(reference() is not None for reference in references)


def test_a_compile_is_logged_and_leaves_global_state_alone(no_kernels, caplog):
    def settings():
        configs = torch._inductor.config, torch._dynamo.config, torch.compiler.config
        return [x.get_config_copy() for x in configs], torch.get_rng_state().tolist()

    caplog.set_level(logging.INFO, "ranger_compiled")
    before = settings()
    train(Ranger(parameters(), compile=True), 1)
    assert "Compiling" in caplog.text
    assert settings() == before


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("first_step", ["under modes", "in a graph"])
def test_kernels_compile_wherever_the_first_step_is(no_kernels, device, first_step):
    optimizer = Ranger(parameters(device=device), compile=True)
    set_gradients(optimizer, 0)
    if first_step == "in a graph":
        torch.compile(optimizer.step, fullgraph=True)()
    else:
        with (
            deterministic(),
            torch.inference_mode(),
            torch.autocast(device),
            FlopCounterMode(display=False),
        ):
            optimizer.step()
    wanted = train(Ranger(parameters(), compile=False), 7)
    assert_same(train(optimizer, 6, start=1), wanted, tolerance=1e-6)


def test_a_miscompiled_kernel_is_caught_before_it_touches_a_parameter(no_kernels, monkeypatch):
    update = routines._update
    monkeypatch.setattr(
        routines, "_update", lambda *x: {k: 1.001 * y for k, y in update(*x).items()}
    )
    strict = Ranger(parameters(), degenerated_to_sgd=True, compile=True)
    with pytest.raises(CompileError, match="disagrees with eager"):
        train(strict, 1)
    assert_same(strict, Ranger(parameters()))
    with pytest.warns(EagerFallbackWarning, match="disagrees with eager") as warnings:
        lenient = train(Ranger(parameters()), 13)
    assert len(warnings) == 1
    assert_same(lenient, train(Ranger(parameters(), compile=False), 13))


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("eps_ptr[] = {coefficients", "eps_ptr[] = {0 * coefficients"),
        ("centred_ptr[] = {", "centred_ptr[] = {1 + "),
        ("*first_ptr || *sync_ptr", "*sync_ptr"),
        ("*first_ptr || *sync_ptr", "*first_ptr"),
        ("std::min(start + span, size)", "std::min(start + span, size + 1)"),
        ("i < n && i < 1024", "i < n && i < 512"),
        ("step.entry(COHORT, leaf)", "0"),
    ],
)
def test_the_check_sees_small_terms_and_every_kind_of_row_and_step(right, wrong):
    generated = cache.kernel(PLAIN).generated
    assert right in generated.source
    faulty = Kernel(PLAIN, generated._replace(source=generated.source.replace(right, wrong)))
    with pytest.raises(RuntimeError, match="disagrees with eager"):
        check(faulty)


def test_the_check_sees_a_wrong_reduction(monkeypatch):
    kernel, reduce = cache.kernel(PLAIN._replace(rule=rules.TOTALS)), Kernel.reduce
    monkeypatch.setattr(Kernel, "reduce", lambda *x: [1.001 * y for y in reduce(*x)])
    with pytest.raises(RuntimeError, match="disagrees with eager on model_sum"):
        check(kernel)


@pytest.mark.parametrize("rule", [spec.RANGER, rules.TOTALS], ids=["ranger", "totals"])
def test_the_kernels_give_the_same_bits_on_any_number_of_threads(rule):
    def run(threads):
        torch.set_num_threads(threads)
        params = parameters([(300, 1031), (5003, 9), (70001,)])
        return train(Ranger(params, rule=rule, compile=True), 7)

    before = torch.get_num_threads()
    try:
        assert_same(run(1), run(3))
    finally:
        torch.set_num_threads(before)


def test_without_a_compiler_it_trains_after_one_warning(tmp_path):
    script = """
import pytest
from ranger_compiled import CompileError, EagerFallbackWarning, Ranger
from tests.training import assert_same, parameters, train

with pytest.warns(EagerFallbackWarning, match="compiler") as warnings:
    optimizer = train(Ranger(parameters()), 13)
assert_same(optimizer, train(Ranger(parameters(), compile=False), 13))
with pytest.raises(CompileError, match="compiler"):
    train(Ranger(parameters(), compile=True), 1)
print(sum(x.category is EagerFallbackWarning for x in warnings), optimizer.explain())
"""
    output = python(
        "-c", script, CXX=str(tmp_path / "absent"), TORCHINDUCTOR_CACHE_DIR=str(tmp_path)
    )
    assert output.startswith("1 ")
    assert "eager: compiling failed" in output


def test_a_device_without_kernels_falls_back():
    with pytest.warns(EagerFallbackWarning, match="not for meta"):
        optimizer = train(Ranger(parameters(device="meta")), 7)
    assert {state["step"] for state in optimizer.state.values()} == {7}


def test_torch_compile_disable_is_honoured(no_kernels, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert_same(train(Ranger(parameters()), 7), train(Ranger(parameters(), compile=False), 7))
    assert not cache._kernels


def test_the_count_of_calls_does_not_grow_with_the_count_of_tensors(device, monkeypatch):
    optimizers = [Ranger(parameters([(5, 37), (9,)] * n, device), compile=True) for n in (1, 300)]
    for optimizer in optimizers:
        optimizer.explain()  # this compiles, and checks each kernel with calls of its own
    calls = []
    monkeypatch.setattr(Kernel, "prepare_update", lambda *_: functools.partial(calls.append, 1))
    for optimizer in optimizers:
        calls.clear()
        train(optimizer, 1)
        assert len(calls) == (1 if device == "cpu" else 2)
