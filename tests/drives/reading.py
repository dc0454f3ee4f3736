"""Files of random bytes, and reading them into memory with the native reader."""

import os
import sys

import numpy as np
import pytest

from colibri_py import _native
from colibri_py._native import Transfer

MB = 1 << 20


def write_copies(root, size, folders="a"):
    """One file of random bytes in each of some new folders."""
    content = np.random.default_rng(size).bytes(size)
    paths = [root / folder / "shard" for folder in folders]
    for path in paths:
        path.parent.mkdir()
        path.write_bytes(content)
    return paths


def require_unbuffered_reads(path):
    if sys.platform == "linux":
        try:
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
        except OSError:
            pytest.skip("this file system has no unbuffered reads")


class Target:
    """Zeroed memory to read into."""

    def __init__(self, size):
        self._backend = _native.cpu_backend(1, True, "portable")
        self.buffer = self._backend.allocate(size)

    def content(self):
        values = np.empty(self.buffer.size, np.uint8)
        self._backend.read(self.buffer, 0, values)
        return values.tobytes()


def collect(reader, jobs):
    tickets = []
    while len(tickets) < jobs:
        tickets += reader.collect()
    return tickets


def reads_right(reader, path, offset=0):
    """Whether one transfer gives the file's bytes from `offset` on."""
    expected = path.read_bytes()[offset:]
    target = Target(len(expected))
    reader.submit(0, [Transfer.copy(path, offset, len(expected), target.buffer, 0)])
    collect(reader, 1)
    return target.content() == expected
