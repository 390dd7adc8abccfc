"""Real training: the digits model, and a fine-tune of distilgpt2."""

import functools
import statistics
import time

import torch

from bench.timing import CYCLE, PEERS, adamw, interleave, ours
from examples import digits


def quality(device):
    """Test accuracy on digits in percent, after 10 epochs at a constant lr: the mean of 5 seeds"""
    optimizers = {
        "Ranger": ours,
        "no GC": functools.partial(ours, use_gc=False),
        "no Lookahead": functools.partial(ours, alpha=1),
        "RAdam": torch.optim.RAdam,
        "AdamW": torch.optim.AdamW,
    }
    data = digits.load_data()

    def accuracy(make, lr, seed):
        torch.manual_seed(seed)
        model = digits.network()
        return 100 * digits.train(model, make(model.parameters(), lr=lr), data, 10, quiet=True)[0]

    for lr in (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1):
        scores = {
            name: [accuracy(make, lr, seed) for seed in range(5)]
            for name, make in optimizers.items()
        }
        means = {name: statistics.mean(values) for name, values in scores.items()}
        yield {"lr": f"{lr:g}", **means, "largest std": max(map(statistics.stdev, scores.values()))}


def loop(device):
    """A whole compiled training step of distilgpt2, on 2 x 64 tokens"""
    from examples import finetune

    batches = finetune.load_batches()

    def clipping_apart(model, optimizer):
        forward = torch.compile(lambda batch: finetune.loss_of(model, batch))

        def step(batch):
            forward(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    def whole_steps(make, training_step=clipping_apart):
        model = finetune.load_model()
        step = training_step(model, make(model.parameters()))

        def cycle():
            start = time.perf_counter()
            for batch in batches[:CYCLE]:
                step(batch)
            return (time.perf_counter() - start) / CYCLE

        return cycle

    timers = {
        "Ranger": whole_steps(functools.partial(ours, max_grad_norm=1.0), finetune.training_step),
        "Ranger, after clip_grad_norm_": whole_steps(ours),
        "fused AdamW": whole_steps(adamw),
        "pytorch_optimizer": whole_steps(PEERS["pytorch_optimizer, loop"]),
    }
    ms = interleave(timers)
    for name, value in ms.items():
        yield {"optimizer": name, "ms": value, "time / Ranger": value / ms["Ranger"]}


def precision(device, steps=180, every=30):
    """Held-out loss of distilgpt2 during a fine-tune"""
    from examples import finetune

    batches = finetune.load_batches()
    cases = {
        "float32": (torch.float32, None),
        "bf16": (torch.bfloat16, None),
        "bf16 with bf16 state": (torch.bfloat16, torch.bfloat16),
    }
    models = {name: finetune.load_model(dtype) for name, (dtype, _) in cases.items()}
    optimizers = {
        name: ours(models[name].parameters(), state_dtype=x) for name, (_, x) in cases.items()
    }
    for step in range(steps + 1):
        if step % every == 0:
            yield {
                "step": step,
                **{name: finetune.evaluate(x, batches[:8]) for name, x in models.items()},
            }
        for name, model in models.items():
            finetune.loss_of(model, batches[8 + step]).backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
