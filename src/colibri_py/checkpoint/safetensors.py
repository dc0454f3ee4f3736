"""Read the header of a safetensors file, which says where each tensor's bytes lie.

The safetensors library does not reveal offsets, and streaming experts from disk needs them.
"""

import math
import os
import reprlib
from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from colibri_py._native import MatrixLayout
from colibri_py.checkpoint.container import PADDING_SUFFIX, recorded_matrices
from colibri_py.checkpoint.files import lfs_pointer, open_regular, parse_json, unreadable
from colibri_py.checkpoint.upstream import Stamps, add_stamps
from colibri_py.errors import CheckpointError

LENGTH_BYTES = 8  # the file opens with the header's length, a little-endian u64
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = 16
_MOST_COUNT = 2**62  # so that sizes and offsets fit signed 64-bit integers
_ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}


class StoredTensor(NamedTuple):
    """Where a tensor lies on disk, row-major and little-endian.

    A container's quantized matrix has its recorded format as `dtype`, and its recorded `shape`.
    """

    name: str
    path: Path
    offset: int  # in bytes, from the start of the file
    nbytes: int
    dtype: str  # as the format spells it: "BF16", "U8", ...
    shape: tuple[int, ...]
    group: int = 0  # of a recorded matrix


def read_header(path: Path, stamps: Stamps | None = None) -> dict[str, StoredTensor]:
    """The file's tensors by name, each checked against its shape and the file's length.

    Args:
        stamps: Gains the formats that the file states in upstream's way.
    """
    text, file_bytes = _read_header_bytes(path)
    try:
        entries = parse_json(path, text)
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} is damaged: its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    matrices = recorded_matrices(path, metadata)
    if stamps is not None:
        add_stamps(stamps, path, metadata)

    data_start = LENGTH_BYTES + len(text)
    tensors = {name: _parse(name, entry, path, data_start) for name, entry in entries.items()}
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if file_bytes < needed:
        raise _incomplete(path, file_bytes, f"{needed:,}")
    _refuse_overlaps(tensors.values())
    return tensors if matrices is None else _as_recorded(path, tensors, matrices)


def _refuse_overlaps(tensors: Iterable[StoredTensor]) -> None:
    in_order = sorted(filter(attrgetter("nbytes"), tensors), key=attrgetter("offset"))
    for first, second in pairwise(in_order):
        if first.offset + first.nbytes > second.offset:
            raise CheckpointError(f"{first.path}: tensors {first.name} and {second.name} overlap")


def _as_recorded(
    path: Path, tensors: dict[str, StoredTensor], matrices: dict[str, MatrixLayout]
) -> dict[str, StoredTensor]:
    for name, layout in matrices.items():
        tensor = tensors.get(name)
        shape = layout.rows, layout.cols
        if tensor is None or (tensor.dtype, tensor.nbytes) != ("U8", layout.end):
            raise CheckpointError(
                f"{path} is damaged: tensor {name} is recorded as {layout.format.name} "
                f"{list(shape)}, but is not {layout.end:,} bytes of U8"
            )
        tensors[name] = tensor._replace(dtype=layout.format.name, shape=shape, group=layout.group)
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(PADDING_SUFFIX)}


def _read_header_bytes(path: Path) -> tuple[bytes, int]:
    """The header's JSON, and the length of the whole file."""
    try:
        with open_regular(path) as file:
            file_bytes = os.fstat(file.fileno()).st_size
            if file_bytes < LENGTH_BYTES:
                raise _incomplete(path, file_bytes, f"at least {LENGTH_BYTES}")
            opening = file.read(LENGTH_BYTES)
            if opening == b"version ":
                raise lfs_pointer(path)
            length = int.from_bytes(opening, "little")
            if length > _MAX_HEADER_BYTES:
                raise CheckpointError(f"{path} is not a safetensors file")
            if file_bytes < LENGTH_BYTES + length:
                raise _incomplete(path, file_bytes, f"at least {LENGTH_BYTES + length:,}")
            return file.read(length), file_bytes
    except OSError as error:
        raise unreadable(path, error) from None


def _parse(name: str, entry: Any, path: Path, data_start: int) -> StoredTensor:
    try:
        dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
        begin, end = entry["data_offsets"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path}: tensor {name} lacks a dtype, shape or offsets") from None
    if len(shape) > _MOST_DIMENSIONS:
        raise CheckpointError(f"{path}: tensor {name} has more than {_MOST_DIMENSIONS} dimensions")
    for count in (begin, end, *shape):
        if type(count) is not int or not 0 <= count <= _MOST_COUNT:
            shown = reprlib.repr(count)
            raise CheckpointError(f"{path}: tensor {name} has {shown} as a size or offset")
    if dtype not in _ITEM_BYTES:
        raise CheckpointError(f"{path}: tensor {name} has the unknown dtype {dtype}")
    nbytes = math.prod(shape) * _ITEM_BYTES[dtype]
    if end - begin != nbytes:
        raise CheckpointError(
            f"{path}: tensor {name} has {end - begin:,} bytes, "
            f"but {dtype} {list(shape)} needs {nbytes:,}"
        )
    return StoredTensor(name, path, data_start + begin, nbytes, dtype, shape)


def _incomplete(path: Path, file_bytes: int, needed: str) -> CheckpointError:
    return CheckpointError(f"{path} is incomplete: it has {file_bytes:,} bytes and needs {needed}")
