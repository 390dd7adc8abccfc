"""Lower a rule to Python functions: one for its schedule, and a few for each sweep."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from sympy import Basic, Symbol

from ranger_compiled.ir import clipping, printer
from ranger_compiled.ir.language import Equations, g, ndim, needed_by, t
from ranger_compiled.ir.stages import Reduced, Stages, Varies, is_test_of_zero, size, width


class Function(NamedTuple):
    """Generated code. `call` takes `inputs` and `like` as keywords, and ignores any others.

    It returns a value for each of `outputs`. Its constants get the dtype and device of `like`.
    """

    call: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    fresh: tuple[str, ...]  # the outputs that have a value for each element, and no other owner


class Sweep(NamedTuple):
    """One visit to every element: to reduce some values, or last of all to update."""

    reductions: tuple[Reduced, ...]  # all over rows, or else all totals; none for the update
    row_sweeps: tuple["Sweep", ...]  # those whose results it needs, in order
    rows: Function  # from those results to the row values
    elements: Function  # to the arguments of `reductions`, or to the next stored values
    reads_elements: bool = True  # if not, it reduces only totals, facts and coefficients

    @property
    def is_over_rows(self) -> bool:
        return bool(self.reductions) and self.reductions[0].scope == "Row"


class Scalars:
    """Equations of numbers alone, as a function of floats and as one of float64 tensors."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Symbol],
        equations: Equations,
        results: Sequence[Basic],
        names: Mapping[str, Any] = printer.TENSOR_NAMES,
    ) -> None:
        needed = needed_by(results, equations)
        arguments = self.arguments = [x.name for x in inputs]
        equations = {x: value for x, value in equations.items() if x in needed}

        def body(text: Callable[[Basic], str], result: Callable[[Basic], str]) -> list[str]:
            lines = [f"{x} = {text(value)}" for x, value in equations.items()]
            return [*lines, f"return ({''.join(result(x) + ', ' for x in results)})"]

        text = printer.FloatPrinter().doprint
        self.on_floats = printer.define(name, arguments, body(text, text), printer.FLOAT_NAMES)
        wide = printer.TensorPrinter({*inputs, *equations})
        lines = [f"like = {arguments[0]}", *body(wide.operand, wide.operand)]
        self.on_tensors = printer.define(name, arguments, lines, names)

    def __call__(self, *numbers: float) -> tuple[float, ...]:
        try:
            return self.on_floats(*numbers)
        except (ArithmeticError, ValueError):  # such as 1/0, perhaps for a branch that is not taken
            tensors = [torch.tensor(x, dtype=torch.float64, device="cpu") for x in numbers]
            return tuple(x.item() for x in self.on_tensors(*tensors))


# From the sum of the gradients' squares and the threshold, to the norm and clipping's coefficients.
clip = Scalars(
    "clip",
    [clipping.grad_squares, clipping.max_grad_norm],
    {x: value for x, value in clipping.OF_THE_STEP.items() if x != clipping.grad_squares},
    [clipping.grad_norm, *clipping.COEFFICIENTS],
    printer.DIFFERENTIABLE_NAMES,
)


