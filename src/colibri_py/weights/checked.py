"""Finds a NaN or an infinity in the trunk as it is loaded.

The logits would not always show it: a router's choice drops a NaN, and a gate caps an infinity.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from colibri_py._native import Buffer, Matrix, Recording, all_finite
from colibri_py.errors import CheckpointError
from colibri_py.nn.decoder import layer_name
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.matrices import Part, Precision
from colibri_py.weights.store import LazyFloats

Stacked = tuple[Matrix, tuple[Part, ...]]


class CheckedWeights(Weights):
    """Checks floats as they are read, and matrices when asked."""

    _matrices: tuple[Stacked, ...] = ()

    def matrix(self, *parts: Part, precision: Precision = Precision.ORDINARY) -> Matrix:
        matrix = super().matrix(*parts, precision=precision)
        self._matrices += ((matrix, parts),)
        return matrix

    def floats(self, name: str, *shape: int) -> LazyFloats:
        return self._checking(name, super().floats(name, *shape))

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        return self._checking(name, super().leading_floats(name, count))

    def check_resident(self, backend: Backend, is_streamed: Callable[[Buffer], bool]) -> None:
        """Afterwards, only the streamed matrices are left to check."""
        resident = [entry for entry in self._matrices if not is_streamed(entry[0].buffer)]
        self._check(backend, resident)
        self._matrices = tuple(entry for entry in self._matrices if is_streamed(entry[0].buffer))

    def checking_on_arrival(self, backend: Backend, steps: dict[int, Step]) -> dict[int, Step]:
        """The steps that bring streamed layers in, each followed by a check the first time."""
        checked: set[int] = set()

        def enter(layer: int) -> None:
            steps[layer]()
            if layer not in checked:
                prefix = f"{layer_name(layer)}."
                arrived = [entry for entry in self._matrices if entry[1][0].name.startswith(prefix)]
                self._check(backend, arrived)
                checked.add(layer)

        return {layer: partial(enter, layer) for layer in steps}

    def _check(self, backend: Backend, held: list[Stacked]) -> None:
        """Multiply each by zeros, which reads the trunk once, as every token does."""
        if not held:
            return
        zeros = backend.tensor(1, max(matrix.layout.cols for matrix, _ in held))
        products = backend.tensor(1, max(matrix.layout.rows for matrix, _ in held))
        for matrix, parts in held:
            out = _first_columns(products, matrix.layout.rows)
            recording = Recording()
            recording.matmul(_first_columns(zeros, matrix.layout.cols), matrix, 1, out)
            backend.compile(recording)()
            rows, first = backend.read(out), 0
            for part in parts:
                if not all_finite(rows[:, first : first + part.rows]):
                    raise self._damaged(f"{part.name}.weight")
                first += part.rows

    def _checking(self, name: str, read: LazyFloats) -> LazyFloats:
        def checked() -> Floats:
            values = read()
            if not np.isfinite(values).all():
                raise self._damaged(name)
            return values

        return checked

    def _damaged(self, name: str) -> CheckpointError:
        return CheckpointError(f"{self._store.name}: tensor {name} has values that are not finite")


def _first_columns(row: Tensor, count: int) -> Tensor:
    return Tensor(row.buffer, row.offset, 1, count, count)
