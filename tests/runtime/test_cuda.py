import pytest
import torch

from ranger_compiled import Ranger
from tests.training import (
    assert_same,
    gradients,
    parameters,
    params_of,
    set_gradients,
    snapshot,
    train,
)

pytestmark = pytest.mark.cuda


def awkward():
    """Parameters for the inline, given-mean and staged paths."""
    plain, turned, strided = (x.detach() for x in parameters([(5, 37), (6, 9), (4, 10)], "cuda"))
    return [plain, plain[0].clone(), turned.t(), strided[:, ::2]]


def lr_on_gpu():
    return torch.tensor(0.1, device="cuda")


@pytest.mark.parametrize("lr", [lambda: 0.1, lr_on_gpu], ids=["float", "tensor"])
def test_a_step_never_synchronizes(compile, lr):
    optimizer = Ranger(awkward(), lr=lr(), compile=compile)
    for t in range(13):
        set_gradients(optimizer, t)
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(
        optimizer,
        train(Ranger([x.cpu() for x in awkward()], lr=0.1, compile=False), 13),
        tolerance=1e-5,
    )


def test_the_current_stream_is_used():
    optimizer = train(Ranger(awkward(), lr=0.1, compile=True), 6)
    params = params_of(optimizer)
    grads = gradients(params, 6)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # on another stream, the step would overtake the copies
        for param, grad in zip(params, grads, strict=True):
            param.grad.copy_(grad)
        optimizer.step()
    torch.cuda.synchronize()
    assert_same(optimizer, train(Ranger(awkward(), lr=0.1, compile=True), 7))


def test_a_host_that_runs_ahead_does_not_overwrite_its_tables():
    optimizer = train(Ranger(awkward(), lr=0.1, compile=True), 1)
    params = params_of(optimizer)
    queued = [gradients(params, t) for t in range(1, 30)]
    torch.cuda._sleep(500_000_000)
    while queued:
        for param, grad in zip(params, queued.pop(0), strict=True):
            param.grad = grad
        optimizer.step()
    assert_same(optimizer, train(Ranger(awkward(), lr=0.1, compile=True), 30))


def test_one_optimizer_holds_cpu_and_gpu_parameters(compile):
    mixed = train(Ranger(parameters() + parameters(device="cuda"), compile=compile), 13)
    assert_same(mixed, snapshot(train(Ranger(parameters(), compile=False), 13)) * 2, tolerance=1e-5)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}], ids=len)
def test_uploads_neither_wait_nor_pin_memory(options):
    optimizer = train(Ranger(parameters([(8,)] * 1500, "cuda"), compile=True, **options), 3)
    torch.cuda.synchronize()
    before = torch.cuda.host_memory_stats()
    torch.cuda._sleep(2_000_000_000)
    (slept := torch.cuda.Event()).record()
    for _ in range(7):
        optimizer.step()
    assert not slept.query()
    assert torch.cuda.host_memory_stats() == before


@pytest.mark.parametrize("lr", [lambda: 0.1, lr_on_gpu], ids=["float", "tensor"])
def test_reduce_overhead_gives_the_same_run(lr):
    def run(wrap):
        optimizer = Ranger(parameters(device="cuda"), lr=lr(), compile=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        @wrap
        def step():
            torch.nn.utils.clip_grad_norm_(params_of(optimizer), 1.0)
            optimizer.step()

        return train(optimizer, 20, step=lambda: (step(), scheduler.step()))

    torch.compiler.reset()
    assert_same(run(torch.compile(mode="reduce-overhead")), run(lambda f: f), tolerance=1e-5)


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_checkpoints_move_between_devices(source, target):
    first = train(Ranger(parameters(device=source), compile=True), 8)
    second = Ranger([x.detach().to(target) for x in params_of(first)], compile=True)
    second.load_state_dict(first.state_dict())
    assert_same(train(second, 8, start=8), train(first, 8, start=8), tolerance=1e-5)


@pytest.mark.parametrize("shape", [(2**21 + 3, 1024), (2**31 + 1029,)])
def test_a_tensor_of_over_two_billion_elements(shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of GPU memory")
    param = torch.zeros(shape, device="cuda", dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    param.grad[..., 1::2] = -1
    options = {"lr": 0.5, "betas": (0.5, 0.999), "k": 1, "degenerated_to_sgd": True}
    Ranger([param], state_dtype=torch.bfloat16, compile=True, **options).step()
    assert not param.add_(param.grad, alpha=0.25).any()