class Program:
    """A lowered rule. Values go by their symbols' names, and stored tensors by their slots'.

    Attributes:
        options: the rule's, as a plain dict, which Dynamo can always trace.
        coefficients: what varies only by step. `schedule(t, *options)` returns them.
        reads_run_count: whether `schedule` takes the run's count too, as a last option.
        norm: the sweep that comes first if the rule clips. `clip` then gives the last coefficients.
        facts: what varies only by shape. `describe(ndim, width, size, *flags)` returns whether any
            `Row` reduction is used, and then them.
        totals: what varies by parameter: `Param` and `Model` reductions, and `single` buffers.
        conditions: the values that are compared with 0.
        symbols: the name of the value that each slot holds before a step.
        single: the buffers that have one value for a parameter. `next_single` updates them.
        sweeps: the step. `differentiable` is the same for autograd.
        rare: coefficients that are 0 on most steps. `usual` is the update for those steps.
        usual_slots: the slots that those steps touch.
    """

    def __init__(
        self,
        equations: Equations,
        options: Mapping[Symbol, Any],
        stored: Mapping[str, tuple[Symbol, Symbol]],
        rare: Iterable[Symbol],
    ) -> None:
        stages = self._stages = Stages(equations, options, stored)
        varies, lowered = stages.varies, stages.equations
        self.options = {x.name: default for x, default in options.items()}
        self.reads_run_count = stages.reads_run_count
        self.coefficients = tuple(x.name for x in stages.coefficients)
        known_early = [sympy.S.Zero if x in stages.clipping else x for x in stages.coefficients]
        self.schedule = Scalars("schedule", [t, *stages.options], lowered, known_early)
        self.facts = tuple(x.name for x in stages.facts)
        facts = [sympy.Piecewise((1, stages.when_rows_matter()), (0, True)), *stages.facts]
        self.describe = Scalars("describe", [ndim, width, size, *stages.flags], lowered, facts)
        tests = {x for value in lowered.values() for x in value.atoms(sympy.Rel)}
        self.conditions = frozenset(x.lhs.name for x in tests if is_test_of_zero(x))

        self.symbols = {"grad": g.name} | {slot: x.name for slot, x in stages.before.items()}
        self.single = tuple(x for x in stored if varies[stages.before[x]] == Varies.BY_PARAM)
        self.reductions = tuple(stages.reductions.values())
        self.totals = tuple(x.name for x in self.reductions if x.scope != "Row")
        self.totals += tuple(self.symbols[slot] for slot in self.single)

        self._general = {x: y for x, y in lowered.items() if varies[x] >= Varies.BY_PARAM}
        self.sweeps = _Sweeps(stages, printer.TENSOR_NAMES, self._general).all()
        differentiable = _Sweeps(stages, printer.DIFFERENTIABLE_NAMES, self._general)
        self.differentiable = differentiable.all()
        results = {slot: stages.after[slot] for slot in self.single}
        self.next_single = differentiable.function("next_single", results)
        self.norm = differentiable.norm() if stages.clipping else None

        known = {stages.renamed[x]: 0 for x in rare if stages.renamed[x] in stages.coefficients}
        self.rare = tuple(x.name for x in known)
        self._usual = _folded(stages, self._general, known)
        self.usual = _Sweeps(stages, printer.TENSOR_NAMES, self._usual).all()[-1]
        read = {name for x in self.sweeps[:-1] for name in x.elements.inputs}
        read |= {"g", *self.usual.elements.inputs}
        written = {"param", *self.usual.elements.outputs, *self.single}
        self.usual_slots = tuple(x for x, y in self.symbols.items() if y in read or x in written)

        self.eager = functools.lru_cache(maxsize=256)(self._eager)

    @property
    def kernel_sweeps(self) -> list[Sweep]:
        """The sweeps that are calls of a kernel."""
        return [
            x for x in (self.norm, *self.sweeps) if x and x.reads_elements and not x.is_over_rows
        ]

    def symbol_for(self, slot: str) -> str:
        """Return the name of the value that a slot holds, or is part of."""
        return self.symbols["param" if slot == "residual" else slot]

    def scalars(self, *results: Symbol, inputs: Sequence[Symbol] | None = None) -> Scalars:
        """Lower other symbols of the schedule. The inputs are those of `schedule` by default."""
        stages = self._stages
        return Scalars(
            "scalars",
            [stages.renamed[x] for x in inputs] if inputs else [t, *stages.options],
            stages.equations,
            [stages.renamed[x] for x in results],
        )

    def _eager(self, known: tuple[int | None, ...]) -> tuple[Sweep, ...]:
        """Return `sweeps` for coefficients and facts that are numbers, with an in-place update.

        `known` has the value of each coefficient and fact that is to be folded in, or else None.
        """
        numbers = [*self._stages.coefficients, *self._stages.facts]
        values = {x: value for x, value in zip(numbers, known, strict=True) if value is not None}
        is_usual = all(values.get(x) == 0 for x in numbers if x.name in self.rare)
        equations = _folded(self._stages, self._usual if is_usual else self._general, values)
        return _Sweeps(self._stages, printer.TENSOR_NAMES, equations, numbers).all()


def _folded(stages: Stages, equations: Equations, known: Mapping[Symbol, int]) -> Equations:
    """Simplify `equations` for the `known` values. One that would lose its meaning is kept."""
    folded, became = dict(equations), {x: sympy.Integer(value) for x, value in known.items()}
    for symbol, value in equations.items():
        with contextlib.suppress(TypeError, ValueError):  # sympy will not compare what is not real
            if not (simpler := value.xreplace(became)).has(sympy.nan, sympy.zoo, sympy.I):
                value = folded[symbol] = simpler
        is_alias = value.is_Symbol and stages.varies[symbol] == Varies.BY_ELEMENT
        if (value.is_Number or is_alias) and symbol not in stages.reductions:
            became[symbol] = value
    return folded


