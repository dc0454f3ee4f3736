"""A tensor's bytes, cut into small pieces that any thread can make."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import MatrixLayout
from colibri_py.errors import CheckpointError, InputError
from colibri_py.weights.contents import HeldMatrix
from colibri_py.weights.dequantize import bytes_as, decoded, read_extent
from colibri_py.weights.matrices import Extent, StoredMatrix
from colibri_py.weights.sources.open_files import Bytes
from colibri_py.weights.sources.safetensors import StoredTensor

QUANTIZER_VERSION = 1  # rises whenever `_native.encode` would give other bytes

# Either way a thread holds about a megabyte. Only a matrix that is rearranged is held whole.
_COPIED_BYTES = 1 << 20
_ENCODED_VALUES = 1 << 17

Floats = NDArray[np.float32]
Piece = Callable[[], list[tuple[int, Bytes]]]  # runs of bytes, with their offsets in the tensor


class _Rows(NamedTuple):
    origin: str  # for messages
    read: Callable[[int, int], Floats]  # takes the first row and the count


def pieces_of(item: HeldMatrix | StoredTensor) -> Iterator[Piece]:
    if isinstance(item, StoredTensor):
        yield from _copies(Extent(item.file, item.offset, item.nbytes), 0)
    elif isinstance(stored := item.source, StoredMatrix) and (item.is_copy or stored.column_bytes):
        if stored.is_verbatim:
            for extent, offset in stored.planes(item.layout):
                yield from _copies(extent, offset)
        else:
            yield partial(_rearranged, stored, item.layout)
    else:
        rows = _rows_of(item)
        step = max(1, _ENCODED_VALUES // item.layout.cols)
        for first in range(0, item.layout.rows, step):
            yield partial(_encode, rows, item.layout, first, min(step, item.layout.rows - first))


def _rearranged(stored: StoredMatrix, layout: MatrixLayout) -> list[tuple[int, Bytes]]:
    return [(0, bytes_as(stored, layout))]


def _copies(extent: Extent, target: int) -> Iterator[Piece]:
    def copy(start: int) -> list[tuple[int, Bytes]]:
        return [
            (target + start, read_extent(extent, start, min(_COPIED_BYTES, extent.size - start)))
        ]

    return (partial(copy, start) for start in range(0, extent.size, _COPIED_BYTES))


def _rows_of(matrix: HeldMatrix) -> _Rows:
    source = matrix.source
    if isinstance(source, StoredMatrix):
        return _Rows(f"{source.codes.path}: tensor {source.name}", partial(_stored_rows, source))
    values = np.ascontiguousarray(source().reshape(matrix.layout.rows, matrix.layout.cols))
    return _Rows(f"tensor {matrix.name}", lambda first, count: values[first : first + count])


def _stored_rows(stored: StoredMatrix, first: int, count: int) -> Floats:
    return decoded(stored.rows(first, count))


def _encode(rows: _Rows, whole: MatrixLayout, first: int, count: int) -> list[tuple[int, Bytes]]:
    packed = MatrixLayout.packed(whole.format, count, whole.cols)
    encoded = np.zeros(packed.end, np.uint8)
    try:
        _native.encode(rows.read(first, count), packed, encoded)
    except InputError as error:
        raise CheckpointError(f"{rows.origin}: {error}") from None
    target = whole.row_range(first, count)
    return [
        (target.codes, encoded[: count * packed.code_row_bytes]),
        (target.scales, encoded[packed.scales :][: count * packed.scale_row_bytes]),
    ]
