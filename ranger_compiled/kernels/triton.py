"""CUDA kernels: Inductor's Triton for a row, in the shells that `triton_shell` writes."""

import functools
from array import array
from collections.abc import Iterable
from typing import Any

import torch

from ranger_compiled.kernels import routines, triton_shell, uploads
from ranger_compiled.kernels.triton_shell import BLOCK, UNIT
from ranger_compiled.kernels.variant import (
    ALIGNMENT,
    LONG_ROW,
    Generated,
    Launch,
    Memory,
    Target,
    Variant,
)

_TALLEST_GRID = 65535
# Fused multiply-adds could give a value other bits in one routine than in another.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": False}


def _warps(variant: Variant) -> int:
    """Give a thread one wide load of the narrowest slot. More would spill registers in a sync."""
    narrowest = min(4, *(dtype.itemsize for _, dtype in variant.dtypes))
    return BLOCK * narrowest // ALIGNMENT // 32


class Triton(Target):
    suffix = ".py"
    runs_behind = True

    def gpu(self, device: torch.device) -> torch.device:
        """Return the GPU that steps the tensors on `device`."""
        return device

    def longest_row(self, rows: int) -> int:
        return LONG_ROW

    def specialised(
        self, variant: Variant, size: int, width: int, addresses: Iterable[int]
    ) -> Variant:
        aligned = size % UNIT == width % UNIT == 0 and not any(x % ALIGNMENT for x in addresses)
        return variant._replace(aligned=aligned)

    def span(self, variant: Variant, width: int) -> int:
        return width * triton_shell.height(width) if variant.rows == "whole" else 4 * BLOCK

    def work(self, variant: Variant, size: int, width: int, tiles: int) -> int:
        return tiles * (triton_shell.height(width) if variant.rows == "whole" else 1)

    def hardware(self, device: torch.device) -> str:
        import triton

        return f"{torch.cuda.get_device_name(self.gpu(device))}, Triton {triton.__version__}"

    def generate(self, variant: Variant) -> Generated:
        from ranger_compiled.kernels import inductor

        code, graphs, sweeps = inductor.TRITON_IMPORTS, [], []
        gpu = self.gpu(variant.device)
        for parts in routines.of(variant, spread=False):
            loops = {x.name: inductor.compiled(x, gpu, BLOCK) for x in parts.all}
            graphs += [x.graph for x in loops.values()]
            shell, scratch = triton_shell.sweep(variant, parts, loops)
            code += "".join(map(triton_shell.function, loops.values())) + shell
            sweeps.append(f"({parts.main.name}_tiles, {scratch})")
        code += f"\n\nSWEEPS = [{', '.join(sweeps)}]  # each with the scratch that a row needs\n"
        return Generated("\n".join(graphs), code, code)

    def prepare(
        self, kernel: Any, sweep: int, table: Any, memory: tuple[Memory, ...], usual: bool = False
    ) -> Launch:
        device, (function, scratch) = kernel.variant.device, kernel.module.SWEEPS[sweep]
        tensors = [
            uploads.uploaded_array(x, device) if isinstance(x, array) else x
            for x in (table.numbers, *memory)
        ]
        tensors.append(torch.empty(table.work * scratch, dtype=torch.float64, device=device))
        layers = max(1, -(-table.tiles // _TALLEST_GRID))
        grid = 1, -(-table.tiles // layers), layers
        arguments = table.leaves, table.tiles, *tensors, usual and kernel.has_usual_kernel
        return functools.partial(
            self.launch, device, function, grid, _warps(kernel.variant), arguments
        )

    def launch(
        self, device: torch.device, function: Any, grid: tuple[int, ...], warps: int, arguments: Any
    ) -> None:
        if 0 not in grid:
            with torch.cuda.device(self.gpu(device)):
                function[grid](*arguments, num_warps=warps, **OPTIONS)
