"""One snapshot as a file, with its full pages in files of their own. See docs/formats.md."""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from colibri_py.runtime.state_layout import (
    PAGE_POSITIONS,
    PageKey,
    StateLayout,
    Window,
    earliest_start,
)
from colibri_py.runtime.tensor import ELEMENT_BYTES, Floats
from colibri_py.state.matching import Ids
from colibri_py.state.pool import Block, Bytes
from colibri_py.state.sequence import Sequence
from colibri_py.state.store import StateStore

VERSION = 3
DIGEST_BYTES = 32
_MAGIC = b"colibri\x1a"
_HEADER = struct.Struct("<8sI32sIIQ")  # magic, version, identity, tokens, logits, state bytes
_COUNT = struct.Struct("<I")
_FIRST_PAGE = struct.Struct("<II")  # a window or 0, and the number of its first page
_WITHOUT_WINDOWS = ((None, 0),)
_MOST_WINDOWS = 4096
_PIECE_BYTES = 8 << 20
_MOST_TOKENS = 1 << 24


class UnusableError(Exception):
    """Its message follows the word "which"."""


class DamagedPageError(UnusableError):
    pass


class Header(NamedTuple):
    identity: bytes
    ids: Ids
    logits: int  # how many
    pages: list[bytes]  # the digests of those in files of their own; version 1 has none
    state_bytes: int  # of the rest
    first_pages: tuple[PageKey, ...] = _WITHOUT_WINDOWS  # of each window

    @property
    def file_bytes(self) -> int:
        return len(self.encoded()) + ELEMENT_BYTES * self.logits + self.state_bytes + DIGEST_BYTES

    @property
    def version(self) -> int:
        """The oldest that can hold it."""
        return 3 if self.first_pages != _WITHOUT_WINDOWS else 2 if self.pages else 1

    @property
    def own_positions(self) -> range:
        full = len(self.ids) // PAGE_POSITIONS if self.version > 1 else 0
        return range(full * PAGE_POSITIONS, len(self.ids))

    @property
    def digests(self) -> dict[PageKey, bytes]:
        keys = full_pages(self.first_pages, self.own_positions.start)
        return dict(zip(keys, self.pages, strict=True))

    def encoded(self) -> bytes:
        sizes = len(self.ids), self.logits, self.state_bytes
        start = _HEADER.pack(_MAGIC, self.version, self.identity, *sizes) + self.ids.tobytes()
        if self.version > 2:
            start += _COUNT.pack(len(self.first_pages))
            start += b"".join(_FIRST_PAGE.pack(window or 0, n) for window, n in self.first_pages)
        return start + b"".join(self.pages)


class _Piece(NamedTuple):
    """Numbers that lie together in a file and in a block."""

    block: Block
    offset: int
    numbers: int
    dtype: np.dtype[np.number]  # in the block; the file has float32


def state_bytes(layout: StateLayout, positions: int) -> int:
    """In a file: the recurrent state, and so many positions of the caches."""
    recurrent = sum(each.rows * each.cols for each in layout.recurrents)
    cached = sum(c.heads * part.width for c in layout.caches for part in layout.parts_of(c))
    return ELEMENT_BYTES * (recurrent + positions * cached)


def first_pages(layout: StateLayout, sequence: Sequence) -> tuple[PageKey, ...]:
    """As a header has them. Within its first page, a sequence has freed nothing."""
    if sequence.computed < PAGE_POSITIONS or not layout.windows:
        return _WITHOUT_WINDOWS
    firsts = (min(n for w, n in sequence.pages if w == window) for window in layout.page_sizes)
    return tuple(zip(layout.page_sizes, firsts, strict=True))


