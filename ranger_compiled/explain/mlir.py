"""The functional step as MLIR, through `torch.export` and torch-mlir."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled import functional, options
from ranger_compiled.functional import precision
from ranger_compiled.ir import Rule, extras, spec

_OUTPUT_TYPES = {"torch": "torch", "linalg": "linalg-on-tensors"}


class _Step(torch.nn.Module):
    def __init__(self, rule: Rule, buffers: Sequence[str], hyperparameters: dict[str, Any]) -> None:
        super().__init__()
        self.names, self.hyperparameters = ("step", *buffers), {"rule": rule, **hyperparameters}

    def forward(
        self, param: Tensor, grad: Tensor, lr: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        named = dict(zip(self.names, state, strict=True))
        param, named = functional.step(param, grad, named, lr=lr, **self.hyperparameters)
        return param, *(named[name] for name in self.names)


def export_mlir(
    shape: Sequence[int | None],
    dtype: torch.dtype = torch.float32,
    dialect: str = "torch",
    *,
    rule: Rule = spec.RANGER,
    **hyperparameters: Any,
) -> str:
    """Return one parameter's whole step as MLIR text. It needs the `mlir` extra.

    The module's function is `step(param, grad, lr, step, exp_avg, exp_avg_sq, slow_buffer)`, and
    it returns `(param, step, exp_avg, exp_avg_sq, slow_buffer)`. `lr` is a float64 scalar and
    `step` an int64 scalar that starts at 0. A rule's own buffers follow in both lists, and then for
    16-bit weights `residual`.

    Args:
        shape: the parameter's shape. None makes a dimension dynamic.
        dtype: the parameter's dtype, a real one.
        dialect: "torch" or "linalg".
        rule: the equations to export.
        **hyperparameters: those of `Ranger` and of the rule, except `lr`. They become constants.
    """
    if dialect not in _OUTPUT_TYPES:
        raise ValueError(f"dialect must be 'torch' or 'linalg', but is {dialect!r}")
    if not isinstance(shape, Sequence) or not all(
        n is None or (isinstance(n, int) and n > 0) for n in shape
    ):
        raise ValueError(
            f"shape must hold positive sizes, or None for a dynamic one, but is {shape!r}"
        )
    if "lr" in hyperparameters:
        raise TypeError("lr is an input of the exported function: pass it at each call instead")
    if hyperparameters.pop("max_grad_norm", None) is not None:
        raise TypeError("max_grad_norm needs every gradient, but the module steps one parameter")
    options.check_rule(rule)
    rule, hyperparameters = extras.applied(rule, hyperparameters)
    state_dtype = options.parse(rule, hyperparameters).state_dtype
    buffers = precision.state_dtypes(rule, dtype, state_dtype)
    if dtype.is_complex:
        raise TypeError(f"export_mlir needs a real dtype, but got {dtype}")
    try:
        from torch_mlir import fx
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "MLIR export needs the mlir extra: pip install torch-mlir"
        ) from error

    def example() -> Tensor:
        return torch.empty([3 + i if n is None else n for i, n in enumerate(shape)], dtype=dtype)

    dynamic = {i: torch.export.Dim(f"size{i}") for i, n in enumerate(shape) if n is None}
    state = functional.init(example(), state_dtype=state_dtype, rule=rule)
    sizes = [dynamic if x.ndim else None for x in state.values()]
    program = torch.export.export(
        _Step(rule, list(buffers), hyperparameters),
        (example(), example(), torch.ones((), dtype=torch.float64), list(state.values())),
        dynamic_shapes=(dynamic, dynamic, None, sizes),
    )
    return str(fx.export_and_import(program, output_type=_OUTPUT_TYPES[dialect], func_name="step"))
