"""Finds a NaN or an infinity in the trunk's matrices as they are loaded.

The logits would not always show it: a router's choice drops a NaN, and a gate caps an infinity.
"""

from collections.abc import Mapping
from functools import partial

from colibri_py._native import Matrix, Recording, all_finite
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.stack import Stack, products
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.manifest import MatrixEntry
from colibri_py.weights.source import not_finite


def require_finite(
    backend: Backend, matrices: Mapping[MatrixEntry, Matrix | Stack], model: str
) -> None:
    """Multiply each by zeros, which reads the trunk once, as every token does."""
    if not matrices:
        return
    zeros = backend.tensor(1, max(entry.cols for entry in matrices))
    results = backend.tensor(1, max(entry.rows for entry in matrices))
    for entry, matrix in matrices.items():
        out = _first_columns(results, entry.rows)
        recording = Recording()
        for run, columns in products(matrix, out):
            recording.matmul(_first_columns(zeros, entry.cols), run, 1, columns)
        backend.compile(recording)()
        rows, first = backend.read(out), 0
        for part in entry.parts:
            if not all_finite(rows[:, first : first + part.rows]):
                raise not_finite(model, f"{part.name}.weight")
            first += part.rows


def checking_on_arrival(
    steps: dict[int, Step],
    backend: Backend,
    streamed: Mapping[MatrixEntry, Matrix | Stack],
    model: str,
) -> dict[int, Step]:
    """The steps that bring streamed layers in, each followed by a check the first time."""
    checked: set[int] = set()

    def enter(layer: int) -> None:
        steps[layer]()
        if layer not in checked:
            arrived = {entry: matrix for entry, matrix in streamed.items() if entry.layer == layer}
            require_finite(backend, arrived, model)
            checked.add(layer)

    return {layer: partial(enter, layer) for layer in steps}


def _first_columns(row: Tensor, count: int) -> Tensor:
    return Tensor(row.buffer, row.offset, 1, count, count)
