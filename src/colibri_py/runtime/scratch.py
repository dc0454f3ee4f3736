"""Memory for a program's intermediate results."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from colibri_py import _native
from colibri_py.runtime.backend import Memory, round_up
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor

_ALIGNMENT = 256
# In a pass of so few rows, a result's memory rests while so many others are freed. Neighbouring
# operations then share no memory by chance, so a GPU can fuse them or run them side by side.
_FEW_ROWS = 16
_RESTING = 8


class _Piece(NamedTuple):
    buffer: _native.Buffer
    offset: int
    size: int


class _Lease:
    """Gives a piece back when the last tensor on it is dropped."""

    def __init__(self, piece: _Piece, free: list[_Piece]) -> None:
        self._piece = piece
        self._free = free

    def __del__(self) -> None:
        self._free.append(self._piece)


class Scratch:
    """Reuses a result's memory once the recording code holds no reference to it.

    No operation recorded from then on can read that result, and operations run in the order
    recorded. So models need not manage memory, and 93 layers take no more of it than one. Programs
    run one at a time, so they all share the same buffers.

    Attributes:
        temporaries: What a GPU's kernels take within an operation.
    """

    def __init__(self, memory: Memory) -> None:
        self.temporaries = _native.Temporaries()
        self._memory = memory
        self._buffers: list[_native.Buffer] = []
        self._buffer_bytes = 0
        self.start_recording()

    @property
    def held_bytes(self) -> int:
        return self._buffer_bytes + self.temporaries.held_bytes

    @property
    def largest_bytes(self) -> int:
        """None of its buffers is larger. Of the temporaries only the sum is known."""
        return max([self.temporaries.held_bytes, *(buffer.size for buffer in self._buffers)])

    def start_recording(self, room: float = math.inf) -> None:
        """`room` is the most bytes to allocate for it."""
        self._free = [_Piece(buffer, 0, buffer.size) for buffer in self._buffers]
        self._resting: list[_Piece] = []
        self._most_resting = 0
        self._unlent: _Piece | None = None  # the rest of the buffer that is being lent
        self._lent: list[_Piece] = []  # those of its pieces that are free again
        self.temporaries.most_bytes = self.temporaries.held_bytes + room

    def suit(self, rows: int, widest: int) -> None:
        """Prepare for a pass of so many rows, whose largest result has `widest` columns."""
        self._most_resting = _RESTING if rows <= _FEW_ROWS else 0
        if rows > self._memory.tile_rows and widest:
            self.take_whole(rows, widest)  # now, so that even the first tile can borrow it

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Results may take parts of the largest idle buffer, and must all be dropped by the end."""
        self._wake(keeping=0)
        lender = max(self._free, key=lambda piece: piece.size, default=None)
        if lender:
            self._free.remove(lender)
        self._unlent = lender
        yield
        if lender:
            assert sum(piece.size for piece in (self._unlent, *self._lent) if piece) == lender.size
            self._free.append(lender)
        self._unlent, self._lent = None, []

    def take(self, rows: int, cols: int) -> Tensor:
        size, rest = round_up(rows * cols * ELEMENT_BYTES, _ALIGNMENT), self._unlent
        if piece := _take_fitting(self._lent, size):
            return _leased(piece, rows, cols, self._lent)
        if rest and size <= rest.size:
            self._unlent = _Piece(rest.buffer, rest.offset + size, rest.size - size)
            return _leased(rest._replace(size=size), rows, cols, self._lent)
        return self.take_whole(rows, cols)

    def take_whole(self, rows: int, cols: int) -> Tensor:
        """In a buffer of its own, which it may keep beyond `lending`."""
        size = rows * cols * ELEMENT_BYTES
        self._wake(keeping=self._most_resting)
        piece = _take_fitting(self._free, size)
        if piece is None:
            if self.temporaries.held_bytes + size > self.temporaries.most_bytes:
                raise _native.ScratchFullError
            self.temporaries.most_bytes -= size  # Both draw on one allowance.
            piece = _Piece(self._memory.buffer(size), 0, size)
            self._buffers.append(piece.buffer)
            self._buffer_bytes += size
        return _leased(piece, rows, cols, self._resting)

    def _wake(self, keeping: int) -> None:
        while len(self._resting) > keeping:
            self._free.append(self._resting.pop(0))


def _take_fitting(pieces: list[_Piece], size: int) -> _Piece | None:
    # A small result that settled in a large piece would force another large one.
    fitting = [piece for piece in pieces if size <= piece.size <= 4 * size]
    piece = min(fitting, key=lambda piece: piece.size, default=None)
    if piece:
        pieces.remove(piece)
    return piece


def _leased(piece: _Piece, rows: int, cols: int, free: list[_Piece]) -> Tensor:
    tensor = Tensor(piece.buffer, piece.offset, rows, cols, cols)
    tensor.owner = _Lease(piece, free)
    return tensor
