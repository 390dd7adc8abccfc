"""Steps in which something has changed since the step before."""

import copy
import random
from functools import partial
from statistics import median

import torch

from bench.timing import CYCLE, PEERS, RIVALS, Run, adamw, checked, in_turn, interleave, ours, timer
from bench.workloads import SHAPES, tiny

_EXPERTS, _LIVE = 2400, 48


def _expert_steps(make, shape, device):
    """Return the seconds of a step in the first 30 steps, and once every expert has state."""
    params = [torch.zeros(shape, device=device, requires_grad=True) for _ in range(_EXPERTS)]
    optimizer, draw, grad = make(params), random.Random(0), torch.randn(shape, device=device)

    def seconds(live):
        for param in live:
            param.grad = grad.clone()
        elapsed = timer(optimizer.step, device, count=1)()
        optimizer.zero_grad()
        return elapsed

    growing = [seconds(draw.sample(params, _LIVE)) for _ in range(30)]
    for _ in range(8):  # past the warm-up, in which some optimizers do less
        seconds(params)
    return median(growing), median(seconds(draw.sample(params, _LIVE)) for _ in range(60))


def experts(device, passes=5):
    """2,400 experts, of which 2% have a gradient at each step"""
    checked(ours, [(8, 8)], device)  # this compiles
    for shape in (16, 32), (64, 128), (128, 256):
        makers = {"ours": ours, **RIVALS}
        builders = {key: partial(_expert_steps, x, shape, device) for key, x in makers.items()}
        results = [in_turn(builders, turn) for turn in range(passes)]
        for phase, name in enumerate(("new experts still appear", "all have state")):
            times = [{key: pair[phase] for key, pair in result.items()} for result in results]
            yield {
                "expert": "x".join(map(str, shape)),
                "while": name,
                "ms": 1000 * median(x["ours"] for x in times),
                "time / AdamW": median(x["ours"] / x["AdamW"] for x in times),
                "time / peer": median(x["ours"] / min(map(x.get, PEERS)) for x in times),
            }


def _replacing_one_buffer(optimizer):
    def replace():
        state = random.choice(list(optimizer.state.values()))
        state["exp_avg"] = state["exp_avg"].clone()

    return replace


class _Restriding(Run):
    """One gradient is transposed in memory, a different one at each step."""

    def assign(self, grads):
        i = random.choice([i for i, grad in enumerate(grads) if grad.ndim == 2])
        grads[i] = grads[i].t().contiguous().t()
        super().assign(grads)


def one_change(device, passes=6):
    """1,000 tensors, of which one changes at each step: time against our steady step"""
    for name, shapes in ("tiny", tiny(1000)), ("64x128", [(64, 128)] * 1000):
        builders = {
            "steady": partial(checked, ours, shapes, device),
            "a buffer is replaced": partial(Run, ours, shapes, device, after=_replacing_one_buffer),
            "a gradient's strides change": partial(_Restriding, ours, shapes, device),
        }
        results = [
            interleave({key: run.cycle for key, run in in_turn(builders, turn).items()}, 1)
            for turn in range(passes)
        ]
        ratios = {key: median(ms[key] / ms["steady"] for ms in results) for key in builders}
        del ratios["steady"]
        yield {"tensors": name, "steady ms": median(ms["steady"] for ms in results), **ratios}


def _replacing_all_state(optimizer):
    def replace():
        for state in optimizer.state.values():
            state.update({name: x.clone() for name, x in state.items() if torch.is_tensor(x)})

    return replace


def _loading(run):
    run.cycle()
    run.assign(run.source)
    saved = copy.deepcopy(run.optimizer.state_dict())
    return timer(lambda: (run.optimizer.load_state_dict(saved), run.step()), count=CYCLE)


def new_state(device):
    """All of the state is new at each step: time against AdamW in the same case"""
    for name in ("ResNet-50", "MobileNetV2", "LoRA r=8", "500 tiny"):
        timers = {}
        for make in (ours, adamw):
            timers[make, "replaced"] = Run(
                make, SHAPES[name], device, after=_replacing_all_state
            ).cycle
            timers[make, "loaded"] = _loading(Run(make, SHAPES[name], device))
        ms = interleave(timers)
        yield {
            "workload": name,
            "replaced, as offloading does": ms[ours, "replaced"] / ms[adamw, "replaced"],
            "load and step": ms[ours, "loaded"] / ms[adamw, "loaded"],
        }
