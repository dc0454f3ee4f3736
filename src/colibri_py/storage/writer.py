"""Lay out one file of a container, and write it on all cores."""

import errno
import json
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from colibri_py._native import READ_ALIGNMENT
from colibri_py.checkpoint.container import PADDING_SUFFIX, QUANTIZED_FORMATS, metadata_for
from colibri_py.checkpoint.experts import PLANE_ALIGNMENT
from colibri_py.checkpoint.safetensors import LENGTH_BYTES, StoredTensor
from colibri_py.runtime.backend import round_up
from colibri_py.storage.inventory import HeldMatrix
from colibri_py.storage.pieces import Piece, pieces_of

PARTIAL_SUFFIX = ".partial"
_QUEUED_PER_THREAD = 4

Item = HeldMatrix | StoredTensor
Run = Sequence[Item]  # starts on a page and lies as it is held, so that one read fetches it


class ContainerFile:
    """A file's layout, known before any of it is written.

    Attributes:
        size: Its length in bytes.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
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
        text = json.dumps({"__metadata__": metadata_for(quantized), **self._entries}).encode()
        self._entries.clear()
        length = round_up(LENGTH_BYTES + len(text), READ_ALIGNMENT) - LENGTH_BYTES
        self._header = length.to_bytes(LENGTH_BYTES, "little") + text.ljust(length)
        self.size = len(self._header) + self._data_bytes

    def is_at(self, path: Path) -> bool:
        """Whether `path` has this header and length. Only whole files ever get their name."""
        try:
            with path.open("rb") as file:
                header = file.read(len(self._header))
            return header == self._header and path.stat().st_size == self.size
        except OSError:
            return False

    def write(self, path: Path, threads: int, written: Callable[[int], None]) -> None:
        """`written` gets the count of bytes done so far, on the caller's thread."""
        with replacing(path) as file, ThreadPoolExecutor(threads) as pool:
            file.write(self._header)
            file.truncate(self.size)
            queue: deque[Future[int]] = deque()
            done = 0
            for item, offset in self._placed:
                start = len(self._header) + offset
                for piece in pieces_of(item):
                    queue.append(pool.submit(_write_piece, piece, file.fileno(), start))
                    if len(queue) > threads * _QUEUED_PER_THREAD:
                        done += queue.popleft().result()
                        written(done)
            for future in queue:
                future.result()
        written(self.size)

    def _place(self, item: Item, alignment: int) -> None:
        if gap := -self._data_bytes % alignment:
            self._append(item.name + PADDING_SUFFIX, "U8", [gap], gap)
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


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only once it is whole and on the drive. Hold the folder's lock."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_space(folder: Path, needed: int) -> None:
    """Raise OSError if the drive of `folder`, which need not exist yet, lacks `needed` bytes."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        reason = f"{needed / 1e6:,.1f} MB are needed, but only {free / 1e6:,.1f} MB are free"
        raise OSError(errno.ENOSPC, reason)


def _write_piece(piece: Piece, descriptor: int, start: int) -> int:
    total = 0
    for offset, content in piece():
        done = 0
        while done < content.size:
            done += os.pwrite(descriptor, content[done:].data, start + offset + done)
        total += done
    return total
