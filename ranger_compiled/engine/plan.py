"""Decide which kernel call steps which rows. A plan holds no tensor of the user's."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ranger_compiled.engine import cache, layout, sharding, tiles
from ranger_compiled.engine.kernel import Kernel, Variant
from ranger_compiled.functional.leaf import is_centred
from ranger_compiled.options import Options

_MANY_ROWS = 1 << 16  # on a GPU, a piece this tall gets its own call, to keep its tiles few


class _Kind(NamedTuple):
    """What pieces must have in common to share a call."""

    variant: Variant
    span: int
    skew: int
    width: int = 0
    only: tuple[int, int] | None = None  # the leaf and offset of a piece that has a call to itself


_Batches = dict[_Kind, list[tuple[int, layout.Piece]]]  # each piece is with its leaf's index


class Leaf(NamedTuple):
    """One parameter, as a plan sees it."""

    layout: layout.Layout
    rows: sharding.Rows
    eager: str = ""  # why no kernel steps it
    alone: bool = False


class Call(NamedTuple):
    """One call of a kernel."""

    kernels: list[Kernel]  # for any step, and for a usual one
    tiles: tiles.Tiles
    span: int
    skew: int


class Plan:
    """The `calls` that step a list of parameters, and the `leaves` that they are.

    Making one compiles what it needs, so a compiler's failure comes before anything is stepped.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        tensors: Sequence[Mapping[str, Tensor]],
        options: Sequence[Options],
        compile: bool | None,
    ) -> None:
        self.failure = ""  # why compiling failed, if it did
        self.leaves: list[Leaf] = []
        off = "compile=False" if compile is False else ""
        if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
            off = "TORCH_COMPILE_DISABLE=1"
        self.shared = layout.sharing_memory([slots["param"] for slots in tensors])
        for i, (param, slots, settings) in enumerate(zip(params, tensors, options, strict=True)):
            centred = is_centred(param.shape, settings)
            rows = sharding.rows(param)
            rows = rows if centred else sharding.Rows(0, ())
            odd = "it shares memory with another parameter" if i in self.shared else ""
            if any(
                type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in slots.values()
            ):
                odd = "it is a tensor subclass"
            self.leaves.append(
                Leaf(
                    layout.describe(slots, centred, bool(rows.groups)), rows, off or odd, bool(odd)
                )
            )

        self.calls = self._compile(self._batch(), strict=bool(compile))
        indices = range(len(self.leaves))
        self.eager = [i for i in indices if self.leaves[i].eager]
        self.staged = [
            i for i in indices if self.leaves[i].layout.staged and not self.leaves[i].eager
        ]
        self.given_means = [
            i
            for i, leaf in enumerate(self.leaves)
            if leaf.rows.groups or (leaf.layout.variant.means != "inline" and not leaf.eager)
        ]
        self.detours = bool(self.eager or self.staged or self.given_means)
        self.slots = max(map(len, tensors))  # the residuals' column is left out if it is empty
        self.centred = [bool(leaf.rows.width) for leaf in self.leaves]
        self.devices: list[torch.device] = list({x.layout.variant.device: 0 for x in self.leaves})

    def _batch(self) -> _Batches:
        """Group the pieces that can share a call."""
        widths = {leaf.layout.span for leaf in self.leaves if leaf.layout.variant.means == "inline"}
        batches: _Batches = defaultdict(list)
        for i, leaf in enumerate(self.leaves):
            for piece in [] if leaf.eager else layout.pieces(leaf.layout, widths):
                variant = layout.variant_for(leaf.layout, piece)
                span = 1 if variant.means == "inline" else leaf.layout.span
                kind = _Kind(variant, span, leaf.layout.skew)
                if not variant.ragged:
                    only = (i, piece.offset) if piece.rows > _MANY_ROWS else None
                    kind = kind._replace(width=piece.width, only=only)
                batches[kind].append((i, piece))
        return batches

    def _compile(self, batches: _Batches, strict: bool) -> list[Call]:
        """Return a call for each batch. Unless `strict`, a leaf that lacks a kernel turns eager."""
        kernels = {}
        # The longest calls go first, so that a device has work while the rest are launched.
        for kind in sorted(batches, key=lambda x: -sum(tiles.work(y) for _, y in batches[x])):
            try:
                kernels[kind] = [*map(cache.kernel, layout.forms(kind.variant))]
            except cache.CompileError as error:
                if strict:
                    raise
                self.failure = str(error)
                for i, _ in batches[kind]:
                    self.leaves[i] = self.leaves[i]._replace(eager=f"compiling failed ({error})")
        return [
            Call(pair, tiles.Tiles(kind.variant, pieces), kind.span, kind.skew)
            for kind, pair in kernels.items()
            if (pieces := [x for x in batches[kind] if not self.leaves[x[0]].eager])
        ]
