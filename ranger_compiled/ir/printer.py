"""Print sympy equations as Python functions of floats or of tensors."""

import functools
import linecache
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import sympy
import torch
from sympy.logic.boolalg import ITE
from sympy.printing.pycode import PythonCodePrinter
from torch import Tensor

# A rule may well have a symbol called sign, min or max.
_CALLED = {"sign": "signum", "Min": "minimum", "Max": "maximum"}


class FloatPrinter(PythonCodePrinter):
    """Prints for Python numbers. Only the branch that is taken is evaluated."""

    def operand(self, x: sympy.Basic) -> str:
        return self._print(x)

    def _print(self, x: Any, **settings: Any) -> str:
        if isinstance(x, sympy.Expr) and x.is_Atom and x.is_number:
            is_small = x.is_Integer and abs(x) < 2**31
            return str(x) if is_small else repr(float(x))
        if isinstance(x, sympy.Min | sympy.Max):
            name = _CALLED[type(x).__name__]
            return functools.reduce(lambda a, b: f"{name}({a}, {b})", map(self.operand, x.args))
        if isinstance(x, sympy.Function) and len(x.args) == 1 and not x.is_Piecewise:
            name = type(x).__name__
            return f"{_CALLED.get(name, name)}({self.operand(x.args[0])})"
        if isinstance(x, ITE):
            return self._print(x.to_nnf(simplify=False))
        return super()._print(x, **settings)

    def _print_Piecewise(self, choice: sympy.Piecewise) -> str:
        *cases, (otherwise, _) = choice.args  # a rule's cases are known to cover everything
        text = self._print(otherwise)
        for value, condition in reversed(cases):
            text = self.choice(self._print(condition), self.operand(value), text)
        return text

    def choice(self, condition: str, value: str, otherwise: str) -> str:
        return f"({value} if {condition} else {otherwise})"

    def _print_Pow(self, power: sympy.Pow) -> str:
        if power.exp == sympy.S.Half:
            return f"sqrt({self.operand(power.base)})"
        if power.exp == 2:
            return super()._print_Pow(power)
        return f"power({self.operand(power.base)}, {self._print(power.exp)})"


class TensorPrinter(FloatPrinter):
    """Prints with no Python control flow. Symbols that are not in `tensors` may be numbers."""

    def __init__(self, tensors: Collection[sympy.Symbol]) -> None:
        super().__init__()
        self.tensors = tensors

    def is_tensor(self, x: sympy.Basic) -> bool:
        return not x.free_symbols.isdisjoint(self.tensors)

    def operand(self, x: sympy.Basic) -> str:
        """Print `x` for a place that needs a tensor."""
        return self._print(x) if self.is_tensor(x) else f"tensor({self._print(x)}, like)"

    def _print_Mul(self, product: sympy.Mul) -> str:
        text = super()._print_Mul(product)
        # Python would raise on a division by zero, even in a branch that is not taken.
        return text if self.is_tensor(product) or "/" not in text else f"tensor(1, like)*{text}"

    def _print_Mod(self, call: sympy.Mod) -> str:
        name = "whole_remainder" if all(x.is_integer for x in call.args) else "remainder"
        return f"{name}({', '.join(map(self.operand, call.args))})"

    def choice(self, condition: str, value: str, otherwise: str) -> str:
        return f"where({condition}, {value}, {otherwise})"

    def _print_Relational(self, test: sympy.Rel) -> str:
        def side(x: sympy.Basic) -> str:
            # torch-mlir folds a comparison of constant floats with an integer wrongly.
            return repr(float(x)) if x.is_Integer else self._print(x)

        left = side(test.lhs) if self.is_tensor(test) else self.operand(test.lhs)
        return f"({left} {test.rel_op} {side(test.rhs)})"

    def _print_And(self, logic: sympy.And) -> str:
        return f"({' & '.join(map(self._print, logic.args))})"

    def _print_Or(self, logic: sympy.Or) -> str:
        return f"({' | '.join(map(self._print, logic.args))})"

    def _print_Not(self, logic: sympy.Not) -> str:
        return f"~{self._print(logic.args[0])}"

    def in_place(self, total: sympy.Basic, spare: Collection[sympy.Basic]) -> str:
        """Print a sum as ATen's fused in-place calls, if one term is a multiple of a `spare`."""
        text = self.doprint
        terms = [x.as_independent(*self.tensors, as_Add=False) for x in sympy.Add.make_args(total)]
        for factor, target in terms:
            rest = [(c, x) for c, x in terms if x != target]
            after_a_write = rest[1:] if factor == 1 else rest
            if target not in spare or len(rest) != len(terms) - 1:
                continue
            if any(x.has(target) for _, x in after_a_write):
                continue
            calls = text(target) if factor == 1 else f"{text(target)}.mul_({text(factor)})"
            for c, x in rest:
                top, bottom = sympy.fraction(x)
                if x == 1:
                    calls += f".add_({text(c)})"
                elif self.is_tensor(top) and self.is_tensor(bottom):
                    calls += f".addcdiv_({text(top)}, {text(bottom)}, value={text(c)})"
                elif x.is_Pow and x.exp == 2:
                    calls += f".addcmul_({text(x.base)}, {text(x.base)}, value={text(c)})"
                else:
                    calls += f".add_({text(x)}, alpha={text(c)})"
            return calls
        return text(total)


def tensor(x: Any, like: Tensor) -> Tensor:
    return x if isinstance(x, Tensor) else torch.full((), x, dtype=like.dtype, device=like.device)


def _sqrt_with_finite_slope(x: Tensor) -> Tensor:
    """The slope of √v is infinite at 0, where autograd would multiply it by m = 0."""
    return torch.where(x == 0, 0, torch.where(x == 0, 1, x).sqrt())


_COMMON = "sqrt", "exp", "expm1", "log", "tanh", "inf"
FLOAT_NAMES = {name: getattr(math, name) for name in _COMMON} | {
    "log": lambda x: math.log(x) if x else -math.inf,
    "power": math.pow,
    "absolute": abs,
    "signum": lambda x: (x > 0) - (x < 0),
    "minimum": min,
    "maximum": max,
}
TENSOR_NAMES = {
    name: getattr(torch, name) for name in (*_COMMON, "where", "minimum", "maximum", "remainder")
} | {
    "power": torch.pow,
    "absolute": torch.abs,
    "signum": torch.sign,
    "tensor": tensor,
    # IREE cannot link a remainder of floats.
    "whole_remainder": lambda x, y: (x.long() % y.long()).to(x.dtype),
}
DIFFERENTIABLE_NAMES = TENSOR_NAMES | {"sqrt": _sqrt_with_finite_slope}
NAMES = {*TENSOR_NAMES, "like"}


def define(
    name: str, arguments: Iterable[str], body: Iterable[str], names: Mapping[str, Any]
) -> Callable[..., Any]:
    """Make a function from the lines of its `body`. `inspect.getsource` can read it."""
    lines = [f"def {name}({', '.join(arguments)}):\n", *(f"    {line}\n" for line in body)]
    source = "".join(lines)
    filename = f"<ranger_compiled {name} {zlib.crc32(source.encode()):08x}>"
    linecache.cache[filename] = (len(source), None, lines, filename)
    namespace = dict(names)
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]
