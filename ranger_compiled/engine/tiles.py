"""The table of tiles that tells one kernel call which rows to step."""

import math
import operator
import struct
from array import array
from bisect import bisect_right
from itertools import accumulate, compress, pairwise

from ranger_compiled.engine.kernel import TILE_COLUMNS, Variant
from ranger_compiled.engine.layout import Piece

_TILE = struct.Struct(f"{len(TILE_COLUMNS)}q")
TILE_BYTES = _TILE.size
# What starting a row and a piece costs a CPU thread, in elements.
_PER_ROW, _PER_PIECE = 16, 256
_LITTLE_WORK = 1 << 15  # a call this small is over before a second thread could help


def work(piece: Piece) -> int:
    return _PER_PIECE + piece.rows * (_PER_ROW + piece.width)


def _even_tiles(leaf: int, piece: Piece, height: int, units: int) -> bytes:
    end = piece.offset + piece.rows * piece.width
    offsets = array("q", range(piece.offset, end, height * piece.width))
    tiles = array("q", [leaf, 0, height, units]) * len(offsets)
    tiles[1 :: len(TILE_COLUMNS)] = offsets
    return tiles.tobytes()


class Tiles:
    """The `pieces` of one call, each with its leaf's index.

    On the CPU a piece is one tile. Elsewhere pieces have one width, and are cut to one height.
    """

    def __init__(self, variant: Variant, pieces: list[tuple[int, Piece]]) -> None:
        self.pieces, self._unit = pieces, variant.unit
        # The extra item makes the result a tuple even for one piece.
        self._of_owners = operator.itemgetter(*(i for i, _ in pieces), 0)
        self._work = [work(piece) for _, piece in pieces]
        self._shape: tuple[int, int] | None = None
        if variant.ragged:
            self._tiles = [
                _TILE.pack(i, x.offset, x.rows, x.width // self._unit) for i, x in pieces
            ]
        else:
            height = math.gcd(*(piece.rows for _, piece in pieces))
            self._shape = height, pieces[0][1].width // variant.unit
            self._tiles = [_even_tiles(i, piece, *self._shape) for i, piece in pieces]

    def table(self, live: list[bool], threads: int) -> tuple[bytes, tuple[int, int]]:
        """Return the tiles of the `live` leaves, and the shape to call the kernel with.

        That is (height, units), or for a ragged kernel, (whether to start threads, 0).
        """
        chosen = self._of_owners(live)
        tiles = [*compress(self._tiles, chosen)]
        if self._shape is None:
            starts = [0, *accumulate(compress(self._work, chosen))]
            if starts[-1] > _LITTLE_WORK:
                return self._dealt(tiles, starts, threads), (1, 0)
        return b"".join(tiles), self._shape or (0, 0)

    def _dealt(self, tiles: list[bytes], starts: list[int], threads: int) -> bytes:
        """Give each thread one run of equal work, which keeps its reads in memory order.

        `starts` has the work before each tile, and then the total. OpenMP gives threads equal
        counts of tiles, so runs are padded with empty ones of leaf 0.
        """

        def place(thread: int) -> tuple[int, float]:
            """Return the tile at which a thread begins, and how far through it."""
            done = starts[-1] * thread // threads
            i = bisect_right(starts, done, hi=len(tiles)) - 1
            return i, (done - starts[i]) / (starts[i + 1] - starts[i])

        def part(i: int, begin: float, end: float) -> bytes:
            leaf, offset, rows, units = _TILE.unpack(tiles[i])
            start, stop = round(rows * begin), round(rows * end)
            return _TILE.pack(leaf, offset + start * units * self._unit, stop - start, units)

        def share(i: int, begin: float, j: int, end: float) -> list[bytes]:
            if i == j:
                return [part(i, begin, end)]
            return [part(i, begin, 1), *tiles[i + 1 : j], part(j, 0, end)]

        shares = [b"".join(share(*a, *b)) for a, b in pairwise(map(place, range(threads + 1)))]
        longest = max(map(len, shares))
        return b"".join(x.ljust(longest, b"\0") for x in shares)
