"""A loaded kernel, and the ways to call it."""

import functools
from array import array

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, precision
from ranger_compiled.ir.lower import Sweep
from ranger_compiled.kernels import table, uploads
from ranger_compiled.kernels.table import Table
from ranger_compiled.kernels.variant import LONG_ROW, Generated, Launch, Memory, Variant


@functools.cache
def _noise(device: torch.device) -> Tensor:
    """Reading rounding noise is quicker than making it."""
    return precision.noise(torch.arange(precision.NOISE_PERIOD + LONG_ROW, device=device))


class Kernel:
    """Sweeps the leaves of a table.

    `coefficients` has a row for each cohort, and `totals` a float64 row for each of the rule's.
    """

    def __init__(self, variant: Variant, generated: Generated) -> None:
        from ranger_compiled.kernels import inductor

        self.variant, self.generated = variant, generated
        self.module = inductor.load(generated.source)
        self.columns = table.columns(variant)
        self.slot_columns = {slot: f"{x}_ptr" for slot, x in table.pointers(variant).items()}
        self.typecode = variant.typecode
        self.sweeps = variant.rule.program.kernel_sweeps
        # On a GPU, the code for rare steps would hold registers on every step.
        # Under clipping, the host does not know which kind comes.
        program = variant.rule.program
        self.has_usual_kernel = (
            variant.target.runs_behind and bool(program.rare) and not program.norm
        )
        self._noise = _noise(variant.device) if variant.needs_noise else None

    @property
    def per_tile(self) -> int:
        """How many numbers its calls allocate for each tile, or for each row of one."""
        scratch = sum(count for _, count in getattr(self.module, "SWEEPS", ()))
        return scratch + sum(len(sweep.reductions) for sweep in self.sweeps)

    def prepare_update(
        self, leaves: Table, coefficients: Memory, totals: Tensor | None, usual: bool
    ) -> Launch:
        """Return the call that updates the leaves. The arguments must outlive it."""
        memory = coefficients, totals, None, self._noise
        return self.variant.target.prepare(self, len(self.sweeps) - 1, leaves, memory, usual)

    def squares_on_host(self, leaves: Table) -> float:
        """Return the sum of the gradients' squares, from a kernel that runs on the host."""
        partials = array("d", bytes(8 * leaves.tiles))
        self.variant.target.prepare(self, 0, leaves, (None, None, partials, None))()
        return sum(partials)

    def reduce_tiles(
        self, sweep: Sweep, leaves: Table, coefficients: Memory, totals: Tensor | None
    ) -> Tensor:
        """Return a row for each reduction of `sweep`, with its result over each tile."""
        index = [x.reductions for x in self.sweeps].index(sweep.reductions)
        shape = len(sweep.reductions), leaves.tiles
        partials = torch.zeros(shape, dtype=torch.float64, device=self.variant.device)
        for i, reduced in enumerate(sweep.reductions):
            if identity := leaf.IDENTITY[reduced.operation]:
                partials[i].fill_(identity)
        self.variant.target.prepare(self, index, leaves, (coefficients, totals, partials, None))()
        return partials

    def reduce(
        self, sweep: Sweep, leaves: Table, coefficients: Memory, totals: Tensor | None
    ) -> list[Tensor]:
        """Return each reduction of `sweep` over each leaf. No order depends on the threads."""
        partials = self.reduce_tiles(sweep, leaves, coefficients, totals)
        offsets = uploads.uploaded_array(leaves.numbers[: leaves.leaves + 1], self.variant.device)
        return [
            torch.segment_reduce(  # its checks would wait for a GPU
                row, operation, offsets=offsets, unsafe=True, initial=leaf.IDENTITY[operation]
            )
            for row, (_, _, operation) in zip(partials, sweep.reductions, strict=True)
        ]
