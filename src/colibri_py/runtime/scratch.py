"""Memory for a program's intermediate results."""

import math

from colibri_py import _native
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor


class _Lease:
    """Gives a buffer back when the last tensor on it is dropped."""

    def __init__(self, buffer: _native.Buffer, free: list[_native.Buffer]) -> None:
        self._buffer = buffer
        self._free = free

    def __del__(self) -> None:
        self._free.append(self._buffer)


class ScratchFullError(Exception):
    """A recording would take the scratch memory beyond its limit."""


class Scratch:
    """Reuses a result's memory once the recording code holds no reference to it.

    No operation recorded from then on can read that result, and operations run in the order
    recorded. So models need not manage memory, and 93 layers take no more of it than one. Programs
    run one at a time, so they all share the same buffers.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._buffers: list[_native.Buffer] = []
        self._free: list[_native.Buffer] = []
        self._room = math.inf

    @property
    def held_bytes(self) -> int:
        return sum(buffer.size for buffer in self._buffers)

    def start_recording(self, room: float = math.inf) -> None:
        """`room` is the most bytes to allocate for it."""
        self._free = self._buffers.copy()
        self._room = room

    def take(self, rows: int, cols: int) -> Tensor:
        size = rows * cols * ELEMENT_BYTES
        # A small result that settled in a large buffer would force another large one.
        fitting = [buffer for buffer in self._free if size <= buffer.size <= 4 * size]
        if fitting:
            buffer = min(fitting, key=lambda buffer: buffer.size)
            self._free.remove(buffer)
        elif size > self._room:
            raise ScratchFullError
        else:
            buffer = self._memory.buffer(size)
            self._buffers.append(buffer)
            self._room -= size
        tensor = Tensor(buffer, 0, rows, cols, cols)
        tensor.owner = _Lease(buffer, self._free)
        return tensor