def full_pages(firsts: tuple[PageKey, ...], tokens: int) -> Iterator[PageKey]:
    """In the order of the file."""
    return ((window, n) for window, first in firsts for n in range(first, tokens // PAGE_POSITIONS))


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return _read_header(file)


def write(
    file: BinaryIO, header: Header, logits: Floats | None, store: StateStore, sequence: Sequence
) -> None:
    checksum = hashlib.sha256()

    def put(content: bytes | memoryview) -> None:
        checksum.update(content)
        file.write(content)

    put(header.encoded())
    put(b"" if logits is None else logits.tobytes())
    for block, offset, count, dtype in _pieces(store.layout, sequence, header.own_positions):
        numbers = store.read(block, offset, count * dtype.itemsize).view(dtype)
        put(numbers.astype(np.float32, copy=False).data)
    file.write(checksum.digest())


def read(path: Path, expected: Header, store: StateStore, sequence: Sequence) -> Floats | None:
    """Fill what the file itself holds of a sequence that has its memory, and return the logits."""
    checksum = hashlib.sha256(expected.encoded())
    with path.open("rb") as file:

        def take(count: int) -> Floats:
            content = _read_exactly(file, count * ELEMENT_BYTES)
            checksum.update(content)
            return np.frombuffer(content, np.float32)

        if _read_header(file).encoded() != expected.encoded():
            raise UnusableError("has been replaced")
        if expected.state_bytes != state_bytes(store.layout, len(expected.own_positions)):
            raise UnusableError("has a state of another size")
        logits = take(expected.logits)
        for block, offset, count, dtype in _pieces(store.layout, sequence, expected.own_positions):
            store.write(block, offset, _as_held(take(count), dtype))
        if file.read() != checksum.digest():
            raise UnusableError("fails its checksum")
    return logits.reshape(1, -1) if logits.size else None


def read_page(path: Path, digest: bytes, layout: StateLayout, window: Window) -> Bytes:
    """A page's file is its memory as it was. Halves and float32 can stand in for each other."""
    count = PAGE_POSITIONS * sum(c.heads * c.width for c in layout.caches if c.window == window)
    with path.open("rb") as file:
        content = np.frombuffer(file.read(count * ELEMENT_BYTES + 1), np.uint8)
    if hashlib.sha256(content.data).digest() != digest:
        raise DamagedPageError(f"needs the page {path.name}, and that fails its checksum")
    if len(content) == layout.page_sizes[window]:
        return content
    if layout.bits == 8 or len(content) not in (2 * count, 4 * count):
        raise UnusableError("holds its caches at other bits")
    return _as_held(content.view(f"<f{len(content) // count}"), np.dtype(f"<f{layout.bits // 8}"))


def _as_held(numbers: Floats, dtype: np.dtype[np.number]) -> Bytes:
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            return numbers.astype(dtype, copy=False).view(np.uint8)
    except FloatingPointError:
        raise UnusableError("holds a number beyond the half range") from None


def _read_header(file: BinaryIO) -> Header:
    magic, version, identity, tokens, logits, state_bytes = _HEADER.unpack(
        _read_exactly(file, _HEADER.size)
    )
    if magic != _MAGIC:
        raise UnusableError("is no snapshot")
    if not 1 <= version <= VERSION:
        raise UnusableError(f"has version {version}, and this colibri reads up to {VERSION}")
    full = tokens // PAGE_POSITIONS if version > 1 else 0
    if not 0 < tokens <= _MOST_TOKENS or logits > _MOST_TOKENS or (version > 1 and not full):
        raise UnusableError("has a damaged header")
    ids = np.frombuffer(_read_exactly(file, tokens * ELEMENT_BYTES), np.int32)
    firsts = _read_first_pages(file, tokens) if version > 2 else _WITHOUT_WINDOWS
    pages = [_read_exactly(file, DIGEST_BYTES) for _ in full_pages(firsts, full * PAGE_POSITIONS)]
    header = Header(identity, ids, logits, pages, state_bytes, firsts)
    if header.file_bytes != os.fstat(file.fileno()).st_size:
        raise UnusableError("is not as long as its header says")
    return header


def _read_first_pages(file: BinaryIO, tokens: int) -> tuple[PageKey, ...]:
    (count,) = _COUNT.unpack(_read_exactly(file, _COUNT.size))
    if not 0 < count <= _MOST_WINDOWS:
        raise UnusableError("has a damaged header")
    pairs = _FIRST_PAGE.iter_unpack(_read_exactly(file, count * _FIRST_PAGE.size))
    firsts = tuple((window or None, first) for window, first in pairs)
    if earliest_start(firsts) > tokens or any(first for window, first in firsts if not window):
        raise UnusableError("has a damaged header")
    return firsts


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    content = file.read(size)
    if len(content) != size:
        raise UnusableError("is cut short")
    return content


def _pieces(layout: StateLayout, sequence: Sequence, positions: range) -> Iterator[_Piece]:
    """In the order of the file. `positions` starts at a page's edge."""
    for recurrent, start in layout.recurrents.items():
        assert sequence.slot
        size = recurrent.rows * recurrent.cols * ELEMENT_BYTES
        for done in range(0, size, _PIECE_BYTES):
            count = min(_PIECE_BYTES, size - done) // ELEMENT_BYTES
            yield _Piece(sequence.slot, start + done, count, np.dtype(np.float32))
    for cache, offset in layout.caches.items():
        for part in layout.parts_of(cache) * cache.heads:
            for first in positions[::PAGE_POSITIONS]:
                count = min(PAGE_POSITIONS, positions.stop - first) * part.width
                page = sequence.pages[cache.window, first // PAGE_POSITIONS]
                yield _Piece(page, offset, count, part.dtype)
            offset += part.size
