"""How far one tensor is from its reference, over all the rows that a run gives it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Check:
    """One line of a report.

    Attributes:
        max_abs: The largest absolute difference.
        mae: The mean absolute difference.
        error: The worst row's relative error, which `tolerance` bounds. Infinite for a NaN.
        first_bad_row: The first row outside the tolerance: in a model, its token's position.
        kernels: Those that a GPU launched for a case.
        seconds: What they took together, by the GPU's clock.
    """

    name: str
    max_abs: float
    mae: float
    error: float
    tolerance: float
    bits_equal: bool
    first_bad_row: int | None
    kernels: tuple[str, ...] = ()
    seconds: float | None = None

    @property
    def passed(self) -> bool:
        return self.first_bad_row is None


class Difference:
    def __init__(self, name: str, tolerance: float) -> None:
        self._name = name
        self._tolerance = tolerance
        self._bits_equal = True
        self._max_abs = 0.0
        self._total = 0.0
        self._count = 0
        self._error_lengths: list[float] = []
        self._row_lengths: list[float] = []

    def add(self, actual: NDArray[Any], expected: NDArray[Any]) -> None:
        """Take in more rows. A row is all that shares an index of the first axis."""
        self._bits_equal &= actual.tobytes() == expected.tobytes()
        rows = expected.reshape(len(expected), -1).astype(np.float64)
        with np.errstate(invalid="ignore"):
            errors = np.abs(actual.reshape(rows.shape) - rows)
        errors[np.isnan(errors)] = np.inf
        self._max_abs = max(self._max_abs, float(errors.max()))
        self._total += float(errors.sum())
        self._count += errors.size
        self._error_lengths += np.linalg.norm(errors, axis=1).tolist()
        self._row_lengths += np.linalg.norm(rows, axis=1).tolist()

    def check(self) -> Check:
        # A row whose terms happen to cancel is short, but errs as much as the others.
        shortest = max(float(np.median(self._row_lengths)), float(np.finfo(np.float32).tiny))
        errors = np.divide(self._error_lengths, np.maximum(self._row_lengths, shortest))
        outside = np.flatnonzero(~(errors <= self._tolerance))
        return Check(
            name=self._name,
            max_abs=self._max_abs,
            mae=self._total / self._count,
            error=float(errors.max()),
            tolerance=self._tolerance,
            bits_equal=self._bits_equal,
            first_bad_row=int(outside[0]) if outside.size else None,
        )
