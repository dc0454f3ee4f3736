"""Lay out one file of a container, and write it on all cores."""

import errno
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import CHECKSUM_BLOCK, READ_ALIGNMENT, add_to_checksums, crc32c
from colibri_py.errors import CheckpointError
from colibri_py.files import open_regular, replacing
from colibri_py.runtime.backend import round_up
from colibri_py.weights.contents import HeldMatrix
from colibri_py.weights.experts import PLANE_ALIGNMENT
from colibri_py.weights.pieces import Piece, pieces_of
from colibri_py.weights.sources.container import (
    PADDING_SUFFIX,
    QUANTIZED_FORMATS,
    checksum_table_name,
    metadata_for,
    table_bytes,
)
from colibri_py.weights.sources.safetensors import LENGTH_BYTES, StoredTensor

_QUEUED_PER_THREAD = 4

Item = HeldMatrix | StoredTensor
Run = Sequence[Item]  # starts on a page and lies as it is held, so that one read fetches it


class ContainerFile:
    """A file's layout, known before any of it is written.

    Args:
        origin: A name that no file with other weights has.

    Attributes:
        size: Its length in bytes.
        seed: The checksum of its header, from which those of its blocks go on.
    """

    def __init__(self, runs: Sequence[Run], origin: str) -> None:
        self._placed: list[tuple[Item, int]] = []  # with offsets from the header's end
        self._data_bytes = 0
        self._entries: dict[str, object] = {}
        for run in runs:
            for index, item in enumerate(run):
                self._place(item, PLANE_ALIGNMENT if index else READ_ALIGNMENT)
        quantized = {
            item.name: item.layout
            for item, _ in self._placed
            if isinstance(item, HeldMatrix) and item.layout.format.name in QUANTIZED_FORMATS
        }
        table = checksum_table_name(origin)
        self._pad(table, CHECKSUM_BLOCK)
        self._header = self._header_around(metadata_for(quantized, origin), table)
        self._entries.clear()
        self._covered_bytes = len(self._header) + self._data_bytes
        self.size = self._covered_bytes + table_bytes(self._covered_bytes)
        self.seed = crc32c(self._header)

    def is_at(self, path: Path) -> bool:
        """Whether `path` has this header and length. Only whole files ever get their name."""
        try:
            with open_regular(path) as file:
                header = file.read(len(self._header))
            return header == self._header and path.stat().st_size == self.size
        except (OSError, CheckpointError):
            return False

    def write(self, path: Path, threads: int, written: Callable[[int], None]) -> None:
        """`written` gets the count of bytes done so far, on the caller's thread."""
        with replacing(path) as file, ThreadPoolExecutor(threads) as pool:
            file.write(self._header)
            file.truncate(self.size)
            of_zeros = crc32c(bytes(CHECKSUM_BLOCK), self.seed)
            sums = np.full(self._covered_bytes // CHECKSUM_BLOCK, of_zeros, "<u4")
            add_to_checksums(sums, 0, np.frombuffer(self._header, np.uint8))
            queue: deque[Future[int]] = deque()
            done = 0
            for item, offset in self._placed:
                start = len(self._header) + offset
                for piece in pieces_of(item):
                    queue.append(pool.submit(_write_piece, piece, file.fileno(), start, sums))
                    if len(queue) > threads * _QUEUED_PER_THREAD:
                        done += queue.popleft().result()
                        written(done)
            for future in queue:
                future.result()
            file.seek(self._covered_bytes)
            file.write(sums.data)
        written(self.size)

    def _header_around(self, metadata: dict[str, str], table: str) -> bytes:
        """The checksums cover the header, whose length in turn depends on how many there are."""
        length = 0
        while True:
            size = table_bytes(length + self._data_bytes)
            offsets = self._data_bytes, self._data_bytes + size
            self._entries[table] = {"dtype": "U8", "shape": [size], "data_offsets": offsets}
            text = json.dumps({"__metadata__": metadata, **self._entries}).encode()
            if LENGTH_BYTES + len(text) <= length:
                padded = text.ljust(length - LENGTH_BYTES)
                return len(padded).to_bytes(LENGTH_BYTES, "little") + padded
            length = round_up(LENGTH_BYTES + len(text), READ_ALIGNMENT)

    def _pad(self, following: str, alignment: int) -> None:
        if gap := -self._data_bytes % alignment:
            self._append(following + PADDING_SUFFIX, "U8", [gap], gap)

    def _place(self, item: Item, alignment: int) -> None:
        self._pad(item.name, alignment)
        self._placed.append((item, self._data_bytes))
        size = item_bytes(item)
        if isinstance(item, StoredTensor):
            self._append(item.name, item.dtype, item.shape, size)
        elif item.layout.format.name in QUANTIZED_FORMATS:
            self._append(item.name, "U8", [size], size)
        else:
            shape = item.layout.rows, item.layout.cols
            self._append(item.name, item.layout.format.name, shape, size)

    def _append(self, name: str, dtype: str, shape: Sequence[int], size: int) -> None:
        offsets = self._data_bytes, self._data_bytes + size
        self._entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        self._data_bytes += size


def item_bytes(item: Item) -> int:
    return item.nbytes if isinstance(item, StoredTensor) else item.layout.end


def require_space(folder: Path, needed: int) -> None:
    """Raise OSError if the drive of `folder`, which need not exist yet, lacks `needed` bytes."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        reason = f"{needed / 1e6:,.1f} MB are needed, but only {free / 1e6:,.1f} MB are free"
        raise OSError(errno.ENOSPC, reason)


def _write_piece(piece: Piece, descriptor: int, start: int, sums: NDArray[np.uint32]) -> int:
    total = 0
    for offset, content in piece():
        add_to_checksums(sums, start + offset, content)
        done = 0
        while done < content.size:
            done += os.pwrite(descriptor, content[done:].data, start + offset + done)
        total += done
    return total
