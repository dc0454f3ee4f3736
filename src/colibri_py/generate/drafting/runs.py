"""Where a text's latest tokens have stood before, found in time that does not grow with it."""

from array import array

import numpy as np

_LENGTHS = (2, 4, 8, 16)  # of the runs that are indexed; each is twice the one before
_FACTOR = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2^64
_MASK = 2**64 - 1
_POWERS = [pow(_FACTOR, length, 2**64) for length in _LENGTHS]
_LEAST_BITS = 12


class Runs:
    """For each length, a table from the hash of a run to where it last ended.

    A collision replaces an entry, so the caller must compare the tokens.
    """

    def __init__(self, ids: list[int], count: int) -> None:
        self._ids = ids
        self._hashes: list[int] = []
        self._index(count)

    def add(self) -> list[int]:
        """Take in one more id. Returns the ends of earlier runs like those that it ends, or 0."""
        if self._count >> self._bits > 0:
            self._index(self._count)
        self._count += 1
        hashes = self._hashes
        whole = (hashes[-1] + self._ids[self._count - 1]) * _FACTOR & _MASK
        ends = []
        for length, power, table in zip(_LENGTHS, _POWERS, self._tables, strict=True):
            if length <= self._count:
                place = ((whole - hashes[-length] * power) & _MASK) >> self._shift
                ends.append(table[place])
                table[place] = self._count
        self._hashes = [*hashes[1 - _LENGTHS[-1] :], whole]
        return ends

    def _index(self, count: int) -> None:
        """All at once, in tables that serve until the text has doubled."""
        self._count = count
        self._bits = max(_LEAST_BITS, count.bit_length() + 1)
        self._shift = 64 - (self._bits + 1)
        self._tables = []
        runs = np.array(self._ids[:count], np.uint64) * np.uint64(_FACTOR)
        for length in _LENGTHS:
            half = length // 2
            runs = runs[:-half] * np.uint64(pow(_FACTOR, half, 2**64)) + runs[half:]
            table = array("i", bytes(8 << self._bits))
            ends = np.arange(length, length + len(runs), dtype=np.int32)
            np.maximum.at(np.frombuffer(table, np.int32), runs >> np.uint64(self._shift), ends)
            self._tables.append(table)
        self._hashes = [0]  # of the text up to each of its latest places, from any start
        for token in self._ids[max(0, count - _LENGTHS[-1]) : count]:
            self._hashes.append((self._hashes[-1] + token) * _FACTOR & _MASK)
