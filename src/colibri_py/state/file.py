"""One snapshot as a file. Its format, in docs/prefixes.md, changes only with its version."""

import hashlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from colibri_py.runtime.backend import Backend
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import ELEMENT_BYTES, Floats, Tensor
from colibri_py.state.matching import Ids

VERSION = 1
_MAGIC = b"colibri\x1a"
_HEADER = struct.Struct("<8sI32sIIQ")  # magic, version, identity, tokens, logits, state bytes
_CHECKSUM_BYTES = 32
_PIECE_BYTES = 8 << 20
_MOST_TOKENS = 1 << 24


class UnusableError(Exception):
    """Its message follows the word "which"."""


class Header(NamedTuple):
    identity: bytes
    ids: Ids
    logits: int  # how many
    state_bytes: int

    @property
    def file_bytes(self) -> int:
        numbers = ELEMENT_BYTES * (len(self.ids) + self.logits)
        return _HEADER.size + numbers + self.state_bytes + _CHECKSUM_BYTES

    def encoded(self) -> bytes:
        sizes = len(self.ids), self.logits, self.state_bytes
        return _HEADER.pack(_MAGIC, VERSION, self.identity, *sizes) + self.ids.tobytes()


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return _read_header(file)


def write(
    file: BinaryIO, header: Header, logits: Floats | None, backend: Backend, state: State
) -> None:
    checksum = hashlib.sha256()

    def put(content: bytes | memoryview) -> None:
        checksum.update(content)
        file.write(content)

    put(header.encoded())
    put(b"" if logits is None else logits.tobytes())
    for piece in _pieces(state, len(header.ids)):
        put(backend.read(piece).data)
    file.write(checksum.digest())


def read(path: Path, expected: Header, backend: Backend, state: State) -> Floats | None:
    """Fill the state and return the logits. After an error, the state holds nothing of use."""
    checksum = hashlib.sha256(expected.encoded())
    with path.open("rb") as file:

        def take(count: int) -> Floats:
            content = _read_exactly(file, count * ELEMENT_BYTES)
            checksum.update(content)
            return np.frombuffer(content, np.float32)

        if _read_header(file).encoded() != expected.encoded():
            raise UnusableError("has been replaced")
        if expected.state_bytes != state.bytes_between(0, len(expected.ids)):
            raise UnusableError("has a state of another size")
        logits = take(expected.logits)
        for piece in _pieces(state, len(expected.ids)):
            backend.write(piece, take(piece.rows * piece.cols))
        if file.read() != checksum.digest():
            raise UnusableError("fails its checksum")
    return logits.reshape(1, -1) if logits.size else None


def _read_header(file: BinaryIO) -> Header:
    magic, version, identity, tokens, logits, state_bytes = _HEADER.unpack(
        _read_exactly(file, _HEADER.size)
    )
    if magic != _MAGIC:
        raise UnusableError("is no snapshot")
    if version != VERSION:
        raise UnusableError(f"has version {version}, and this colibri reads version {VERSION}")
    if not 0 < tokens <= _MOST_TOKENS or logits > _MOST_TOKENS:
        raise UnusableError("has a damaged header")
    ids = np.frombuffer(_read_exactly(file, tokens * ELEMENT_BYTES), np.int32)
    header = Header(identity, ids, logits, state_bytes)
    if header.file_bytes != os.fstat(file.fileno()).st_size:
        raise UnusableError("is not as long as its header says")
    return header


def _read_exactly(file: BinaryIO, size: int) -> bytes:
    content = file.read(size)
    if len(content) != size:
        raise UnusableError("is cut short")
    return content


def _pieces(state: State, tokens: int) -> Iterator[Tensor]:
    for tensor in (*state.recurrent_tensors(), *state.cache_rows(0, tokens)):
        step = max(1, _PIECE_BYTES // (tensor.cols * ELEMENT_BYTES))
        for first in range(0, tensor.rows, step):
            yield tensor.row_range(first, min(step, tensor.rows - first))
