"""A rule as text and as LaTeX, the Python lowered from it, and its schedule in numbers."""

import bisect
import functools
import inspect
import re

import sympy
from sympy.core.alphabets import greeks

from ranger_compiled.ir import Rule, spec
from ranger_compiled.ir.lower import Scalars, clip
from ranger_compiled.options import Options

_TYPESET = {
    spec.lr: r"\eta",
    spec.eps: r"\varepsilon",
    spec.weight_decay: r"\lambda",
    spec.rho_inf: r"\rho_\infty",
    spec.r_squared: "R_t",
    spec.g_bar: r"\bar{g}",
    spec.theta_fast: r"\tilde\theta",
}
# Names that sympy typesets well: a Greek or a Latin letter, with at most a short index.
_LETTER = re.compile(rf"([a-zA-Z]|{'|'.join(greeks)})(_\w|(?<=\w\w)\d)?", re.ASCII)


def text(rule: Rule) -> str:
    """Return the rule, one equation to a line."""
    return f"{rule}\n"


def _upright(name: str) -> str:
    """Typeset a name as a word. Whatever it holds stays text."""
    return rf"\mathrm{{{re.sub(r'[^A-Za-z0-9]', '_', name)}}}".replace("_", r"\_")


def latex(rule: Rule) -> str:
    """Return the rule as one `aligned` environment."""
    known = {x for pair in rule.equations.items() for side in pair for x in side.free_symbols}
    names = {x: _upright(x.name) for x in known if not _LETTER.fullmatch(x.name)}

    def typeset(x: sympy.Basic) -> str:
        shown = sympy.latex(x, symbol_names=names | _TYPESET, mul_symbol=r"\,")
        return f"({shown})" if isinstance(x, sympy.Rel | sympy.And | sympy.Or) else shown

    lines = [f"{typeset(symbol)} &= {typeset(value)}" for symbol, value in rule.equations.items()]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}\n"


def python(rule: Rule) -> str:
    """Return the source of the functions that were lowered from the rule."""
    program = rule.program
    parts = [x for sweep in program.sweeps for x in (sweep.rows, sweep.elements)]
    functions = [x.call for x in (*parts, program.next_single) if x.outputs]
    functions = [program.schedule.on_floats, program.describe.on_floats, *functions]
    if program.norm:
        functions = [program.norm.elements.call, clip.on_floats, *functions]
    return "\n\n".join(map(inspect.getsource, functions))


@functools.cache
def _rectification() -> Scalars:
    return spec.RANGER.program.scalars(spec.rho_t, spec.rectified, spec.r_t)


def rectification(t: int, options: Options) -> tuple[float, float | None]:
    """Return Ranger's ρ_t, and r_t if step `t` is rectified."""
    rho_t, rectified, r_t = _rectification()(t, *options.of_rule[: len(spec.RANGER.options)])
    return rho_t, r_t if rectified else None


def first_rectified_step(options: Options) -> int | None:
    """Return the first step that is rectified, if any is."""
    steps = range(1, 2**53)
    index = bisect.bisect(steps, False, key=lambda t: rectification(t, options)[1] is not None)
    return steps[index] if index < len(steps) else None
