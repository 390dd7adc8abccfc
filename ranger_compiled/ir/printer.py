"""Print sympy equations as Python functions of floats or of tensors."""

import linecache
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from sympy.printing.pycode import PythonCodePrinter


class FloatPrinter(PythonCodePrinter):
    """Prints for Python numbers. Only the branch that is taken is evaluated."""

    def _print_Pow(self, power: sympy.Pow) -> str:
        if power.exp == sympy.S.Half:
            return f"sqrt({self._print(power.base)})"
        return super()._print_Pow(power)

    def _print_expm1(self, call: sympy.Function) -> str:
        return f"{type(call).__name__}({self._print(call.args[0])})"

    _print_log = _print_expm1


class TensorPrinter(FloatPrinter):
    """Prints for tensors, with no Python control flow."""

    def _print_Piecewise(self, choice: sympy.Piecewise) -> str:
        *cases, (otherwise, _) = choice.args
        text = self._print(otherwise)
        for value, condition in reversed(cases):
            text = f"where({self._print(condition)}, {self._print(value)}, {text})"
        return text

    def _print_And(self, logic: sympy.And) -> str:
        return f"({' & '.join(map(self._print, logic.args))})"

    def _print_Or(self, logic: sympy.Or) -> str:
        return f"({' | '.join(map(self._print, logic.args))})"

    def _print_Not(self, logic: sympy.Not) -> str:
        return f"~{self._print(logic.args[0])}"


def accumulation(
    total: sympy.Basic, spare: Iterable[sympy.Symbol], tensors: set[sympy.Symbol]
) -> sympy.Basic:
    """Rewrite a sum as ATen's fused in-place calls, if a term is a root or a `spare` tensor."""
    text = TensorPrinter().doprint
    terms = [term.as_independent(*tensors, as_Add=False) for term in sympy.Add.make_args(total)]
    for factor, target in terms:
        rest = [(c, x) for c, x in terms if x != target]
        read_too_late = any(x.has(target) for _, x in rest[factor == 1 :])
        is_new = target.is_Pow and target.exp == sympy.S.Half
        if not (target in spare or is_new) or read_too_late or len(rest) != len(terms) - 1:
            continue
        calls = text(target) if factor == 1 else f"{text(target)}.mul_({text(factor)})"
        for c, x in rest:
            top, bottom = sympy.fraction(x)
            if x == 1:
                calls += f".add_({text(c)})"
            elif bottom != 1:
                calls += f".addcdiv_({text(top)}, {text(bottom)}, value={text(c)})"
            elif x.is_Pow and x.exp == 2:
                calls += f".addcmul_({text(x.base)}, {text(x.base)}, value={text(c)})"
            else:
                calls += f".add_({text(x)}, alpha={text(c)})"
        return sympy.Symbol(calls)
    return total


FLOAT_NAMES = {
    "sqrt": math.sqrt,
    "expm1": math.expm1,
    "log": lambda x: math.log(x) if x else -math.inf,
}
TENSOR_NAMES = {name: getattr(torch, name) for name in (*FLOAT_NAMES, "where", "full_like")}


def define(
    name: str,
    arguments: Iterable[sympy.Symbol],
    equations: Mapping[sympy.Symbol, sympy.Basic],
    results: Iterable[sympy.Basic],
    printer: FloatPrinter,
    names: Mapping[str, Any],
) -> Callable[..., Any]:
    """Make a function with one line per equation. `inspect.getsource` can read it."""
    lines = [
        f"def {name}({', '.join(map(str, arguments))}):",
        *(f"    {symbol} = {printer.doprint(value)}" for symbol, value in equations.items()),
        f"    return {', '.join(map(printer.doprint, results))}",
    ]
    source = "\n".join(lines) + "\n"
    filename = f"<ranger_compiled {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(names)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]
