"""Where a model's weights come from, and the usual answer: its files."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import Format, Matrix, Reader
from colibri_py.checkpoint.drives import open_reader
from colibri_py.checkpoint.loading import Loading
from colibri_py.checkpoint.matrices import Part, Precision, find_matrix, held_format
from colibri_py.checkpoint.shards import Checkpoint
from colibri_py.errors import CheckpointError
from colibri_py.experts.source import ExpertGroup, ExpertParts, ExpertSource

LazyFloats = Callable[[], NDArray[np.float32]]


class WeightStore(Protocol):
    """Every method checks shapes at once, and leaves the values for later.

    Attributes:
        name: What messages call the model.
        can_stream: Whether experts can be fetched when a token needs them.
    """

    name: str
    can_stream: bool

    def matrix_format(self, parts: Sequence[Part], bits: int, precision: Precision) -> Format:
        """The format in which to hold these parts, stacked."""

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None: ...

    def open_reader(self) -> Reader:
        """An unbuffered reader that knows the store's drives and copies."""

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats: ...

    def leading_floats(self, name: str, count: int) -> LazyFloats: ...

    def rows_of(self, name: str) -> int: ...

    def experts(
        self, count: int, parts: Callable[[int], ExpertParts], bits: int
    ) -> ExpertGroup: ...


class FileStore:
    """The `WeightStore` of a checkpoint."""

    can_stream = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = str(checkpoint.folder)
        self._checkpoint = checkpoint

    def matrix_format(self, parts: Sequence[Part], bits: int, precision: Precision) -> Format:
        return held_format([find_matrix(self._checkpoint, part) for part in parts], bits, precision)

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None:
        loading.read(find_matrix(self._checkpoint, part).transfers(target))

    def open_reader(self) -> Reader:
        return open_reader(self._checkpoint.copies)

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats:
        self._checkpoint.tensor(name, shape)
        return lambda: self._checkpoint.floats(name)

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        tensor = self._checkpoint.tensor(name)
        if math.prod(tensor.shape) < count:
            raise CheckpointError(f"{tensor.path}: tensor {name} has fewer than {count} values")
        return lambda: self._checkpoint.floats(name).ravel()[:count]

    def rows_of(self, name: str) -> int:
        return next(iter(self._checkpoint.tensor(f"{name}.weight").shape), 0)

    def experts(self, count: int, parts: Callable[[int], ExpertParts], bits: int) -> ExpertGroup:
        return ExpertSource(self._checkpoint, count, parts, bits)
