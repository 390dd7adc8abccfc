"""Decide which kernel call steps which rows. A plan holds no tensor of the user's."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.engine import cache, layout, sharding
from ranger_compiled.engine.kernel import Kernel, Variant
from ranger_compiled.functional.leaf import is_centred
from ranger_compiled.options import Options

_FEW_ELEMENTS = 1 << 15  # a call this small is over before a second thread could help
_MANY_ROWS = 1 << 16  # a piece this tall gets its own call, which keeps the table of tiles small


class Leaf(NamedTuple):
    """One parameter, as a plan sees it."""

    layout: layout.Layout
    rows: sharding.Rows
    eager: str = ""  # why no kernel steps it
    alone: bool = False


class Call(NamedTuple):
    """One call of a kernel, on pieces of one width."""

    kernels: list[Kernel]  # for any step, and for a usual one
    height: int
    width: int
    span: int
    skew: int
    pieces: list[tuple[int, layout.Piece, bytes]]  # the leaf, its piece, and the piece's tiles


def _sharing_memory(params: Sequence[Tensor]) -> set[int]:
    """Find parameters that overlap, as tied weights can. One kernel call would race on them."""
    extents = []
    for i, x in enumerate(params):
        if x.numel() and (start := x.data_ptr()):
            extents.append((start, start + layout.extent(x), i))
    shared, reach, holder = set(), 0, 0
    for start, end, i in sorted(extents):
        if start < reach:
            shared |= {holder, i}
        if end > reach:
            reach, holder = end, i
    return shared


def _tiles(index: int, piece: layout.Piece, height: int) -> bytes:
    tiles = array("q", [index, 0]) * (piece.rows // height)
    end = piece.offset + piece.rows * piece.width
    tiles[1::2] = array("q", range(piece.offset, end, height * piece.width))
    return tiles.tobytes()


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
        shared = _sharing_memory([slots["param"] for slots in tensors])
        for i, (param, slots, settings) in enumerate(zip(params, tensors, options, strict=True)):
            centred = is_centred(param.shape, settings)
            rows = sharding.rows(param)
            rows = rows if centred else sharding.Rows(0, ())
            odd = "it shares memory with another parameter" if i in shared else ""
            if any(
                type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ for x in slots.values()
            ):
                odd = "it is a tensor subclass"
            self.leaves.append(
                Leaf(
                    layout.describe(slots, centred, bool(rows.groups)), rows, off or odd, bool(odd)
                )
            )

        kernels: dict[Variant, list[Kernel]] = {}
        widths = {leaf.layout.span for leaf in self.leaves if leaf.layout.variant.means == "inline"}
        batches: defaultdict[tuple[Any, ...], list[tuple[int, layout.Piece]]] = defaultdict(list)
        for i, leaf in enumerate(self.leaves):
            pieces = [] if leaf.eager else layout.pieces(leaf.layout, widths)
            variants = [layout.variant_for(leaf.layout, piece) for piece in pieces]
            try:
                for variant in variants:
                    if variant not in kernels:
                        kernels[variant] = [cache.kernel(form) for form in layout.forms(variant)]
            except cache.CompileError as error:
                if compile:
                    raise
                self.failure = str(error)
                self.leaves[i] = leaf._replace(eager=f"compiling failed ({error})")
                continue
            for piece, variant in zip(pieces, variants, strict=True):
                span = 1 if variant.means == "inline" else leaf.layout.span
                alone = (i, piece.offset) if piece.rows > _MANY_ROWS else None
                key = variant, piece.width, piece.height, span, leaf.layout.skew, alone
                batches[key].append((i, piece))

        self.calls: list[Call] = []
        for (variant, width, height, span, skew, _), members in batches.items():
            height = height or math.gcd(*(piece.rows for _, piece in members))
            tiled = [(i, piece, _tiles(i, piece, height)) for i, piece in members]
            small = width * sum(piece.rows for _, piece in members) <= _FEW_ELEMENTS
            pair = kernels[variant][2:] if small else kernels[variant][:2]
            self.calls.append(Call(pair, height, width, span, skew, tiled))
        # The longest calls go first, so that a device has work while the rest are launched.
        self.calls.sort(
            key=lambda call: -call.width * sum(piece.rows for _, piece, _ in call.pieces)
        )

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
