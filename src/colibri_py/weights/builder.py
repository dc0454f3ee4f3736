"""How a model asks for its weights, knowing nothing of files, formats or backends."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from colibri_py._native import Buffer, Format, Matrix, MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.runtime.backend import Memory
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.config import MOST_SIZE
from colibri_py.weights.experts import ExpertGroup, ExpertParts
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import Part, Precision, format_for_floats
from colibri_py.weights.store import LazyFloats, WeightStore

_LAYER_NAME = re.compile(r"model\.layers\.(\d+)\.")


class Room(NamedTuple):
    """Where a matrix is when it is used."""

    buffer: Buffer
    offset: int
    loading: Loading  # gathers the reads that fill it
    home: Buffer | None = None  # if it is kept in another buffer between uses, at the same offset


PlaceInLayer = Callable[[int, int], Room]  # given a layer and a size


class Weights:
    """Checks shapes and allocates at once, and leaves the reading to `loading`.

    Args:
        place_experts: Decides where each layer's routed experts are kept.
        place_in_layer: Likewise for a layer's large matrices, which may have to stay on disk.
    """

    def __init__(
        self,
        store: WeightStore,
        bits: int,
        memory: Memory,
        loading: Loading,
        place_experts: Callable[[ExpertGroup], Experts],
        place_in_layer: PlaceInLayer,
    ) -> None:
        self._store = store
        self._bits = bits
        self._memory = memory
        self._loading = loading
        self._place_experts = place_experts
        self._place_in_layer = place_in_layer

    def has(self, name: str) -> bool:
        """For a tensor that a checkpoint may leave out."""
        return self._store.has(name)

    def matrix(self, *parts: Part, precision: Precision = Precision.ORDINARY) -> Matrix:
        """The parts' rows stacked, so that matrices with one input take one product."""
        self._check_shape(sum(part.rows for part in parts), parts[0].cols)
        packed = self._store.matrix_layout(parts, self._bits, precision)
        layer = _LAYER_NAME.match(parts[0].name)
        # Routers and their like stay in memory: they are small, and may be run a layer early.
        if layer and precision is not Precision.FULL and not self._store.is_mixed(parts):
            room = self._place_in_layer(int(layer[1]), packed.end)
        else:
            room = Room(*self._memory.lasting(packed.end), self._loading)
        matrix = Matrix(room.buffer, packed.placed(room.offset, room.offset + packed.scales))
        first = 0
        for part in parts:
            layout = matrix.layout.row_range(first, part.rows)
            self._store.fill(part, Matrix(room.home or room.buffer, layout), room.loading)
            first += part.rows
        return matrix

    def derived_matrix(self, part: Part, values: LazyFloats, precision: Precision) -> Matrix:
        """A matrix that is computed from stored floats. Containers keep it under `part`'s name."""
        self._check_shape(part.rows, part.cols)
        matrix_format = format_for_floats(Format.F32, part.cols, self._bits, precision)
        matrix = self._allocate(matrix_format, part.rows, part.cols)
        self._store.fill_derived(part, values, matrix, self._loading)
        return matrix

    def tensor(self, rows: int, cols: int, values: Callable[[], NDArray[Any]]) -> Tensor:
        self._check_shape(rows, cols)
        tensor = self._memory.lasting_tensor(rows, cols)
        self._loading.write(lambda backend: backend.write(tensor, values()))
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(1, size, self.floats(name, size))

    def floats(self, name: str, *shape: int) -> LazyFloats:
        """Checks the shape now; the function returned reads the values."""
        return self._store.floats(name, shape)

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        """The first values of a tensor of any shape."""
        return self._store.leading_floats(name, count)

    def rows_of(self, name: str) -> int:
        """For a size that the config may not give rightly, as in a pruned model."""
        return self._store.rows_of(name)

    def experts(self, count: int, parts: Callable[[int], ExpertParts]) -> Experts:
        return self._place_experts(self._store.experts(count, parts, self._bits))

    def _check_shape(self, rows: int, cols: int) -> None:
        """Sizes within their limits can still multiply to more than the kernels can count."""
        if max(rows, cols) > MOST_SIZE:
            raise CheckpointError(
                f"the config.json of {self._store.name} implies a matrix of {rows:,} by {cols:,}, "
                f"but the limit for each is {MOST_SIZE:,}"
            )

    def _allocate(self, matrix_format: Format, rows: int, cols: int) -> Matrix:
        packed = MatrixLayout.packed(matrix_format, rows, cols)
        buffer, offset = self._memory.lasting(packed.end)
        return Matrix(buffer, packed.placed(offset, offset + packed.scales))
