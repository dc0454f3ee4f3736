"""Give each entry of the trunk its memory, and have it filled."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from colibri_py._native import Buffer, Matrix, MatrixLayout, encode
from colibri_py.errors import CheckpointError, InputError
from colibri_py.runtime.backend import Backend, Memory
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.stack import Stack
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.layouts import Held
from colibri_py.weights.loading import Loading
from colibri_py.weights.manifest import Formula, Manifest, MatrixEntry, TensorEntry
from colibri_py.weights.source import Source, evaluate


class Seat(NamedTuple):
    """Where a matrix is when it is used."""

    buffer: Buffer
    offset: int
    loading: Loading  # gathers the reads that fill it
    home: Buffer | None = None  # if it is kept in another buffer between uses, at the same offset


def placed_matrix(held: Held, buffer: Buffer, offset: int) -> Matrix | Stack:
    runs = tuple(Matrix(buffer, run) for run in held.placed(offset))
    return Stack(runs) if len(runs) > 1 else runs[0]


def load_trunk(
    manifest: Manifest,
    matrices: Mapping[MatrixEntry, Held],
    source: Source,
    memory: Memory,
    loading: Loading,
    place: Callable[[Held], Seat],
) -> dict[Weight, Matrix | Stack | Tensor]:
    """Allocates at once, and leaves the reading to `loading`. `place` finds room for a matrix."""
    trunk: dict[Weight, Matrix | Stack | Tensor] = {}
    for entry in manifest.trunk:
        if isinstance(entry, TensorEntry):
            trunk[entry] = tensor = memory.lasting_tensor(entry.rows, entry.cols)
            loading.write(partial(_write_tensor, entry.formula, source, tensor))
        else:
            trunk[entry] = _load_matrix(entry, matrices[entry], source, place(matrices[entry]))
    return trunk


def _load_matrix(entry: MatrixEntry, held: Held, source: Source, seat: Seat) -> Matrix | Stack:
    matrix = placed_matrix(held, seat.buffer, seat.offset)
    if entry.formula and not held.stored:
        assert isinstance(matrix, Matrix)
        seat.loading.write(partial(_write_encoded, entry.formula, source, matrix))
    for stored, rows in zip(held.stored, held.part_layouts(seat.offset), strict=True):
        stored.fill(Matrix(seat.home or seat.buffer, rows), seat.loading)
    return matrix


def _write_tensor(formula: Formula, source: Source, tensor: Tensor, backend: Backend) -> None:
    backend.write(tensor, evaluate(formula, source))


def _write_encoded(formula: Formula, source: Source, target: Matrix, backend: Backend) -> None:
    layout = target.layout
    packed = MatrixLayout.packed(layout.format, layout.rows, layout.cols)
    floats = np.ascontiguousarray(evaluate(formula, source).reshape(layout.rows, layout.cols))
    encoded = np.zeros(packed.end, np.uint8)
    try:
        encode(floats, packed, encoded)
    except InputError as error:
        raise CheckpointError(f"{source.name}: {error}") from None
    backend.write_bytes(target.buffer, layout.codes, encoded)
