"""Read the header of one GGUF file: its metadata, and where each tensor's bytes lie."""

import math
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from colibri_py.errors import CheckpointError
from colibri_py.files import lfs_pointer, open_regular, unreadable
from colibri_py.weights.sources.gguf.metadata import MOST_KEYS, Cursor
from colibri_py.weights.sources.gguf.types import TYPES, UNREAD_TYPES, TensorType
from colibri_py.weights.sources.open_files import FileStamp, file_stamp

MAGIC = b"GGUF"
MOST_TENSORS = 65_536
_MOST_DIMENSIONS = 4
_MOST_SIDE = 2**31 - 1
_VERSIONS = 2, 3  # which differ only in that the third may be big-endian
_ALIGNMENT = 32  # unless general.alignment gives another
_REMEMBERED = 64  # headers


class TensorInfo(NamedTuple):
    name: str
    type: TensorType
    shape: tuple[int, ...]  # slowest first, as NumPy has it; the file lists them the other way
    offset: int  # in bytes, from the start of the file
    nbytes: int


class Header(NamedTuple):
    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    size: int  # in bytes, without the padding that follows it


def is_gguf(path: Path) -> bool:
    """By its first bytes, since Ollama's files have no extension."""
    try:
        with open_regular(path) as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError, CheckpointError):
        return False


def read_header(path: Path) -> Header:
    """Each tensor is checked against the file's length. To ask again costs nothing."""
    return _remembered(path, path.absolute(), file_stamp(path))


@lru_cache(_REMEMBERED)
def _remembered(path: Path, absolute: Path, stamp: FileStamp) -> Header:
    try:
        with open_regular(path) as file:
            return _parse(Cursor(path, file))
    except OSError as error:
        raise unreadable(path, error) from None


def parse_opened(path: Path, file: BinaryIO) -> Header:
    """Of `file`, only `read` is called, and `fileno` for its length."""
    return _parse(Cursor(path, file))


def _parse(cursor: Cursor) -> Header:
    _check_opening(cursor)
    tensor_count = cursor.count("tensors", MOST_TENSORS)
    metadata = cursor.metadata(cursor.count("keys", MOST_KEYS))
    listed = [_tensor(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", _ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.damaged("general.alignment is not a power of two")
    start = cursor.position + -cursor.position % alignment
    tensors: dict[str, TensorInfo] = {}
    for tensor in listed:
        if tensor.name in tensors:
            raise cursor.damaged(f"it repeats tensor {tensor.name}")
        if tensor.offset % alignment:
            raise cursor.damaged(f"tensor {tensor.name} is not aligned to {alignment} bytes")
        tensors[tensor.name] = tensor._replace(offset=start + tensor.offset)

    in_order = sorted(filter(attrgetter("nbytes"), listed), key=attrgetter("offset"))
    for first, second in pairwise(in_order):
        if first.offset + first.nbytes > second.offset:
            raise cursor.damaged(f"tensors {first.name} and {second.name} overlap")
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if needed > cursor.file_size:
        raise cursor.incomplete(f"{needed:,}")
    return Header(cursor.path, metadata, tensors, cursor.position)


def _check_opening(cursor: Cursor) -> None:
    path, magic = cursor.path, cursor.take(len(MAGIC))
    if magic == b"vers":
        raise lfs_pointer(path)
    if magic != MAGIC:
        raise CheckpointError(f"{path} is not a GGUF file")
    version = cursor.number("<I")
    if version and not version & 0xFFFF:
        raise CheckpointError(f"{path} is a big-endian GGUF file: use a little-endian one")
    if version not in _VERSIONS:
        raise CheckpointError(f"{path} is in version {version} of GGUF, but colibri reads 2 and 3")


def _tensor(cursor: Cursor) -> TensorInfo:
    """Its offset counts from the start of the data."""
    name = cursor.name()
    rank = cursor.limited(cursor.number("<I"), f"dimensions in tensor {name}", _MOST_DIMENSIONS)
    sides = [cursor.count(f"values along tensor {name}", _MOST_SIDE) for _ in range(rank)] or [1]
    number, offset = cursor.number("<I"), cursor.number("<Q")
    if (kind := TYPES.get(number)) is None:
        raise CheckpointError(
            f"{cursor.path}: tensor {name} is of type {UNREAD_TYPES.get(number, number)}, which "
            "colibri cannot read: use another quantization, such as Q4_K_M"
        )
    if sides[0] % kind.block_cols:
        raise cursor.damaged(
            f"tensor {name} has rows of {sides[0]}, but {kind.name} has blocks of {kind.block_cols}"
        )
    nbytes = math.prod(sides) // kind.block_cols * kind.block_bytes
    return TensorInfo(name, kind, tuple(reversed(sides)), offset, nbytes)
