"""What a kernel is specialised to, and what it needs from the kind of device that runs it."""

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.functional import precision
from ranger_compiled.ir import Rule

ALIGNMENT = 16  # the bytes in a GPU's wide load
LONG_ROW = 1 << 16  # beyond this, a float32 sum is too inexact, and one GPU block too slow
PIECE = 1024  # the most elements that one call of Inductor's update takes

# Where the row values come from. A kernel measures "whole" rows itself. Otherwise it is given one
# value for each run of memory ("runs"), two for a complex run ("pairs"), or one for each element
# of a run, which is then a column of the parameter ("columns").
Rows = Literal["whole", "runs", "pairs", "columns"]
Memory = array | Tensor | None  # an array is on the host
Launch = functools.partial


class Variant(NamedTuple):
    """No shape and no value of an option is part of it."""

    rule: Rule
    target: "Target"
    device: torch.device
    dtypes: tuple[tuple[str, torch.dtype], ...]  # real, for each slot that has elements
    rows: Rows = "whole"
    long: bool = False  # measures rows in float64
    aligned: bool = False  # its addresses and widths allow wide loads

    @property
    def slots(self) -> dict[str, torch.dtype]:
        return dict(self.dtypes)

    @property
    def working_dtype(self) -> torch.dtype:
        return precision.working_dtype(self.slots["param"])

    @property
    def typecode(self) -> str:
        """The working dtype, as `array` names it."""
        return "d" if self.working_dtype == torch.float64 else "f"

    @property
    def needs_noise(self) -> bool:
        """Whether it rounds stochastically. With a residual, the weights are rounded exactly."""
        exact = ("grad", "param") if "residual" in self.slots else ("grad",)
        return any(x == torch.bfloat16 for slot, x in self.dtypes if slot not in exact)

    def __str__(self) -> str:
        dtypes = "/".join(str(x).removeprefix("torch.") for x in dict.fromkeys(self.slots.values()))
        words = [str(self.device), dtypes]
        words.append("whole rows" if self.rows == "whole" else f"row values given for {self.rows}")
        if self.long:
            words.append("long rows")
        if self.aligned:
            words.append("aligned")
        return ", ".join(words)


class Generated(NamedTuple):
    """A kernel as text."""

    graph: str  # the FX graphs that Inductor was given
    code: str  # the C++ or Triton
    source: str  # a Python module that holds the code


class Target(ABC):
    """How kernels are written and launched on one kind of device."""

    suffix: str  # of a file of its code
    launches_in_c = False  # so that no signal handler can run during a launch
    runs_behind = False  # the host, which would have to wait to read a result

    @abstractmethod
    def longest_row(self, rows: int) -> int:
        """Return the greatest width at which a kernel measures that many rows itself."""

    @abstractmethod
    def specialised(
        self, variant: Variant, size: int, width: int, addresses: Iterable[int]
    ) -> Variant:
        """Return the variant for tensors at `addresses`, in rows or runs of `width`."""

    @abstractmethod
    def span(self, variant: Variant, width: int) -> int:
        """Return the elements in a tile, for rows or runs of `width`."""

    @abstractmethod
    def work(self, variant: Variant, size: int, width: int, tiles: int) -> int:
        """Return a leaf's share of what a launch divides: threads' time, or a GPU's scratch."""

    @abstractmethod
    def hardware(self, device: torch.device) -> str:
        """Name what the code that is generated for `device` depends on."""

    @abstractmethod
    def generate(self, variant: Variant) -> Generated: ...

    @abstractmethod
    def prepare(
        self, kernel: Any, sweep: int, table: Any, memory: tuple[Memory, ...], usual: bool = False
    ) -> Launch:
        """Return the call that runs a sweep. `table` and `memory` must outlive it.

        `memory` is the coefficients, the totals, the partial results and the noise. `usual` says
        that every leaf is known to take a usual step.
        """
