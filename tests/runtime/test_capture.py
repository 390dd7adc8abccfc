"""Steps that are counted on the GPU, and their replays from CUDA graphs."""

import copy
from unittest import mock

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.kernels.kernel import Kernel
from tests import rules
from tests.training import assert_same, gradients, parameters, params_of, set_gradients, train

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


@pytest.fixture
def gpu(device, request, monkeypatch):
    if device == "cpu":
        if not request.config.getoption("simulate_gpu"):
            pytest.skip("needs a GPU, or a simulated one")
        from tests.gpu_simulation import graphs

        graphs.install(monkeypatch)
    return device


def captured(optimizer):
    """Record a step on new gradients. Return a function that replays it as step `t`."""
    set_gradients(optimizer, 0)
    grads, graph = [x.grad for x in params_of(optimizer)], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()

    def replay(t, spoil=False):
        for grad, value in zip(grads, gradients(grads, t), strict=True):
            grad.copy_(value * torch.nan if spoil else value)
        graph.replay()

    return replay


def awkward(device):
    params = parameters([(5, 37), (37,), (6, 40), (6, 9), (4, 10)], device)
    return [*params[:3], params[3].detach().t(), params[4].detach()[:, ::2]]


CASES = {
    "plain": {},
    "clipped": {"max_grad_norm": 5.0},
    "bf16 state": {"state_dtype": torch.bfloat16, "seed": 2**50},
    "totals": {"rule": rules.TOTALS, "max_grad_norm": 5.0},
}


@pytest.mark.parametrize("case", CASES)
def test_replays_are_the_steps_of_an_ordinary_run(gpu, case):
    def make(lr, capturable):
        params = awkward(gpu) if case in ("plain", "clipped") else parameters(device=gpu)
        groups = [{"params": params[:2], "k": 4}, {"params": params[2:], "weight_decay": 0.1}]
        return Ranger(groups, lr=lr, compile=True, capturable=capturable, **CASES[case])

    lr = torch.tensor(0.125, device=gpu)
    ours, plain = train(make(lr, True), 1), train(make(0.125, False), 1)
    replay, clips = captured(ours), "max_grad_norm" in CASES[case]
    assert_same(ours, plain, tolerance=1e-6)
    for t in range(1, 14):
        lr.fill_(2 ** -(2 + t % 3))
        for group in plain.param_groups:
            group["lr"] = lr.item()
        if clips and t % 5 == 0:
            replay(t, spoil=True)
        replay(t), train(plain, 1, start=t)
        if t == 7:  # reading the state leaves it where the graph has it
            ours.state_dict(), copy.deepcopy(ours)
            with ours.slow_weights():
                pass
    assert_same(ours, plain, tolerance=1e-6)
    if clips:
        assert (ours.skipped_steps, ours.grad_norm) == (2, plain.grad_norm)


def test_two_graphs_and_ordinary_steps_take_turns(gpu):
    ours = train(Ranger(parameters(device=gpu), lr=0.1, compile=True, capturable=True), 1)
    ways = captured(ours), captured(ours), lambda t: train(ours, 1, start=t)
    for t in range(1, 14):
        ways[t % 3](t)
    plain = train(Ranger(parameters(device=gpu), lr=0.1, compile=True), 14)
    assert_same(ours, plain, tolerance=1e-6)


def test_a_graph_outlasts_the_reset_of_another_parameters_state(gpu):
    optimizer = Ranger(parameters([(3, 8)] * 2, gpu), compile=True, capturable=True)
    first, second = params_of(train(optimizer, 1))
    grad, second.grad = second.grad, None
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    del optimizer.state[second]
    kept, first.grad, second.grad = first.grad, None, grad
    optimizer.step(), graph.replay(), graph.replay()
    assert [int(optimizer.state[x]["step"]) for x in (first, second)] == [3, 1]
    first.grad, second.data = kept, first.data
    with pytest.warns(UserWarning, match="counts move to the host"):
        optimizer.step()


def test_what_clipping_found_follows_replays_after_a_compiled_step(gpu):
    options = {"max_grad_norm": 1.0, "compile": True, "capturable": True}
    optimizer = train(Ranger(parameters(device=gpu), **options), 1)
    replay = captured(optimizer)
    optimizer._clipped.skipped_steps = optimizer.skipped_steps  # as a compiled step leaves it
    replay(1, spoil=True), replay(2, spoil=True)
    assert optimizer.skipped_steps == 2


