"""Memory for a program's intermediate results."""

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


class Scratch:
    """Reuses a result's memory once the recording code holds no reference to it.

    No operation recorded from then on can read that result, and operations run in the order
    recorded. So models need not manage memory, and 93 layers take no more of it than one.
    """

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._free: list[_native.Buffer] = []

    def take(self, rows: int, cols: int) -> Tensor:
        size = rows * cols * ELEMENT_BYTES
        # A small result that settled in a large buffer would force another large one.
        fitting = [buffer for buffer in self._free if size <= buffer.size <= 4 * size]
        if fitting:
            buffer = min(fitting, key=lambda buffer: buffer.size)
            self._free.remove(buffer)
        else:
            buffer = self._memory.buffer(size)
        tensor = Tensor(buffer, 0, rows, cols, cols)
        tensor.owner = _Lease(buffer, self._free)
        return tensor
