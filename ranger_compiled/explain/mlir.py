"""The functional step as MLIR, through `torch.export` and torch-mlir."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled import functional, options
from ranger_compiled.functional import precision

_OUTPUT_TYPES = {"torch": "torch", "linalg": "linalg-on-tensors"}


class _Step(torch.nn.Module):
    def __init__(self, buffers: Sequence[str], hyperparameters: dict[str, Any]) -> None:
        super().__init__()
        self.names, self.hyperparameters = ("step", *buffers), hyperparameters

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
    **hyperparameters: Any,
) -> str:
    """Return one parameter's whole step as MLIR text. It needs the `mlir` extra.

    The module's function is `step(param, grad, lr, step, exp_avg, exp_avg_sq, slow_buffer)`, and
    it returns `(param, step, exp_avg, exp_avg_sq, slow_buffer)`. `lr` is a float64 scalar and
    `step` an int64 scalar that starts at 0. For 16-bit weights, `residual` ends both lists.

    Args:
        shape: the parameter's shape. None makes a dimension dynamic.
        dtype: the parameter's dtype, a real one.
        dialect: "torch" or "linalg".
        **hyperparameters: those of `Ranger`, except `lr`. They become constants.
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
    buffers = precision.state_dtypes(dtype, options.parse(hyperparameters).state_dtype)
    if dtype.is_complex:
        raise TypeError(f"export_mlir needs a real dtype, but got {dtype}")
    try:
        from torch_mlir import fx
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "MLIR export needs the mlir extra: pip install torch-mlir"
        ) from error

    def example(dtype: torch.dtype) -> Tensor:
        return torch.empty([3 + i if n is None else n for i, n in enumerate(shape)], dtype=dtype)

    dynamic = {i: torch.export.Dim(f"size{i}") for i, n in enumerate(shape) if n is None}
    state = [torch.zeros((), dtype=torch.int64), *map(example, buffers.values())]
    program = torch.export.export(
        _Step(list(buffers), hyperparameters),
        (example(dtype), example(dtype), torch.ones((), dtype=torch.float64), state),
        dynamic_shapes=(dynamic, dynamic, None, [None, *[dynamic] * len(buffers)]),
    )
    return str(fx.export_and_import(program, output_type=_OUTPUT_TYPES[dialect], func_name="step"))
