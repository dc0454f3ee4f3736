"""What a sequence carries from one token to the next."""

from collections.abc import Hashable, Iterator

from colibri_py import _native
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor


class State:
    """A sequence's recurrent state and attention caches. A layer's part is made on first use.

    Attributes:
        capacity: The most positions that the caches hold.
        position: How many tokens have been taken in.
    """

    def __init__(self, memory: Memory, capacity: int) -> None:
        self.capacity = capacity
        self.position = 0
        self._memory = memory
        self._recurrent: dict[Hashable, Tensor] = {}
        self._caches: dict[Hashable, Tensor] = {}

    def recurrent(self, key: Hashable, rows: int, cols: int) -> Tensor:
        """State that is zero when a sequence starts and is changed by every token."""
        if key not in self._recurrent:
            self._recurrent[key] = self._memory.tensor(rows, cols)
        return self._recurrent[key]

    def cache(self, key: Hashable, heads: int, entry: int) -> Tensor:
        """`[heads * capacity, entry]`, of which only the positions taken in are ever read."""
        if key not in self._caches:
            self._caches[key] = self._memory.tensor(heads * self.capacity, entry, sparse=True)
        return self._caches[key]

    def recurrent_tensors(self) -> list[Tensor]:
        return list(self._recurrent.values())

    def cache_rows(self, begin: int, end: int) -> Iterator[Tensor]:
        """Positions [begin, end) of each head of each cache."""
        for cache in self._caches.values():
            for first in range(0, cache.rows, self.capacity):
                yield cache.row_range(first + begin, end - begin)

    def bytes_between(self, begin: int, end: int) -> int:
        """Of the recurrent state, and those positions of the caches."""
        recurrent = sum(tensor.rows * tensor.cols for tensor in self._recurrent.values())
        entries = sum(cache.rows // self.capacity * cache.cols for cache in self._caches.values())
        return ELEMENT_BYTES * (recurrent + (end - begin) * entries)

    def reset(self) -> None:
        recording = _native.Recording()
        for tensor in self._recurrent.values():
            recording.kv_clear(tensor, 1, 0, tensor.rows)
        self._memory.compile(recording)()
        self.position = 0
