"""Read the header of a safetensors file, which says where each tensor's bytes lie.

The safetensors library does not reveal offsets, and streaming experts from disk needs them.
"""

import math
import reprlib
from collections.abc import Iterable
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from colibri_py._native import CHECKSUM_BLOCK, File, MatrixLayout, crc32c
from colibri_py.errors import CheckpointError
from colibri_py.files import lfs_pointer, parse_json
from colibri_py.weights.sources.container import (
    PADDING_SUFFIX,
    QUANTIZED_FORMATS,
    checksum_table_name,
    origin_of,
    recorded_matrices,
    table_bytes,
)
from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.upstream import Stamps, add_stamps

LENGTH_BYTES = 8  # the file opens with the header's length, a little-endian u64
MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_DIMENSIONS = 16
_MOST_COUNT = 2**62  # so that sizes and offsets fit signed 64-bit integers
_ITEM_BITS = {
    "F4": 4,
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 8),
    **dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 8),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 16),
    **dict.fromkeys(("U32", "I32", "F32"), 32),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 64),
}


class StoredTensor(NamedTuple):
    """Where a tensor lies on disk, row-major and little-endian.

    A container's quantized matrix has its recorded format as `dtype`, and its recorded `shape`.
    """

    name: str
    file: File
    offset: int  # in bytes, from the start of the file
    nbytes: int
    dtype: str  # as the format spells it: "BF16", "U8", ...
    shape: tuple[int, ...]
    group: int = 0  # of a recorded matrix

    @property
    def path(self) -> Path:
        return self.file.path


def read_header(path: Path, stamps: Stamps | None = None) -> dict[str, StoredTensor]:
    """`read_tensors` for a file that is not open yet. It closes with the last of its tensors."""
    return read_tensors(File(path), stamps)


def read_tensors(
    file: File, stamps: Stamps | None = None, *, origin: str | None = None
) -> dict[str, StoredTensor]:
    """The file's tensors by name, each checked against its shape and the file's length.

    If the file has checksums, its header and all later reads of it are held to them.

    Args:
        stamps: Gains the formats that the file states in upstream's way.
        origin: What colibri must have written the file as.
    """
    path, header = file.path, header_bytes(file)
    try:
        entries = parse_json(path, header[LENGTH_BYTES:])
    except (ValueError, RecursionError):
        entries = None
    if not isinstance(entries, dict):
        raise CheckpointError(f"{path} is damaged: its header is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    matrices = recorded_matrices(path, metadata)
    if stamps is not None:
        add_stamps(stamps, path, metadata)

    tensors = {name: _parse(name, entry, file, len(header)) for name, entry in entries.items()}
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)
    if file.size < needed:
        raise _incomplete(file, f"{needed:,}")
    _refuse_overlaps(tensors.values())
    if matrices is not None:
        tensors = _as_recorded(path, tensors, matrices)
    written_as = origin_of(metadata)
    if origin not in (None, written_as):
        raise CheckpointError(f"{path} is not the file that was written under that name")
    if written_as is not None:
        _expect_checksums(file, header, tensors.pop(checksum_table_name(written_as), None))
    return tensors


def header_bytes(file: File) -> bytes:
    """All that comes before the first tensor: the header's length, and its JSON."""
    if file.size < LENGTH_BYTES:
        raise _incomplete(file, f"at least {LENGTH_BYTES}")
    opening = read_bytes(file, 0, LENGTH_BYTES).tobytes()
    if opening == b"version ":
        raise lfs_pointer(file.path)
    length = int.from_bytes(opening, "little")
    if length > MOST_HEADER_BYTES:
        raise CheckpointError(f"{file.path} is not a safetensors file")
    if file.size < LENGTH_BYTES + length:
        raise _incomplete(file, f"at least {LENGTH_BYTES + length:,}")
    return opening + read_bytes(file, LENGTH_BYTES, length).data


def _expect_checksums(file: File, header: bytes, table: StoredTensor | None) -> None:
    if table is None or table.offset % CHECKSUM_BLOCK or table.nbytes != table_bytes(table.offset):
        raise CheckpointError(f"{file.path} is damaged: its checksums cannot be found")
    file.expect_checksums(table.offset, crc32c(header))
    read_bytes(file, 0, 1)  # every checksum goes on from the header's, so one block proves it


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


def _parse(name: str, entry: Any, file: File, data_start: int) -> StoredTensor:
    try:
        dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
        begin, end = entry["data_offsets"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise _bad_tensor(file, name, "lacks a dtype, shape or offsets") from None
    if len(shape) > _MOST_DIMENSIONS:
        raise _bad_tensor(file, name, f"has more than {_MOST_DIMENSIONS} dimensions")
    for count in (begin, end, *shape):
        if type(count) is not int or not 0 <= count <= _MOST_COUNT:
            raise _bad_tensor(file, name, f"has {reprlib.repr(count)} as a size or offset")
    nbytes = end - begin
    if dtype in _ITEM_BITS:
        needed = -(-math.prod(shape) * _ITEM_BITS[dtype] // 8)
        if nbytes != needed:
            cause = f"has {nbytes:,} bytes, but {dtype} {list(shape)} needs {needed:,}"
            raise _bad_tensor(file, name, cause)
    # The format keeps gaining types. One that is new is refused only if the model reads it.
    elif dtype in QUANTIZED_FORMATS or nbytes < 0:
        raise _bad_tensor(file, name, f"has the unknown dtype {dtype}")
    return StoredTensor(name, file, data_start + begin, nbytes, dtype, shape)


def _bad_tensor(file: File, name: str, cause: str) -> CheckpointError:
    return CheckpointError(f"{file.path}: tensor {name} {cause}")


def _incomplete(file: File, needed: str) -> CheckpointError:
    return CheckpointError(
        f"{file.path} is incomplete: it has {file.size:,} bytes and needs {needed}"
    )
