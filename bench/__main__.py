"""Run benchmarks, print their tables, and write JSON and charts."""

import argparse
import json
import os
import platform
from pathlib import Path

import torch

from bench import (
    changes,
    charts,
    clipping,
    family,
    gpu,
    interfaces,
    launches,
    memory,
    rates,
    rules,
    sharded,
    stacks,
    startup,
    steps,
    training,
)

ANYWHERE = (
    steps.step,
    steps.variants,
    steps.replaced,
    steps.eager,
    steps.growth,
    steps.narrow_state,
    clipping.clipped,
    clipping.compiled_peer,
    family.ranger21,
    family.compiled_ranger21,
    rules.rules,
    changes.experts,
    changes.one_change,
    changes.new_state,
    startup.startup,
)
ANYWHERE += interfaces.compiled_step, interfaces.pure
CPU_ONLY = (
    memory.memory,
    interfaces.mlir,
    sharded.sharded,
    sharded.replicated,
    stacks.trainers,
    stacks.between_steps,
    training.loop,
    training.quality,
    training.precision,
    rates.lora_rates,
    rates.digits_rates,
)
COUNTS = launches.launches, launches.instructions
ON_A_GPU = (
    gpu.step,
    gpu.clipped,
    gpu.ranger21,
    gpu.replayed,
    gpu.tensor_lr,
    gpu.narrow_state,
    *COUNTS,
    gpu.startup,
)
SECTIONS = {
    "cpu": {section.__name__: section for section in ANYWHERE + CPU_ONLY},
    "cuda": {section.__name__: section for section in (*ANYWHERE, *ON_A_GPU)},
    "simulated": {section.__name__: section for section in COUNTS},
}


def _cell(value):
    if isinstance(value, float):
        return f"{value:.3f}" if value < 0.1 else f"{value:.2f}" if value < 100 else f"{value:.0f}"
    return str(value)


def main():
    listing = "\n".join(
        f"  {name:15}{x.__doc__}" for name, x in (SECTIONS["cuda"] | SECTIONS["cpu"]).items()
    )
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog=f"sections:\n{listing}",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", help="the default is step, or those for a GPU")
    parser.add_argument("--device", choices=SECTIONS, default="cpu")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    device, sections = arguments.device, SECTIONS[arguments.device]
    default = {"cpu": [steps.step], "cuda": ON_A_GPU, "simulated": COUNTS}[device]
    names = arguments.sections or [section.__name__ for section in default]
    if unknown := set(names) - sections.keys():
        parser.error(f"on {device}, choose from {', '.join(sections)}; not {', '.join(unknown)}")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch sees no CUDA device")

    if device == "simulated":
        import pytest

        from tests.gpu_simulation import graphs, target

        target.install(arch=90)
        graphs.install(pytest.MonkeyPatch())

    machine = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{platform.machine()}, {os.cpu_count()} cores"
    )
    print(f"{machine}, torch {torch.__version__}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(f"\n{sections[name].__doc__}\n")
        rows = []
        for row in sections[name]("cuda" if device == "cuda" else "cpu"):
            if not rows:
                print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}")
            rows.append(row)
            print(f"| {' | '.join(_cell(row.get(key, '')) for key in rows[0])} |", flush=True)
        path = arguments.out / f"{name}-{device}.json"
        path.write_text(
            json.dumps({"machine": machine, "torch": torch.__version__, "rows": rows}, indent=1)
        )
        if name in charts.CHARTS:
            charts.draw(name, rows, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
