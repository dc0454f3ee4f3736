"""Parts of files on the hub, fetched to their places in local files that have holes elsewhere."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import huggingface_hub
from huggingface_hub.utils import httpx

from colibri_py.errors import CheckpointError
from colibri_py.hub.client import Hub
from colibri_py.hub.download import connections

Range = tuple[int, int]  # the first byte, and the one after the last

_PIECE_BYTES = 128 << 20  # of one request, and the most on a connection that a kill can undo
_JOURNALS = ".fetched"

_T = TypeVar("_T")


class SparseFile:
    """A journal lists the ranges that have reached the drive, since the file cannot show that."""

    def __init__(self, hub: Hub, commit: str, path: Path, size: int) -> None:
        self.path, self.size = path, size
        self.url = huggingface_hub.hf_hub_url(hub.hub_id, path.name, revision=commit)
        self._hub = hub
        self._journal = path.parent / _JOURNALS / path.name

    def is_begun(self) -> bool:
        return (
            self._journal.exists() and self.path.exists() and self.path.stat().st_size == self.size
        )

    def begin(self) -> None:
        """Make it one hole."""
        self._journal.parent.mkdir(exist_ok=True)
        self._journal.write_bytes(b"")
        self.path.unlink(missing_ok=True)
        with self.path.open("wb") as file:
            file.truncate(self.size)

    def missing(self, wanted: Iterable[Range]) -> list[Range]:
        fetched = []
        for line in self._journal.read_bytes().splitlines():
            with suppress(ValueError, TypeError):  # a line that a power cut has torn
                start, end = map(int, json.loads(line))
                fetched.append((start, end))
        return without(wanted, fetched)

    def forget(self) -> None:
        """Have all of it fetched again."""
        self._journal.unlink()

    def read(self, start: int, end: int) -> bytes:
        """Fetched first, if need be."""
        if end > self.size:
            raise CheckpointError(f"{self.path.name} of {self._hub.hub_id} is cut short or damaged")
        for piece in self.missing([(start, end)]):
            self.fetch(piece, lambda size: None)
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def fetch(self, piece: Range, advance: Callable[[int], object]) -> None:
        start, end = piece
        with self.path.open("r+b") as file:
            file.seek(start)
            try:
                self._hub.patiently(partial(self._fetch_rest, file, end, advance), file.tell)
            finally:
                file.flush()
                os.fsync(file.fileno())
                with self._journal.open("a") as journal:
                    journal.write(f"\n[{start}, {file.tell()}]")

    def _fetch_rest(self, file: BinaryIO, end: int, advance: Callable[[int], object]) -> None:
        first = file.tell()
        with self._hub.get(self.url, first, end) as response:
            if response.headers.get("Content-Range") != f"bytes {first}-{end - 1}/{self.size}":
                raise CheckpointError(
                    f"the server of {self.url} does not send the range of bytes that was asked "
                    "for, and a share needs that: pull the whole model"
                )
            for piece in response.iter_bytes():
                if self._hub.stop.is_set():
                    raise CancelledError
                advance(file.write(piece[: end - file.tell()]))
                if file.tell() == end:
                    return
        raise httpx.RemoteProtocolError(f"{self.path.name} ended after {file.tell():,} bytes")


def in_parallel(hub: Hub, work: Callable[[_T], object], items: Iterable[_T]) -> None:
    with connections(hub) as pool:
        for done in as_completed([pool.submit(work, item) for item in items]):
            done.result()


def pieces(ranges: Sequence[Range]) -> list[Range]:
    return [
        (first, min(first + _PIECE_BYTES, end))
        for start, end in ranges
        for first in range(start, end, _PIECE_BYTES)
    ]


def joined(ranges: Iterable[Range]) -> list[Range]:
    """The same bytes in as few ranges as can be, in order."""
    result: list[Range] = []
    for start, end in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        elif start < end:
            result.append((start, end))
    return result


def without(ranges: Iterable[Range], removed: Iterable[Range]) -> list[Range]:
    result, gaps = [], joined(removed)[::-1]
    for start, end in joined(ranges):
        position = start
        while gaps and gaps[-1][0] < end:
            result.append((position, gaps[-1][0]))
            position = max(position, gaps[-1][1])
            if position > end:  # this gap may cut the next range too
                break
            gaps.pop()
        result.append((position, end))
    return [(start, end) for start, end in result if start < end]
