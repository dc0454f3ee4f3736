"""How a family asks for its weights and its state, and so writes its manifest."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from colibri_py.errors import CheckpointError
from colibri_py.runtime.handles import Cache, Recurrent
from colibri_py.weights.config import MOST_SIZE
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.manifest import (
    Array,
    ExpertsEntry,
    Formula,
    Manifest,
    MatrixEntry,
    TensorEntry,
)
from colibri_py.weights.matrices import Part, Precision
from colibri_py.weights.source import Source

_Trunk = TypeVar("_Trunk", MatrixEntry, TensorEntry)


class Weights:
    """Each request adds an entry to `manifest` and returns it. Nothing is read or allocated."""

    def __init__(self, source: Source) -> None:
        self.manifest = Manifest()
        self._source = source
        self._layer: int | None = None

    def has(self, name: str) -> bool:
        """For a tensor that a checkpoint may leave out."""
        return self._source.has(name)

    def rows_of(self, name: str) -> int | None:
        """For a size that the config may not give rightly, as in a pruned model."""
        return self._source.rows_of(name)

    @contextmanager
    def layer(self, index: int) -> Iterator[None]:
        """What is asked for meanwhile is used within `Graph.layer(index)`."""
        self._layer = index
        yield
        self._layer = None

    def matrix(self, *parts: Part, precision: Precision = Precision.ORDINARY) -> MatrixEntry:
        """The parts' rows stacked, so that matrices with one input take one product."""
        rows = sum(part.rows for part in parts)
        return self._add(MatrixEntry(rows, parts[0].cols, self._layer, parts, precision))

    def derived_matrix(self, part: Part, formula: Formula, precision: Precision) -> MatrixEntry:
        """A matrix that is computed from stored floats. Containers keep it under `part`'s name."""
        entry = MatrixEntry(part.rows, part.cols, self._layer, (part,), precision, formula)
        return self._add(entry)

    def tensor(
        self, rows: int, cols: int, compute: Callable[..., NDArray[Any]], *inputs: Array
    ) -> TensorEntry:
        return self._add(TensorEntry(rows, cols, self._layer, Formula(inputs, compute)))

    def vector(self, name: str, size: int, *, leading: bool = False) -> TensorEntry:
        return self.tensor(1, size, np.asarray, Array(name, (size,), leading))

    def experts(self, count: int, top_k: int, parts: Callable[[int], ExpertParts]) -> ExpertsEntry:
        entry = ExpertsEntry(count, parts(0).gate.cols, self._layer, top_k, parts)
        self.manifest.experts.append(entry)
        return entry

    def state(self, *handles: Cache | Recurrent) -> None:
        """Declare what a sequence carries, in the order in which a pass uses it."""
        for handle in handles:
            if isinstance(handle, Cache):
                self.manifest.caches.append(handle)
            else:
                self.manifest.recurrents.append(handle)

    def apart(self, copies: int) -> "Weights":
        """For tensors that a release holds beside the model's. They count towards a download."""
        weights = Weights(self._source)
        self.manifest.apart.append((weights.manifest, copies))
        return weights

    def _add(self, entry: _Trunk) -> _Trunk:
        # Sizes within their limits can still multiply to more than the kernels can count.
        if max(entry.rows, entry.cols) > MOST_SIZE:
            raise CheckpointError(
                f"the config.json of {self._source.name} implies a matrix of {entry.rows:,} by "
                f"{entry.cols:,}, but the limit for each is {MOST_SIZE:,}"
            )
        self.manifest.trunk.append(entry)
        return entry
