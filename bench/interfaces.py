"""The other ways to run the update: compiled loops, a tensor lr, `functional` and MLIR."""

from statistics import median

import torch

from bench.timing import Run, adamw, checked, interleave, ours, random_tensors, spread, timer
from bench.workloads import SHAPES
from ranger_compiled import export_mlir, functional


def _compiled(optimizer):
    return torch.compile(optimizer.step, fullgraph=True)


def compiled_step(device, passes=9):
    """ResNet-50, against torch.compile(RAdam.step): medians of passes"""
    shapes = SHAPES["ResNet-50"]
    runs = {
        "Ranger.step": checked(ours, shapes, device),
        "torch.compile(Ranger.step)": checked(ours, shapes, device, wrap=_compiled),
        "torch.compile(RAdam.step)": Run(
            torch.optim.RAdam, shapes, device, wrap=lambda x: torch.compile(x.step)
        ),
        "fused AdamW": Run(adamw, shapes, device),
    }
    cycles = {key: run.cycle for key, run in runs.items()}
    results = [interleave(cycles, 10 if device == "cpu" else 1) for _ in range(passes)]
    for key in runs:
        speed_ups = [ms["torch.compile(RAdam.step)"] / ms[key] for ms in results]
        yield {
            "what": key,
            "ms": median(ms[key] for ms in results),
            "x faster than RAdam": median(speed_ups),
            "range": spread(speed_ups),
        }


def _functional_run(step, params, grads, state):
    carried = [params, state]

    def advance():
        carried[:] = step(carried[0], grads, carried[1])

    return advance, carried


def pure(device):
    """functional.step, against Ranger objects on the same tensors"""
    cases = {
        "torch.compile, MLP": (1, "MLP", True),
        "torch.compile, MobileNetV2": (1, "MobileNetV2", True),
        "vmap, 32 MLPs": (32, "MLP", False),
        "torch.compile of vmap, 32 MLPs": (32, "MLP", True),
    }
    for name, (members, workload, compile) in cases.items():
        torch.compiler.reset()
        params, grads = (
            random_tensors([(members, *x) for x in SHAPES[workload]], device, seed=i)
            for i in (0, 1)
        )
        timers = {}
        for mode in (False, True):
            models = [[x[i].clone() for x in params] for i in range(members)]
            for i, model in enumerate(models):
                for param, grad in zip(model, grads, strict=True):
                    param.grad = grad[i]
            optimizers = [ours(model, compile=mode) for model in models]
            timers[mode] = timer(lambda each=optimizers: [x.step() for x in each], device)
        init, step = torch.vmap(functional.init), torch.vmap(functional.step)
        if members == 1:
            init, step = functional.init, functional.step
            params, grads = [x[0] for x in params], [x[0] for x in grads]
        step = torch.compile(step, fullgraph=True) if compile else step
        advance, carried = _functional_run(step, params, grads, init(params))
        timers["pure"] = timer(advance, device)
        for cycle in (*timers.values(),) * 2:
            cycle()
        torch.testing.assert_close([x[-1] if members > 1 else x for x in carried[0]], models[-1])
        ms = interleave(timers)
        yield {
            "what": name,
            "ms": ms["pure"],
            "time / Ranger objects": ms["pure"] / ms[True],
            "time / eager ones": ms["pure"] / ms[False],
        }


def mlir(device):
    """The exported module under IREE, against Inductor's kernel: 768 x 3072, one thread each"""
    import iree.compiler
    import iree.runtime

    flags = ["--iree-input-demote-f64-to-f32=false", "--iree-llvmcpu-target-cpu=host"]
    text = export_mlir((None, None), dialect="linalg")
    binary = iree.compiler.compile_str(text, target_backends=["llvm-cpu"], extra_args=flags)
    module = iree.runtime.load_vm_flatbuffer(binary, driver="local-sync")
    param, grad = random_tensors([(768, 3072)] * 2, "cpu")
    values = [x.numpy().copy() for x in (param, *functional.init(param).values())]
    lr = torch.tensor(1e-3, dtype=torch.float64).numpy()
    grad_there = iree.runtime.asdevicearray(module._context.config.device, grad.numpy())

    def advance():
        values[:] = module.step(values[0], grad_there, lr, *values[1:])

    param.grad = grad
    timers = {"IREE": timer(advance), "Inductor": timer(ours([param]).step)}
    for cycle in (*timers.values(),) * 2:
        cycle()
    torch.testing.assert_close(torch.tensor(values[0].to_host()), param)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ms = interleave(timers)
    torch.set_num_threads(threads)
    yield {
        "IREE, ms": ms["IREE"],
        "Inductor, ms": ms["Inductor"],
        "ratio": ms["IREE"] / ms["Inductor"],
    }