@pytest.mark.parametrize("steps", [0, 5])
def test_a_step_that_runs_out_of_memory_changes_nothing(gpu, steps):
    def make():
        params = parameters([(3, 8), (3, 7)], gpu)
        return Ranger(params, lr=0.1, compile=True, capturable=True)

    wanted, optimizer = train(make(), 8), train(make(), steps)
    real = iter([Kernel.prepare_update])

    def prepare(*arguments):
        if method := next(real, None):
            return method(*arguments)
        raise torch.OutOfMemoryError

    with (
        mock.patch.object(Kernel, "prepare_update", prepare),
        pytest.raises(torch.OutOfMemoryError),
    ):
        train(optimizer, 1, start=steps)
    assert_same(train(optimizer, 8 - steps, start=steps), wanted)


def test_replays_keep_overwritten_weights(gpu):
    optimizer = train(Ranger(parameters(device=gpu), compile=True, capturable=True), 1)
    replay = captured(optimizer)
    for t in range(1, 12):
        if t == 8:
            params_of(optimizer)[0].data[2] = 9
        replay(t)
    assert params_of(optimizer)[0][2].min() > 8.99


@pytest.mark.parametrize("saved_by_graph", [True, False])
def test_checkpoints_move_between_the_modes(gpu, saved_by_graph):
    def make(capturable, params):
        return Ranger(params, lr=0.1, compile=True, capturable=capturable)

    first = train(make(saved_by_graph, parameters(device=gpu)), 1)
    step = captured(first) if saved_by_graph else lambda t: train(first, 1, start=t)
    for t in range(1, 8):
        step(t)
    second = make(not saved_by_graph, [x.detach().clone() for x in params_of(first)])
    second.load_state_dict(saved := first.state_dict())
    assert [x["step"] for x in saved["state"].values() if type(x["step"]) is int] == [8] * 4
    plain = train(make(False, parameters(device=gpu)), 8)
    wanted, found = (x["param_groups"][0]["format_version"] for x in (plain.state_dict(), saved))
    torch.testing.assert_close(found, wanted)
    assert_same(train(second, 6, start=8), train(plain, 6, start=8), tolerance=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_each_group_follows_its_own_tensors(gpu, dtype):
    def run(wrap):
        groups = [{"params": [x]} for x in parameters(device=gpu)]
        groups[1] |= {"lr": wrap(0.25)}
        groups[2] |= {"lr": wrap(0.125), "betas": (wrap(0.5), 0.99)}
        return train(Ranger(groups, lr=0.5, compile=True), 13)

    ours = run(lambda x: torch.tensor(x, dtype=dtype, device=gpu))
    assert_same(ours, run(float), tolerance=1e-6)


def test_counts_that_are_offloaded_and_restored_lose_nothing(gpu):
    optimizer = Ranger(parameters(device=gpu), compile=True, capturable=True)
    for t in range(12):
        if t == 11:
            params_of(optimizer)[0].data[2] = 9
        for state in optimizer.state.values():
            state["step"] = state["step"].cpu().clone().to(gpu)
        train(optimizer, 1, start=t)
    assert [int(x["step"]) for x in optimizer.state.values()] == [12] * 4
    assert params_of(optimizer)[0][2].min() > 8.99


@pytest.mark.parametrize(
    ("options", "steps", "reason"),
    [
        ({"capturable": False}, 0, "capturable=True"),
        ({"capturable": False}, 1, "capturable=True"),
        ({}, 0, "ordinary step first"),
        ({"compile": False}, 1, "compiled kernel"),
    ],
)
def test_a_capture_that_would_replay_wrongly_is_refused(gpu, options, steps, reason):
    def make():
        return Ranger(parameters(device=gpu), **{"compile": True, "capturable": True} | options)

    optimizer = train(make(), steps)
    with pytest.raises(RuntimeError, match=reason):
        captured(optimizer)
    assert_same(train(optimizer, 7, start=steps), train(make(), 7 + steps))


def test_a_capture_straight_after_a_load_is_refused(gpu):
    optimizer = train(Ranger(parameters(device=gpu), compile=True, capturable=True), 1)
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="after load_state_dict"):
        captured(optimizer)


@pytest.mark.cuda
def test_a_rate_on_the_cpu_is_refused():
    optimizer = Ranger(parameters(device="cuda"), lr=torch.tensor(0.1), capturable=True)
    with pytest.raises(RuntimeError, match="tensor on the CPU"):
        captured(train(optimizer, 1))


@pytest.mark.cuda
def test_a_whole_training_step_in_one_graph():
    def run(capturable):
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 3)
        model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(32, 16, device="cuda")
        options = {"lr": 0.1, "max_grad_norm": 0.1, "compile": True, "capturable": capturable}
        optimizer = Ranger(model.parameters(), **options)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        torch.cuda.current_stream().wait_stream(side)
        if capturable:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for _ in range(20):
            graph.replay() if capturable else step()
        return optimizer

    assert_same(run(True), run(False), tolerance=1e-6)
