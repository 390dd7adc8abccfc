"""The `ranger-compiled` command."""

import argparse
import re
from collections.abc import Sequence
from typing import NoReturn

import torch

from ranger_compiled import Ranger, options
from ranger_compiled.explain import formulas
from ranger_compiled.explain.mlir import export_mlir
from ranger_compiled.ir import spec

_DTYPES = "float32", "float64", "bfloat16", "float16", "complex64", "complex128"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX×,]\s*", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"give positive sizes, as in 768x3072, not {text!r}")
    return tuple(map(int, sizes))


def _explain(arguments: argparse.Namespace) -> None:
    stage, dtype = arguments.stage, getattr(torch, arguments.dtype)
    if arguments.latex and stage != "spec":
        raise ValueError("--latex goes with --stage spec")
    if stage == "spec":
        return print((formulas.latex if arguments.latex else formulas.text)(spec.RANGER), end="")
    if stage == "python":
        return print(formulas.python(spec.RANGER), end="")
    if arguments.shape is None:
        raise ValueError(f"--stage {stage} needs a --shape, such as 768x3072")
    if stage == "mlir":
        return print(export_mlir(arguments.shape, dtype, arguments.dialect))
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("this PyTorch sees no CUDA device: use --device cpu")
    param = torch.empty(arguments.shape, dtype=dtype, device=arguments.device, requires_grad=True)
    report = Ranger([param]).explain()
    if not report.kernels:
        raise ValueError(f"there is no kernel to show, because it runs {report.eager[0]}")
    for kernel in report.kernels:
        print(f"# {kernel.name}: {kernel.variant}")
        print({"graph": kernel.graph, "kernel": kernel.source, "code": kernel.code}[stage])


def _effective(arguments: argparse.Namespace, t: int, r_t: float | None) -> float | None:
    """r_t holds the bias correction of v, which AdamW makes too."""
    return r_t and arguments.alpha * r_t / (1 - arguments.beta2**t) ** 0.5


def _schedule(arguments: argparse.Namespace) -> None:
    given = {"betas": (0, arguments.beta2), "n_sma_threshold": arguments.threshold}
    given["alpha"] = arguments.alpha
    settings = options.parse(spec.RANGER, {**given, "degenerated_to_sgd": True})
    first = formulas.first_rectified_step(settings)
    last = max(12, 2 * (first or 0), round(10 / (1 - arguments.beta2)))
    if arguments.plot:
        _plot(arguments, settings, last)
    decades = (n * 10**power for power in range(1, 20) for n in (1, 2, 5))
    print(f"{'t':>10} {'rho_t':>14} {'r_t':>10} {'effective':>10}")
    for t in sorted({*range(1, 11), first or 1, *(t for t in decades if t <= last)}):
        rho_t, r_t = formulas.rectification(t, settings)
        cells = ["-" if x is None else f"{x:.6f}" for x in (r_t, _effective(arguments, t, r_t))]
        print(f"{t:>10} {rho_t:>14.4f} {cells[0]:>10} {cells[1]:>10}")
    print("effective is the part of AdamW's progress at the same lr that outlasts a sync.")
    print(f"The first rectified step is {first}." if first else "No step is ever rectified.")


def _plot(arguments: argparse.Namespace, settings: options.Options, last: int) -> None:
    try:
        from matplotlib.figure import Figure
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("--plot needs the plot extra: pip install matplotlib") from error
    steps = sorted({round(last ** (i / 400)) for i in range(401)})
    rho_t, r_t = zip(*(formulas.rectification(t, settings) for t in steps), strict=True)
    figure = Figure(figsize=(7, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    top.loglog(steps, rho_t)
    top.axhline(arguments.threshold, color="grey", linestyle="--", label="threshold")
    top.set(ylabel="$\\rho_t$", title=f"Ranger's implicit warm-up, $\\beta_2$ = {arguments.beta2}")
    top.legend()
    bottom.plot(steps, [r or 0 for r in r_t])
    bottom.set(xlabel="step", ylabel="$r_t$ (multiplies lr)")
    figure.savefig(arguments.plot)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line."""
    parser = _Parser(prog="ranger-compiled", description="Look inside the Ranger optimizer.")
    commands = parser.add_subparsers(required=True, metavar="{explain,schedule}")
    explain = commands.add_parser("explain", help="print one stage of the update")
    explain.add_argument(
        "--stage", required=True, choices=("spec", "python", "graph", "kernel", "code", "mlir")
    )
    explain.add_argument("--shape", type=_shape, help="the parameter's shape, such as 768x3072")
    explain.add_argument("--dtype", choices=_DTYPES, default="float32")
    explain.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    explain.add_argument("--latex", action="store_true", help="print the spec as LaTeX")
    explain.add_argument("--dialect", choices=("torch", "linalg"), default="torch", help="for mlir")
    explain.set_defaults(run=_explain)
    schedule = commands.add_parser("schedule", help="tabulate the implicit warm-up")
    schedule.add_argument("--beta2", type=float, default=spec.DEFAULTS["beta2"])
    schedule.add_argument("--threshold", type=float, default=spec.DEFAULTS["n_sma_threshold"])
    schedule.add_argument("--alpha", type=float, default=spec.DEFAULTS["alpha"])
    schedule.add_argument("--plot", metavar="FILE", help="also draw it, as .png, .svg or .pdf")
    schedule.set_defaults(run=_schedule)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        pass  # the reader, such as `head`, has seen enough
    except (ValueError, TypeError, RuntimeError, ImportError, OSError) as error:
        parser.error(str(error).partition("\n")[0])
