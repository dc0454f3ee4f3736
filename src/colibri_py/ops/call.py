"""Carries arrays to a backend, runs what was recorded on them, and brings the results back."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from colibri_py._native import Spans
from colibri_py.errors import InputError
from colibri_py.ops.backends import cpu_backend
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.checks import check_integer
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor

Floats = NDArray[np.float32]
Shape = tuple[int | None, ...]  # None stands for any length

_LAST_POSITION = 2**30


def as_array(operation: str, name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"[{operation}] need {name} as a rectangular array") from None


def checked_array(
    operation: str, name: str, values: ArrayLike, shape: Shape | None, dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """Contiguous, aligned and not empty. Without a `shape`, it has at least one axis."""
    array = as_array(operation, name, values)
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise InputError(f"[{operation}] need {name} of {np.dtype(dtype)}, got {array.dtype}")
    shape = shape or (None,) * max(array.ndim, 1)
    fits = array.ndim == len(shape) and all(
        wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True)
    )
    if not fits or not array.size:
        wanted = ", ".join("n" if length is None else str(length) for length in shape)
        raise InputError(f"[{operation}] need {name} of shape [{wanted}], got {list(array.shape)}")
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


class Call:
    """One use of an operation. Record it on `g`; the first `result` runs it."""

    def __init__(self, operation: str, backend: Backend | None, position: int = 0) -> None:
        check_integer("position", position, minimum=0)
        self.operation = operation
        self.require(position < _LAST_POSITION, f"a position below 2^30, got {position}")
        self.require(isinstance(backend, Backend | None), f"a Backend, got {backend!r}")
        self.backend = backend or cpu_backend(exact=True)
        self.require_own_backend()
        self.start = self.upload(np.array([position], np.int32))
        self.spans = Spans(self.start, 0)
        self.g = Graph(self.backend, self.start)

    def require(self, condition: bool | np.bool_, needed: str) -> None:
        if not condition:
            raise InputError(f"[{self.operation}] need {needed}")

    def require_own_backend(self) -> None:
        self.require(self.backend.process == os.getpid(), "a backend that was made after the fork")

    def floats(self, name: str, values: ArrayLike, *shape: int | None) -> Floats:
        return checked_array(self.operation, name, values, shape)

    def ids(self, values: ArrayLike, limit: int, *shape: int | None) -> NDArray[np.int32]:
        ids = checked_array(self.operation, "ids", values, shape, np.int64)
        self.require(
            ids.min() >= 0 and ids.max() < limit,
            f"ids from 0 to {limit - 1}, got {ids.min()} to {ids.max()}",
        )
        return ids.astype(np.int32)

    def upload(self, array: NDArray[Any], rows: int | None = None) -> Tensor:
        """As `rows` rows, or by default with the last axis as the columns."""
        rows = rows or math.prod(array.shape[:-1])
        tensor = self.backend.tensor(rows, array.nbytes // 4 // rows)
        self.backend.write(tensor, array)
        return tensor

    def tensor(self, name: str, values: ArrayLike, *shape: int | None) -> Tensor:
        return self.upload(self.floats(name, values, *shape))

    def run(self) -> None:
        self.g.finish().run()
        self.g = Graph(self.backend, self.start)

    def result(self, tensor: Tensor, *shape: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        self.run()
        return self.backend.read(tensor, dtype).reshape(shape)
