"""What a step asks of a GPU. These are counts, so a simulated GPU gives them too."""

import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from bench import family
from bench.timing import CYCLE, Run, ours
from bench.workloads import SHAPES
from ranger_compiled.kernels import uploads
from ranger_compiled.kernels.triton_shell import BLOCK

WORKLOADS = "ResNet-50", "MobileNetV2", "GPT-2", "1B decoder", "LoRA r=8", "500 tiny"


@dataclass
class Asked:
    kernels: list = field(default_factory=list)  # Triton's
    ops: list = field(default_factory=list)  # ATen's, but for views and allocations
    uploads: list = field(default_factory=list)  # the bytes of each

    @property
    def launches(self):
        return len(self.kernels) + len(self.ops)


def watched(step):
    """Call `step`, and return what it asked of the GPU."""
    from triton.runtime import JITFunction

    asked, run, move = Asked(), JITFunction.run, uploads.moved

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if not op.is_view and "empty" not in op.name():
                asked.ops.append(op)
            return op(*arguments, **keywords or {})

    def launch(*arguments, **keywords):
        asked.kernels.append(run(*arguments, **keywords))

    def upload(source, device):
        asked.uploads.append(source.nbytes)
        with _disable_current_modes():
            return move(source, device)

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(uploads, "moved", upload),
        Ops(),
    ):
        step()
    return asked


def steady(make, shapes, device, steps=CYCLE + 1, **layout):
    """Return what the step after `steps` asks. Few rows are kept, as no count depends on them."""
    shapes = [(min(x[0], 8), *x[1:]) if len(x) > 1 else x for x in shapes]
    run = Run(make, shapes, device, **layout)
    run.assign(run.source)
    for _ in range(steps):
        run.step()
    return watched(run.step)


def rates_on(device, params):
    groups = [params[i::50] for i in range(min(50, len(params)))]
    return ours([{"params": x, "lr": torch.full((), 1e-3, device=device)} for x in groups])


def launches(device):
    """Launches in a step, and what it uploads"""
    for name in WORKLOADS:
        count = partial(steady, shapes=SHAPES[name], device=device, steps=1)
        plain = count(ours)
        yield {
            "workload": name,
            "launches": plain.launches,
            "uploads": len(plain.uploads),
            "kB": sum(plain.uploads) / 1000,
            "with 50 rates on the GPU": count(partial(rates_on, device)).launches,
            "with max_grad_norm": count(partial(ours, max_grad_norm=1.0)).launches,
            "Ranger21": count(family.ours).launches,
        }


def machine_code(kernel):
    """Count what is in a kernel's SASS, and in the loop that has most of its stores."""
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"]), file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-sass", "--dump-resource-usage", file.name]
        text = subprocess.check_output(command, text=True)
    lines = {int(x, 16): y for x, y in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", text)}
    jumps = ((at, re.search(r"BRA .*0x(\w+)", line)) for at, line in lines.items())
    spans = [(int(to[1], 16), at) for at, to in jumps if to]
    loops = ["\n".join(y for x, y in lines.items() if a <= x <= b) for a, b in spans]
    loop = max(loops, key=lambda x: x.count("STG") + 3 * x.count("STG.E.128"))
    threads = 32 * kernel.metadata.num_warps
    wide = len(re.findall(r"(LDG|STG)\S*\.128", loop))
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spills": len(re.findall(r"\b(STL|LDL)\b", text)),
        "instructions an element": (loop.count("\n") + 1) * threads / BLOCK,
        "128-bit accesses": wide,
        "narrower stores": len(re.findall(r"STG(?!\S*\.128)", loop)),
        "narrower loads": len(re.findall(r"LDG(?!\S*\.128)", loop)),
    }


def _transposed(params):
    params[:] = [x.detach().t().contiguous().t().requires_grad_() for x in params]
    return ours(params)


def instructions(device):
    """The update's loop in machine code"""
    half = {"dtype": torch.bfloat16}
    cases = {
        "float32": (ours, (8, 768), {}),
        "float32, a sync": (ours, (8, 768), {"steps": CYCLE - 1}),
        "bf16": (ours, (8, 768), half),
        "bf16, a sync": (ours, (8, 768), {"steps": CYCLE - 1, **half}),
        "bf16 state": (partial(ours, state_dtype=torch.bfloat16), (8, 768), half),
        "long or split rows": (ours, (8, 1 << 17), {"steps": 1}),
        "transposed": (_transposed, (8, 768), {}),
        "odd width": (ours, (8, 767), {}),
    }
    for name, (make, shape, how) in cases.items():
        yield {"case": name, **machine_code(steady(make, [shape], device, **how).kernels[-1])}
