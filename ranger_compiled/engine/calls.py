"""Fill in the kernels' tables, and make a plan's calls."""

import operator
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.kernel import Kernel
from ranger_compiled.engine.plan import Plan
from ranger_compiled.ir import lower

_TYPECODES = {torch.float32: "f", torch.float64: "d"}
_conditions = operator.itemgetter(*lower.USUAL)
_USUAL = {_conditions(lower.USUAL)}


class Uploader:
    """Sends tables to a device without waiting for it."""

    def __init__(self) -> None:
        self.capturing = False
        self._captured: list[Tensor] = []

    def __call__(self, table: Tensor, device: torch.device) -> Tensor:
        if device.type != "cuda":
            return table if device.type == "cpu" else table.to(device)
        table = table.pin_memory()
        if self.capturing:  # each replay copies from here again
            self._captured.append(table)
        return table.to(device, non_blocking=True)


class Calls:
    """A plan's calls on one device, for the leaves that are `live`: those with a gradient."""

    def __init__(
        self, plan: Plan, live: Sequence[bool], device: torch.device, upload: Uploader
    ) -> None:
        self._device, self._upload = device, upload
        self._calls: dict[torch.dtype, list[tuple[list[Kernel], tuple[int, ...]]]] = {}
        tiles = bytearray()
        for call in plan.calls:
            variant = call.kernels[0].variant
            if variant.device != device:
                continue
            first = len(tiles) // 16
            tiles += b"".join([part for i, _, part in call.pieces if live[i]])
            if count := len(tiles) // 16 - first:
                sizes = (
                    len(live),
                    first,
                    count,
                    call.height,
                    call.width // variant.unit,
                    call.span,
                )
                self._calls.setdefault(variant.working_dtype, []).append((call.kernels, sizes))
        self._tiles = upload(torch.frombuffer(tiles, dtype=torch.int64), device) if tiles else None

    def __call__(self, table: Tensor, rows: Sequence[Any] | Tensor) -> None:
        """Step the leaves. `rows` holds the coefficients, as numbers or already on a device."""
        if self._tiles is None:
            return
        addresses = self._upload(table, self._device)
        usual = not isinstance(rows, Tensor) and {*map(_conditions, rows)} == _USUAL
        for dtype, calls in self._calls.items():
            if isinstance(rows, Tensor):
                coefficients = rows.to(self._device, dtype)
            else:
                values = array(_TYPECODES[dtype], [*chain.from_iterable(rows)])
                coefficients = self._upload(torch.frombuffer(values, dtype=dtype), self._device)
            tables = self._tiles, addresses, coefficients
            for kernels, sizes in calls:
                kernels[usual](sizes, tables)
