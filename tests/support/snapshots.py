"""A small state, and its snapshot as bytes."""

import io

import numpy as np

from colibri_py.runtime.state import State
from colibri_py.state import file

IDENTITY = bytes(range(32))
CAPACITY = 4


def small_state(backend):
    """A recurrent part [2, 2] and a cache of two heads with entries of 3, and those tensors."""
    state = State(backend, CAPACITY)
    return state, [state.recurrent("kda", 2, 2), state.cache("attention", 2, 3)]


def snapshot_bytes(backend, state, ids, logits):
    count = 0 if logits is None else logits.size
    header = file.Header(IDENTITY, np.array(ids, np.int32), count, state.bytes_between(0, len(ids)))
    content = io.BytesIO()
    file.write(content, header, logits, backend, state)
    return content.getvalue()


def restore(path, backend, state):
    """The ids and logits. Like the engine, it takes no snapshot that is longer than the context."""
    header = file.read_header(path)
    if len(header.ids) > state.capacity:
        raise file.UnusableError("is longer than the context")
    return header.ids.tolist(), file.read(path, header, backend, state)
