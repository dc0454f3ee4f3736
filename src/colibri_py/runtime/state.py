"""What a sequence carries from one token to the next."""

from collections.abc import Hashable

from colibri_py import _native
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.tensor import Tensor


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

    def reset(self) -> None:
        recording = _native.Recording()
        for tensor in self._recurrent.values():
            recording.kv_clear(tensor, 1, 0, tensor.rows)
        self._memory.compile(recording)()
        self.position = 0
