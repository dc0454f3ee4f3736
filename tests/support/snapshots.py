"""A small state, and its snapshot as bytes."""

import io

import numpy as np

from colibri_py.runtime.backend import cpu_backend
from colibri_py.runtime.handles import Cache, Recurrent
from colibri_py.runtime.state_layout import PAGE_POSITIONS, StateLayout
from colibri_py.state import file
from colibri_py.state.sequence import Sequence
from colibri_py.state.store import StateStore

IDENTITY = bytes(range(32))
CAPACITY = 4


class SmallState:
    """One sequence, with a recurrent part [2, 2] and a cache of two heads with entries of 3."""

    def __init__(self, *, half=False):
        layout = StateLayout([Cache(2, 3)], [Recurrent(2, 2)], bits=16 if half else 32)
        self._dtype = np.float16 if half else np.float32
        self._store, self._sequence = StateStore(cpu_backend(threads=1), layout), Sequence()
        self._store.pages[None].grow(1)
        self._store.slots.grow(1)
        self._store.provide({self._sequence: CAPACITY})

    def fill(self, recurrent, cache):
        """`cache` is `[2, CAPACITY, 3]`."""
        page = np.zeros((2, PAGE_POSITIONS, 3), self._dtype)
        page[:, :CAPACITY] = cache
        self._store.write(self._sequence.slot, 0, recurrent)
        self._store.write(self._sequence.pages[None, 0], 0, page)

    def held(self, tokens):
        """The recurrent part, and the cache as `[2, tokens, 3]`."""
        recurrent = self._store.read(self._sequence.slot, 0, 16).view(np.float32).reshape(2, 2)
        page = self._store.read(self._sequence.pages[None, 0]).view(self._dtype).reshape(2, -1, 3)
        return recurrent, page[:, :tokens].copy()

    def snapshot_bytes(self, ids, logits):
        count = 0 if logits is None else logits.size
        size = file.state_bytes(self._store.layout, len(ids))
        header = file.Header(IDENTITY, np.array(ids, np.int32), count, [], size)
        content = io.BytesIO()
        file.write(content, header, logits, self._store, self._sequence)
        return content.getvalue()

    def restore(self, path):
        """The ids and logits. Like the engine, it takes no snapshot longer than the context."""
        header = file.read_header(path)
        if len(header.ids) > CAPACITY:
            raise file.UnusableError("is longer than the context")
        return header.ids.tolist(), file.read(path, header, self._store, self._sequence)
