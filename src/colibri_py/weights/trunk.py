"""Give each entry of the trunk its memory, and have it filled."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py._native import Buffer, Matrix, MatrixLayout, encode
from colibri_py.errors import CheckpointError, InputError
from colibri_py.runtime.backend import Backend, Memory
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.dequantize import decoded
from colibri_py.weights.layouts import Held
from colibri_py.weights.loading import Loading
from colibri_py.weights.manifest import Formula, Manifest, MatrixEntry, TensorEntry
from colibri_py.weights.matrices import StoredMatrix, is_quantized, same_format
from colibri_py.weights.source import LazyFloats, Source, evaluate


class Room(NamedTuple):
    """Where a matrix is when it is used."""

    buffer: Buffer
    offset: int
    loading: Loading  # gathers the reads that fill it
    home: Buffer | None = None  # if it is kept in another buffer between uses, at the same offset


def placed_matrix(packed: MatrixLayout, buffer: Buffer, offset: int) -> Matrix:
    return Matrix(buffer, packed.placed(offset, offset + packed.scales))


def load_trunk(
    manifest: Manifest,
    matrices: Mapping[MatrixEntry, Held],
    source: Source,
    memory: Memory,
    loading: Loading,
    place: Callable[[Held], Room],
) -> dict[Weight, Matrix | Tensor]:
    """Allocates at once, and leaves the reading to `loading`. `place` finds room for a matrix."""
    trunk: dict[Weight, Matrix | Tensor] = {}
    for entry in manifest.trunk:
        if isinstance(entry, TensorEntry):
            trunk[entry] = tensor = memory.lasting_tensor(entry.rows, entry.cols)
            loading.write(partial(_write_tensor, entry.formula, source, tensor))
        else:
            trunk[entry] = _load_matrix(entry, matrices[entry], source, place(matrices[entry]))
    return trunk


def _load_matrix(entry: MatrixEntry, held: Held, source: Source, room: Room) -> Matrix:
    matrix = placed_matrix(held.layout, room.buffer, room.offset)
    if entry.formula and not held.stored:
        values = partial(evaluate, entry.formula, source)
        room.loading.write(partial(_write_encoded, values, source.name, matrix))
    first = 0
    for stored in held.stored:
        rows = matrix.layout.row_range(first, stored.layout.rows)
        target = Matrix(room.home or room.buffer, rows)
        if same_format(stored.layout, rows) or not is_quantized(stored.layout):
            stored.fill(target, room.loading)
        else:  # no read converts one quantized format to another
            assert isinstance(stored, StoredMatrix)
            values = partial(decoded, stored)
            room.loading.write(partial(_write_encoded, values, source.name, target))
        first += rows.rows
    return matrix


def _write_tensor(formula: Formula, source: Source, tensor: Tensor, backend: Backend) -> None:
    backend.write(tensor, evaluate(formula, source))


def _write_encoded(values: LazyFloats, model: str, target: Matrix, backend: Backend) -> None:
    layout = target.layout
    packed = MatrixLayout.packed(layout.format, layout.rows, layout.cols)
    floats = np.ascontiguousarray(values().reshape(layout.rows, layout.cols))
    encoded = np.zeros(packed.end, np.uint8)
    try:
        encode(floats, packed, encoded)
    except InputError as error:
        raise CheckpointError(f"{model}: {error}") from None
    backend.write_bytes(target.buffer, layout.codes, encoded)
