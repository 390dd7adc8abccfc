"""Time optimizers in turns, a whole Lookahead cycle at a time."""

import statistics
import time
import warnings

import pytorch_optimizer
import pytorch_ranger
import torch

from ranger_compiled import Ranger

CYCLE = 6
warnings.filterwarnings("ignore", "This overload of")  # pytorch-ranger's old calls

PEERS = {
    "pytorch_optimizer, loop": lambda params: pytorch_optimizer.Ranger(params, foreach=False),
    "pytorch_optimizer, foreach": lambda params: pytorch_optimizer.Ranger(params, foreach=True),
    "pytorch-ranger": pytorch_ranger.Ranger,
}


def compiled_pytorch_optimizer(params):
    """The fastest mode of any peer. It crashes on torch 2.13, so it is not in PEERS."""
    model = torch.nn.ParameterList(params)
    params[:] = model
    return pytorch_optimizer.create_optimizer(model, "ranger", compile=True)


def ours(params, **options):
    return Ranger(params, **{"compile": True, **options})


def adamw(params):
    return torch.optim.AdamW(params, fused=True)


RIVALS = {"AdamW": adamw, **PEERS}


def random_tensors(shapes, device, dtype=torch.float32, channels_last=False, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    tensors = [torch.randn(x, device=device, dtype=dtype, generator=generator) for x in shapes]
    if channels_last:
        return [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    return tensors


class Run:
    """An optimizer with its own parameters. Each step gets newly allocated gradients."""

    def __init__(
        self, make, shapes, device, *, wrap=None, missing=False, after=None, source=None, **layout
    ):
        self.params = [
            x.mul_(0.02).requires_grad_() for x in random_tensors(shapes, device, **layout)
        ]
        self.source = source or random_tensors(shapes, device, seed=1, **layout)
        self.optimizer = make(self.params)
        self.after = after(self.optimizer) if after else lambda: None
        self.step = wrap(self.optimizer) if wrap else self.optimizer.step
        self.missing, self.cuda = missing, torch.device(device).type == "cuda"
        self.generator = torch.Generator().manual_seed(0)

    def _gradients(self):
        present = torch.rand(len(self.params), generator=self.generator) > self.missing / 3
        return [
            x.clone() if keep else None
            for x, keep in zip(self.source, present.tolist(), strict=True)
        ]

    def assign(self, grads):
        for param, grad in zip(self.params, grads, strict=True):
            param.grad = grad

    def cycle(self):
        """Return seconds per step by the wall clock. A GPU is idle at each start, and awaited."""
        total = 0
        for _ in range(CYCLE):
            self.assign(self._gradients())
            self.cuda and torch.cuda.synchronize()
            start = time.perf_counter()
            self.step()
            self.cuda and torch.cuda.synchronize()
            total += time.perf_counter() - start
            self.after()
        self.optimizer.zero_grad()
        return total / CYCLE

    def queued_cycle(self):
        """Return seconds per step by CUDA events, with the host running ahead as in training."""
        pair = [self._gradients(), self.source]
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for i in range(-1, CYCLE):  # the first fills the queue
            self.assign(pair[i % 2])
            self.step()
            if i < 0:
                start.record()
        end.record()
        end.synchronize()
        self.optimizer.zero_grad()
        return start.elapsed_time(end) / 1000 / CYCLE


def checked(make, shapes, device, **how):
    """Return a `Run` of ours whose first two cycles matched the other execution mode."""
    run = Run(make, shapes, device, **how)
    other = not run.optimizer._engine.compile
    reference = Run(
        lambda params: make(params, compile=other), shapes, device, **how | {"wrap": None}
    )
    start = [x.detach().clone() for x in run.params]
    for _ in range(2):
        run.cycle(), reference.cycle()
    with torch.no_grad():
        error, moved = (
            sum(
                (x.float() - y.float()).square().sum()
                for x, y in zip(run.params, others, strict=True)
            )
            ** 0.5
            for others in (reference.params, start)
        )
    if run.optimizer.defaults["state_dtype"]:  # the noise differs by mode, so compare a moment
        moments = [
            one.optimizer.state[one.params[0]]["exp_avg"].float() for one in (run, reference)
        ]
        error, moved = (moments[0] - moments[1]).norm(), moments[1].norm()
    tolerance = 1e-3 if run.params[0].dtype == torch.float32 else 2e-2
    if not error < tolerance * moved:
        raise AssertionError(f"compiled and eager differ by {error / moved:.2g} of the movement")
    return run


def timer(call, device="cpu", count=CYCLE):
    """Return a function that gives the seconds of one `call`, from `count` of them."""

    def seconds():
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / count

    return seconds


def spread(ratios, digits=1):
    """Return the least and the greatest of several passes' ratios, as a table shows them."""
    return f"{min(ratios):.{digits}f}-{max(ratios):.{digits}f}"


def in_turn(builders, turn):
    """Build each run, beginning `turn` places along. The first gets the heap's leftover gaps."""
    keys = [*builders]
    first = turn % len(keys)
    return {key: builders[key]() for key in keys[first:] + keys[:first]}


def interleave(cycles, seconds=4.0, rounds=5):
    """Call each of `cycles` in turn for about `seconds`. Return the median milliseconds of each."""
    for cycle in cycles.values():
        for _ in range(2):  # past warm-up and any compile
            cycle()
    times = {name: [] for name in cycles}
    end = time.perf_counter() + seconds
    while rounds > 0 or time.perf_counter() < end:
        for name, cycle in cycles.items():
            times[name].append(cycle())
        rounds -= 1
    return {name: 1000 * statistics.median(values) for name, values in times.items()}
