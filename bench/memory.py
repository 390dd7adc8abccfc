"""Memory that a step takes beyond the optimizer's state."""

import torch
from torch.profiler import ProfilerActivity, profile

from bench.timing import checked, ours
from bench.workloads import SHAPES


def memory(device):
    """Megabytes beyond the state: tables that the plan keeps, and all that one step allocates"""
    for name in ("ResNet-50", "GPT-2", "LoRA r=4", "DLRM", "Long rows"):
        run = checked(ours, SHAPES[name], device)
        for param, grad in zip(run.params, run.source, strict=True):
            param.grad = grad
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            run.step()
        events = trace.profiler.kineto_results.events()
        allocated = sum(max(0, x.nbytes()) for x in events if x.name() == "[memory]")
        batches = run.optimizer._engine.tracker.plan.batches
        tables = sum(8 * len(batch.table.numbers) for batch in batches)
        size = sum(map(torch.Tensor.numel, run.params)) * 4
        yield {
            "workload": name,
            "parameters": size / 1e6,
            "tables": tables / 1e6,
            "allocated": allocated / 1e6,
        }
