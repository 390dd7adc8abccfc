"""The optimizer's share of a step inside training stacks, and the calls made between steps."""

import copy
import logging
import tempfile
import time
import warnings

import torch

from bench.timing import CYCLE, PEERS, RIVALS, Run, checked, interleave, ours, random_tensors, timer
from bench.workloads import SHAPES

MAKERS = {"ours": ours, **RIVALS}


class Weights(torch.nn.Module):
    """A workload's parameters, with the cheapest loss that gives each a gradient."""

    def __init__(self, workload):
        super().__init__()
        self.weights = torch.nn.ParameterList(random_tensors(SHAPES[workload], "cpu"))

    def forward(self, x):
        return (x.mean() * sum(weight.square().mean() for weight in self.weights),)


class Watch:
    """Adds up the time between each `start` and `stop`."""

    seconds = 0

    def start(self, *_, **__):
        self.seconds -= time.perf_counter()

    def stop(self, *_, **__):
        self.seconds += time.perf_counter()

    def per_step(self):
        seconds, self.seconds = self.seconds, 0
        return seconds / CYCLE


def compare(stack, workload, rounds=5):
    """Return a row of the table. `stack(model, make, watch)` returns a runner of one cycle."""
    models, watch = {name: Weights(workload) for name in MAKERS}, Watch()
    runners = {name: stack(models[name], make, watch) for name, make in MAKERS.items()}
    if stack is _lightning:
        del runners["pytorch-ranger"]  # it ignores closures, so Lightning refuses it
    cycles = {name: lambda x=x: (x(), watch.per_step())[1] for name, x in runners.items()}
    ms = interleave(cycles, seconds=0, rounds=rounds)
    _check(models["ours"], workload, steps=(2 + rounds) * CYCLE)
    return {
        "stack": stack.__doc__,
        "workload": workload,
        "ms": ms["ours"],
        "x faster than peer": min(ms[name] for name in ms.keys() & PEERS) / ms["ours"],
        "time / AdamW": ms["ours"] / ms["AdamW"],
    }


def _check(model, workload, steps):
    """The stack must have taken the same steps as a plain eager loop."""
    wanted = Weights(workload)
    optimizer = ours(wanted.parameters(), compile=False)
    for _ in range(steps):
        wanted(torch.ones(1))[0].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=2e-6, atol=1e-6)


def loop(model, optimizer, watch, inner=None):
    """Return a runner of one cycle of the usual loop, which times the `inner` optimizer's step."""
    inner = inner or optimizer
    step = inner.step
    inner.step = lambda **arguments: (watch.start(), step(**arguments), watch.stop())[1]

    def run():
        for _ in range(CYCLE):
            model(torch.ones(1))[0].backward()
            optimizer.step()
            optimizer.zero_grad()

    return run


def _plain(model, make, watch):
    """A plain loop"""
    return loop(model, make(model.parameters()), watch)


def _in_backward(model, make, watch):
    """Step in backward"""
    optimizers = {param: make([param]) for param in model.parameters()}

    def step(param):
        watch.start(), optimizers[param].step(), watch.stop()
        param.grad = None

    for param in optimizers:
        param.register_post_accumulate_grad_hook(step)
    return lambda: [model(torch.ones(1))[0].backward() for _ in range(CYCLE)]


def _hugging_face(model, make, watch):
    """Hugging Face Trainer"""
    import transformers

    optimizer, callback = make(model.parameters()), transformers.TrainerCallback()
    callback.on_pre_optimizer_step, callback.on_optimizer_step = watch.start, watch.stop
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=CYCLE,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"x": torch.ones(1)}] * 64
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, optimizers=(optimizer, None), callbacks=[callback]
        )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer.train


def _lightning(model, make, watch):
    """Lightning"""
    import lightning

    optimizer = make(model.parameters())
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch)[0]

        def configure_optimizers(self):
            return optimizer

        def on_before_optimizer_step(self, _):  # the closure has just run
            watch.start()

        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            watch.stop()

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return lambda: lightning.Trainer(accelerator="cpu", max_steps=CYCLE, **quiet).fit(
        Module(), torch.utils.data.DataLoader(torch.ones(CYCLE))
    )


def trainers(device):
    """The optimizer's time in one process's training stacks"""
    for stack in (_plain, _hugging_face, _lightning, _in_backward):
        for workload in ("ResNet-50", "LoRA r=8"):
            yield compare(stack, workload)


def between_steps(device):
    """Slow weights and checkpoints: milliseconds for each call"""
    for workload in ("ResNet-50", "500 tiny"):
        shapes, peer = SHAPES[workload], "pytorch_optimizer, loop"
        runs = {name: Run(RIVALS[name], shapes, device) for name in ("AdamW", peer)}
        runs["ours"] = checked(ours, shapes, device)
        for run in runs.values():
            run.cycle()
            run.assign(run.source)
        saved = {name: copy.deepcopy(run.optimizer.state_dict()) for name, run in runs.items()}
        optimizer, other = runs["ours"].optimizer, runs["AdamW"].optimizer

        def show(optimizer=optimizer):
            with optimizer.slow_weights():
                pass

        def resume(optimizer, checkpoint):
            return lambda: (optimizer.load_state_dict(checkpoint), optimizer.step())

        calls = {
            "step": optimizer.step,
            "slow_weights": show,
            "reset_slow_weights": optimizer.reset_slow_weights,
            "state_dict": optimizer.state_dict,
            "load and step": resume(optimizer, saved["ours"]),
            "the same from a peer": resume(optimizer, saved[peer]),
            "AdamW: load and step": resume(other, saved["AdamW"]),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a peer's checkpoint lacks some options
            yield {"workload": workload, **interleave({k: timer(x) for k, x in calls.items()}, 2)}