class _Sweeps:
    """Cuts a rule into sweeps, and prints their functions."""

    def __init__(
        self,
        stages: Stages,
        names: Mapping[str, Any],
        equations: Equations,
        numbers: Collection[Symbol] | None = None,
    ) -> None:
        """With `numbers`, those inputs are Python numbers and the update works in place."""
        self._stages, self._names, self._numbers = stages, names, numbers
        self._equations = equations

    def _result(self, x: Basic) -> Basic:
        """See through a symbol that has become another name for an element's value."""
        value = self._equations.get(x, x)
        return value if value.is_Symbol and self._stages.varying(x) == Varies.BY_ELEMENT else x

    def function(self, name: str, results: Mapping[str, Basic], rows: bool = False) -> Function:
        """Print a function. The row values are its inputs, unless it is the one for `rows`."""
        stages, values = self._stages, list(map(self._result, results.values()))
        given = {*stages.reductions, *([] if rows else stages.row_values)}
        equations = {x: value for x, value in self._equations.items() if x not in given}
        needed = needed_by(values, equations)
        equations = {x: value for x, value in equations.items() if x in needed}
        order = dict.fromkeys([*stages.before.values(), g, *stages.varies])
        inputs = [x for x in order if x in needed and x not in equations]

        in_place = name == "update" and self._numbers is not None
        # These two sets grow by each equation that uses a member.
        tensors = set(inputs) - set(self._numbers or ())
        has_elements = {x for x in inputs if stages.varies[x] == Varies.BY_ELEMENT}
        text, lines, later = printer.TensorPrinter(tensors), [], [*equations.values(), *values]
        for symbol, value in equations.items():
            later.pop(0)
            spare = self._spare(results, value, later, has_elements) if in_place else []
            lines.append(f"{symbol} = {text.in_place(value, spare)}")
            if text.is_tensor(value):
                tensors.add(symbol)
            if value.free_symbols & has_elements:
                has_elements.add(symbol)
        lines.append(f"return ({''.join(text.operand(x) + ', ' for x in values)})")

        names = tuple(x.name for x in inputs)
        call = printer.define(name, [*names, "like", "**_"], lines, self._names)
        computed = {
            x for x, value in equations.items() if x in has_elements and not value.is_Symbol
        }
        fresh = tuple(
            x
            for x, y in zip(results, values, strict=True)
            if y in computed and values.count(y) == 1
        )
        return Function(call, names, tuple(results), fresh)

    def _spare(
        self, slots: Iterable[str], value: Basic, later: list[Basic], has_elements: set[Symbol]
    ) -> list[Basic]:
        """Return the tensors that computing `value` may overwrite.

        They are the new ones that its roots make, and the `slots` that the update replaces anyway,
        once nothing `later` reads them under their own name or another.
        """
        roots = [x for x in value.atoms(sympy.Pow) if x.exp == sympy.S.Half]
        replaced = [self._stages.before[slot] for slot in slots]
        read = {x for y in later for x in y.free_symbols}
        for symbol, definition in reversed(list(self._equations.items())):
            if symbol in read and definition.is_Symbol:
                read.add(definition)
        return [
            *(x for x in roots if x.base in has_elements),
            *(x for x in replaced if x not in read),
        ]

    def _rounds(self) -> list[list[Symbol]]:
        """Group the reductions. Totals wait for the row reductions that they could need."""
        stages = self._stages
        ready: dict[Symbol, tuple[int, int]] = {}  # after how many sweeps of totals, then of rows
        for symbol, value in stages.equations.items():
            totals, rows = max([(0, 0), *(ready.get(x, (0, 0)) for x in value.free_symbols)])
            if reduced := stages.reductions.get(symbol):
                totals, rows = (totals, rows + 1) if reduced.scope == "Row" else (totals + 1, 0)
            ready[symbol] = totals, rows
        times = sorted({ready[x] for x in stages.reductions})
        return [[x for x in stages.reductions if ready[x] == time] for time in times]

    def _sweep(
        self, name: str, reduced: list[Symbol], results: dict[str, Basic], earlier: list[Sweep]
    ) -> Sweep:
        stages = self._stages
        # Folding must not change which row values there are: leaves that fold apart share a pack.
        sources = [stages.equations[x] for x in reduced] or stages.after.values()
        cut = {*stages.reductions, *stages.row_values}
        used = needed_by(sources, {x: y for x, y in stages.equations.items() if x not in cut})
        values = {x.name: x for x in stages.row_values if x in used}
        rows = self.function(f"{name}_rows", values, rows=True)
        row_sweeps: list[Sweep] = []
        for sweep in reversed(earlier):
            wanted = {*rows.inputs, *(x for later in row_sweeps for x in later.rows.inputs)}
            if sweep.is_over_rows and wanted.intersection(sweep.elements.outputs):
                row_sweeps.insert(0, sweep)
        reductions = tuple(stages.reductions[x] for x in reduced)
        is_of_totals = bool(reduced) and all(
            stages.varying(stages.equations[x]) <= Varies.BY_PARAM == stages.varies[x]
            for x in reduced
        )
        elements = self.function(name, results)
        return Sweep(reductions, tuple(row_sweeps), rows, elements, not is_of_totals)

    def norm(self) -> Sweep:
        name, total = clipping.grad_squares.name, clipping.SQUARES
        elements = self.function("norm", {name: total.argument})
        reduced = Reduced(name, total.scope, total.operation)
        return Sweep((reduced,), (), self.function("norm_rows", {}, rows=True), elements)

    def all(self) -> tuple[Sweep, ...]:
        stages = self._stages
        sweeps: list[Sweep] = []
        for reduced in self._rounds():
            arguments = {x.name: self._equations[x] for x in reduced}
            sweeps.append(self._sweep(f"reduce{len(sweeps)}", reduced, arguments, sweeps))
        changed = {
            slot: stages.after[slot]
            for slot, x in stages.before.items()
            if stages.varies[x] == Varies.BY_ELEMENT
            and (slot == "param" or self._result(stages.after[slot]) != x)
        }
        return (*sweeps, self._sweep("update", [], changed, sweeps))
