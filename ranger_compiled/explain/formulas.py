"""The spec as text and as LaTeX, the Python lowered from it, and its schedule in numbers."""

import bisect
import inspect

import sympy

from ranger_compiled.ir import lower, spec
from ranger_compiled.options import Options, for_schedule

STAGES = {"Schedule": spec.SCHEDULE, "Row mean": spec.ROW_MEAN, "Update": spec.UPDATE}
_TYPESET = {
    spec.lr: r"\eta",
    spec.eps: r"\varepsilon",
    spec.weight_decay: r"\lambda",
    spec.rho_inf: r"\rho_\infty",
    spec.r_squared: "R_t",
    spec.g_bar: r"\bar{g}",
    spec.theta_fast: r"\tilde\theta",
}
_WORDS = (
    "bias1 bias2 rectified step_size sign decay l2 first sync scale row_sum row_width maximize "
    "n_sma_threshold degenerated_to_sgd weight_decouple fixed_decay"
)

_rectification = lower.scalars(spec.rho_t, spec.rectified, spec.r_t)


def text() -> str:
    """Return the spec, one equation to a line."""
    blocks = [
        "\n".join([f"# {title}", *(f"{symbol} = {value}" for symbol, value in stage.items())])
        for title, stage in STAGES.items()
    ]
    return "\n\n".join(blocks) + "\n"


def latex() -> str:
    """Return the spec as one `aligned` environment."""
    known = (x for x in vars(spec).values() if isinstance(x, sympy.Symbol))
    names = {x: rf"\mathrm{{{x}}}".replace("_", r"\_") for x in known if x.name in _WORDS.split()}

    def typeset(x: sympy.Basic) -> str:
        shown = sympy.latex(x, symbol_names=names | _TYPESET, mul_symbol=r"\,")
        return f"({shown})" if isinstance(x, sympy.Eq | sympy.And) else shown

    equations = (equation for stage in STAGES.values() for equation in stage.items())
    lines = [f"{typeset(symbol)} &= {typeset(value)}" for symbol, value in equations]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}\n"


def python() -> str:
    """Return the source of the functions that were lowered from the spec."""
    return "\n\n".join(map(inspect.getsource, (lower.schedule, lower.row_mean, lower.update)))


def rectification(t: int, options: Options) -> tuple[float, float | None]:
    """Return ρ_t, and r_t if step `t` is rectified."""
    rho_t, rectified, r_t = _rectification(t, *for_schedule(options))
    return rho_t, r_t if rectified else None


def first_rectified_step(options: Options) -> int | None:
    """Return the first step that is rectified, if any is."""
    steps = range(1, 2**53)
    index = bisect.bisect(steps, False, key=lambda t: rectification(t, options)[1] is not None)
    return steps[index] if index < len(steps) else None
