"""Fill in the kernels' tables, and make a plan's calls."""

import struct
from itertools import starmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.engine.kernel import COLUMNS, ROW_LENGTH
from ranger_compiled.engine.plan import Call, Plan
from ranger_compiled.engine.tiles import TILE_BYTES

_PACK_ROW = {
    torch.float32: struct.Struct(f"{ROW_LENGTH}f").pack,
    torch.float64: struct.Struct(f"{ROW_LENGTH}d").pack,
}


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


class _Section(NamedTuple):
    """Calls that share their tables."""

    device: torch.device
    dtype: torch.dtype
    given_means: bool


class Calls:
    """Makes a plan's kernel calls."""

    def __init__(self, plan: Plan) -> None:
        n = len(plan.leaves)
        memory, self._table = _host_table((2 + plan.slots) * n, torch.int64)
        self.columns = {x: memoryview(memory)[8 * n * i :][: 8 * n] for i, x in enumerate(COLUMNS)}
        self.columns["mean"][:] = struct.pack(f"{n}q", *plan.centred)
        self._cohorts: list[int] = []
        self._coefficients = {x: _host_table(len(plan.leaves) * ROW_LENGTH, x) for x in _PACK_ROW}
        self._gpus = [device for device in plan.devices if device.type == "cuda"]
        self._all: dict[_Section, list[Call]] = {}
        for call in plan.calls:
            variant = call.kernels[0].variant
            section = _Section(variant.device, variant.working_dtype, variant.means != "inline")
            self._all.setdefault(section, []).append(call)
        self._key: Any = None
        self._live: list[Any] = []

    def point(self, column: str, leaf: int, x: Tensor) -> None:
        """Enter the address of `x`, which must outlive the calls that use it."""
        self.columns[column].cast("q")[leaf] = x.data_ptr()

    def _select(self, live: list[bool], threads: int) -> list[Any]:
        """Return the tiles of the `live` leaves, their calls, and a place for their launches."""
        selected: list[Any] = []
        for section, members in self._all.items():
            table, calls = bytearray(), []
            for kernels, tiles, span, skew in members:
                part, shape = tiles.table(live, threads)
                if part:
                    first, count = len(table) // TILE_BYTES, len(part) // TILE_BYTES
                    calls.append((kernels, (len(live), first, count, *shape, span), skew))
                    table += part
            if calls:
                on_host = torch.frombuffer(table, dtype=torch.int64)
                selected.append((section, upload(on_host, section.device), calls, {}))
        return selected

    def __call__(
        self,
        live: list[bool],
        cohorts: list[int],
        rows: Any,
        usual: bool,
        given_means: bool = False,
    ) -> None:
        """Step the live leaves that sum their own rows, or else those with `given_means`.

        `rows` has the coefficients, as numbers or already on a device.
        """
        key = live, torch.get_num_threads(), [*map(torch.cuda.current_stream, self._gpus)]
        if key != self._key:
            self._live, self._key = self._select(*key[:2]), key
        if cohorts != self._cohorts:
            self.columns["cohort"][:] = struct.pack(f"{len(cohorts)}q", *cohorts)
            self._cohorts = cohorts
        on_host = type(rows) is list
        for (device, dtype, given), tiles, calls, launches in self._live:
            if given != given_means:
                continue
            table, (memory, coefficients) = self._table, self._coefficients[dtype]
            if on_host:
                packed = b"".join(starmap(_PACK_ROW[dtype], rows))
                memory[: len(packed)] = packed
            else:
                coefficients = rows.to(device, dtype)
            if self._gpus:
                table = upload(table, device)
                coefficients = upload(coefficients, device) if on_host else coefficients
            lasting = on_host and not self._gpus  # otherwise each step has new tables
            if not (ready := lasting and launches.get(usual)):
                tables = tiles, table, coefficients
                ready = [kernels[usual].bind(sizes, tables, skew) for kernels, sizes, skew in calls]
                if lasting:
                    launches[usual] = ready
            for launch in ready:
                launch()
