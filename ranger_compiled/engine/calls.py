"""Fill in the kernels' tables, and make a plan's calls."""

import struct
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.kernel import ROW_LENGTH
from ranger_compiled.engine.plan import Plan

_TYPECODES = {torch.float32: "f", torch.float64: "d"}


def upload(table: Tensor, device: torch.device) -> Tensor:
    """Send a table to a device without waiting for it. The host may then reuse its own copy."""
    if device.type == "cuda":
        return table.pin_memory().to(device, non_blocking=True)
    return table.to(device)


@torch.inference_mode(False)
def _host_table(size: int, dtype: torch.dtype) -> tuple[bytearray, Tensor]:
    """Return a tensor with its bytes, which Python can fill much faster than torch can."""
    memory = bytearray(size * dtype.itemsize)
    return memory, torch.frombuffer(memory, dtype=dtype)


class Calls:
    """Makes a plan's kernel calls."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._memory, self._table = _host_table((2 + plan.slots) * len(plan.leaves), torch.int64)
        self._head: list[int] = []
        self._coefficients = {x: _host_table(len(plan.leaves) * ROW_LENGTH, x) for x in _TYPECODES}
        self._gpus = [device for device in plan.devices if device.type == "cuda"]
        self._key: Any = None
        self._sections: list[list[Any]] = []

    def _select(self, live: list[bool], given_means: bool) -> list[Any]:
        """Return the tiles of the `live` leaves, and their calls, by device and working dtype."""
        sections: dict[tuple[torch.device, torch.dtype], tuple[bytearray, list[Any]]] = {}
        for call in self._plan.calls:
            variant = call.kernels[0].variant
            if (variant.means != "inline") != given_means:
                continue
            if part := b"".join([tiles for i, _, tiles in call.pieces if live[i]]):
                tiles, calls = sections.setdefault(
                    (variant.device, variant.working_dtype), (bytearray(), [])
                )
                sizes = (
                    len(tiles) // 16,
                    len(part) // 16,
                    call.height,
                    call.width // variant.unit,
                    call.span,
                )
                calls.append((call.kernels, (len(live), *sizes), call.skew))
                tiles += part
        return [
            (device, dtype, upload(torch.frombuffer(tiles, dtype=torch.int64), device), calls)
            for (device, dtype), (tiles, calls) in sections.items()
        ]

    def __call__(
        self,
        live: list[bool],
        cohorts: list[int],
        means: list[Any],
        addresses: bytes | bytearray,
        rows: Any,
        usual: bool,
        given_means: bool = False,
    ) -> None:
        """Step the live leaves that sum their own rows, or else those with `given_means`.

        `rows` has the coefficients, as numbers or already on a device.
        """
        key = [live, *[torch.cuda.current_stream(device).cuda_stream for device in self._gpus]]
        if key != self._key:
            self._sections, self._key = [self._select(live, x) for x in (False, True)], key
        if (head := cohorts + means) != self._head:
            struct.pack_into(f"{len(head)}q", self._memory, 0, *head)
            self._head = head
        self._memory[8 * len(head) :] = addresses
        on_host = type(rows) is list
        for device, dtype, tiles, calls in self._sections[given_means]:
            table, (memory, coefficients) = self._table, self._coefficients[dtype]
            if on_host:
                struct.pack_into(
                    f"{len(rows) * ROW_LENGTH}{_TYPECODES[dtype]}", memory, 0, *chain(*rows)
                )
            else:
                coefficients = rows.to(device, dtype)
            if self._gpus:
                table = upload(table, device)
                coefficients = upload(coefficients, device) if on_host else coefficients
            tables = tiles, table, coefficients
            for kernels, sizes, skew in calls:
                kernels[usual](sizes, tables, skew)
