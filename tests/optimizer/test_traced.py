"""`step()` inside the user's `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ranger_compiled import Ranger
from tests.training import assert_same, parameters, params_of, set_gradients, snapshot, train


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("inductor")


@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize(
    "target", [lambda x: x.step, lambda x: lambda: x.step()], ids=["step", "caller"]
)
def test_a_scheduled_run_is_the_same_with_no_break_and_at_most_two_compiles(
    device, counter, lr, target
):
    def run(wrap):
        params = parameters(device=device)
        optimizer = Ranger(
            [{"params": params[:2]}, {"params": params[2:], "k": 4}], lr(0.1), compile=True
        )
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=30)
        step = wrap(target(optimizer))
        return train(optimizer, 25, step=lambda: (step(), scheduler.step()))

    assert_same(run(torch.compile(fullgraph=True, backend=counter)), run(lambda f: f))
    assert 1 <= counter.frame_count <= 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo has seen the floats too early")
def test_floats_that_first_change_at_different_steps_compile_once(counter):
    def run(wrap):
        optimizer = Ranger([{"params": [x]} for x in parameters()], lr=0.1, compile=True)
        thaw = [lambda t, i=i: float(t > 2 * i) for i in range(4)]
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, thaw)
        step = wrap(optimizer.step)
        train(optimizer, 9, step=lambda: (step(), scheduler.step()))
        optimizer.param_groups[2]["betas"] = 0.8, 0.999
        return train(optimizer, 3, start=9, step=step)

    assert_same(run(torch.compile(fullgraph=True, backend=counter)), run(lambda f: f))
    assert counter.frame_count == 1
    assert torch._dynamo.config.assume_static_by_default


@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_a_float_that_decays_inside_the_graph_keeps_decaying(first):
    def run(wrap):
        optimizer = Ranger(parameters([(8,)]), lr=0.1, degenerated_to_sgd=True, compile=True)

        @wrap
        def step():
            if first:
                optimizer.param_groups[0]["lr"] *= 0.5
            optimizer.step()
            if not first:
                optimizer.param_groups[0]["lr"] *= 0.5

        return train(optimizer, 5, step=step)

    torch.compiler.reset()
    ours = run(torch.compile(fullgraph=True))
    assert ours.param_groups[0]["lr"] == 0.1 / 32
    assert_same(ours, run(lambda f: f))


def test_a_subclass_may_keep_its_groups_behind_a_property(counter):
    class Wrapped(Ranger):
        param_groups = property(lambda x: x._groups, lambda x, new: setattr(x, "_groups", new))

    optimizer = train(Wrapped(parameters(), compile=True), 3)
    train(optimizer, 4, start=3, step=torch.compile(optimizer.step, backend=counter))
    assert_same(optimizer, train(Ranger(parameters(), compile=True), 7))


def test_a_third_beta_is_refused(counter):
    optimizer = train(Ranger(parameters(), compile=True), 1)
    optimizer.param_groups[0]["betas"] = 0.9, 0.99, 0.5
    with pytest.raises(ValueError, match=r"betas must be two|too many values"):
        torch.compile(optimizer.step, backend=counter)()


def test_options_set_inside_the_graph_apply_to_that_step(counter):
    def run(wrap):
        optimizer = Ranger(parameters(), compile=True)

        @wrap
        def step(lr):
            optimizer.param_groups[0].update(lr=lr, maximize=True)
            optimizer.step()
            optimizer.param_groups[0]["maximize"] = False
            return params_of(optimizer)[0].sum()  # must see the stepped weights

        sums = []
        train(optimizer, 9, step=lambda: sums.append(step(0.1 * (1 + len(sums)))))
        return optimizer, sums

    (ours, sums), (plain, wanted) = (
        run(torch.compile(fullgraph=True, backend=counter)),
        run(lambda f: f),
    )
    assert_same(ours, plain)
    torch.testing.assert_close(sums, wanted)


def test_a_backend_that_copies_the_parameters_and_a_missing_gradient(counter):
    def run(wrap):
        optimizer = Ranger(parameters(dtype=torch.bfloat16), lr=0.1, compile=True)
        step = wrap(optimizer.step)
        for t in range(14):
            set_gradients(optimizer, t)
            if t % 3 == 0:
                params_of(optimizer)[1].grad = None
            step()
        return optimizer

    assert_same(run(torch.compile(fullgraph=True, backend="aot_eager")), run(lambda f: f))


def test_hooks_run_in_a_compiled_step(counter):
    optimizer, calls = Ranger(parameters(), compile=True), torch.zeros(())
    optimizer.register_step_post_hook(lambda *_: (calls.add_(1), None)[1])
    train(optimizer, 7, step=torch.compile(optimizer.step, fullgraph=True, backend=counter))
    assert calls == 7
    assert_same(optimizer, train(Ranger(parameters(), compile=True), 7))


@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_it_composes_with_a_compiled_model_clipping_and_accumulation(
    device, counter, compiled_autograd
):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2)
        ).to(device)
        optimizer = Ranger(model.parameters(), lr=0.1, compile=True)

        @wrap
        def iteration(first, second):
            model(first).square().mean().backward()
            model(second).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(13):
            iteration(torch.randn(4, 8, device=device), torch.randn(4, 8, device=device))
        return optimizer

    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        ours = run(torch.compile(backend=counter))
    assert_same(ours, run(lambda f: f), tolerance=1e-5)
    assert any("ranger_compiled.step" in graph.code for graph in counter.graphs)


def refused_as_untied():
    if torch.__version__ < "2.13":  # it may notice first, in its own words
        return pytest.raises((RuntimeError, AssertionError, ValueError))
    return pytest.raises(RuntimeError, match="untied")


def test_weights_untied_after_the_compile_are_refused_until_a_reset(device, counter):
    def tied(wrap):
        first, second = parameters([(3, 4)] * 2, device)
        second.data = first.data
        optimizer = Ranger([first, second], lr=0.1, compile=True)
        step = wrap(optimizer.step)
        train(optimizer, 7, step=step)
        second.data = second.data.clone()
        return optimizer, step

    (optimizer, step), (wanted, _) = tied(torch.compile(backend=counter)), tied(lambda f: f)
    with refused_as_untied():
        step()
    assert_same(optimizer, wanted)
    torch.compiler.reset()
    assert_same(train(optimizer, 6, start=7, step=step), train(wanted, 6, start=7))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("change", ["leave the storage", "swap partners"])
def test_other_changes_to_a_storage_with_ties_are_refused(device, counter, backend, change):
    def tied(wrap):
        flat = torch.arange(36.0, device=device).view(3, 3, 4)
        params = [torch.nn.Parameter(flat[i]) for i in (0, 0, 1, 1, 2)]
        optimizer = Ranger(params, lr=0.1, compile=True)
        step = wrap(optimizer.step)
        return train(optimizer, 7, step=step), step

    (optimizer, step), (wanted, _) = tied(torch.compile(backend=backend)), tied(lambda f: f)
    assert_same(optimizer, wanted)
    _, second, third, _, last = params_of(optimizer)
    if change == "swap partners":
        second.data, third.data = third.data, second.data
    else:
        last.data = last.data.clone()
    before = snapshot(optimizer)
    with refused_as_untied():
        step()
    assert_same(optimizer, before)


def test_a_graph_clips_skips_and_reads_what_it_found(device, counter):
    def run(wrap):
        optimizer = Ranger(parameters(device=device), lr=0.1, max_grad_norm=1, compile=True)
        found = []

        @wrap
        def step():
            optimizer.step()
            return optimizer.grad_norm * 2, optimizer.skipped_steps + 0

        for t in range(14):
            set_gradients(optimizer, t)
            params_of(optimizer)[0].grad[0, 0] = torch.inf if t in (4, 9) else 1
            optimizer.param_groups[0]["max_grad_norm"] = 1.0 + t
            found.append((*step(), optimizer.grad_norm, optimizer.skipped_steps))
        return optimizer, found

    (ours, found), (plain, wanted) = (
        run(torch.compile(fullgraph=True, backend=counter)),
        run(lambda f: f),
    )
    assert_same(ours, plain)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert ours.skipped_steps == 2
    assert counter.frame_count <= 2


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_is_no_graph_break(counter, set_to_none):
    optimizer = Ranger(parameters(), compile=True)

    @torch.compile(fullgraph=True, backend=counter)
    def step():
        optimizer.step()
        optimizer.zero_grad(set_to_none)

    assert_same(train(optimizer, 7, step=step), train(Ranger(parameters(), compile=True), 7))
    grads = [x.grad for x in params_of(optimizer)]
    assert all(x is None if set_to_none else not x.any() for x in grads)


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="backward() cannot be traced"
)
def test_a_whole_training_step_is_one_graph(device, counter):
    def run(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 9), torch.nn.Tanh(), torch.nn.Linear(9, 2)
        ).to(device)
        optimizer = Ranger(model.parameters(), lr=0.1, max_grad_norm=0.1, compile=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=30)

        @wrap
        def iteration(batch):
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        for _ in range(13):
            iteration(torch.randn(4, 8, device=device))
            scheduler.step()
        return optimizer

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        ours = run(torch.compile(fullgraph=True, backend=counter))
    assert_same(ours, run(lambda f: f), tolerance=1e-5)
    assert counter.frame_count == (1 if torch.__version__ >= "2.13" else 2)
