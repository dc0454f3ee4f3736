"""Two-dimensional windows onto a backend's memory."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py.errors import InputError

ELEMENT_BYTES = 4

Floats = NDArray[np.float32]


class Tensor(_native.Tensor):
    """`[rows, cols]` of float32, or of int32 for ids and positions. Views share their memory."""

    # Whatever must live as long as this tensor or any view of it.
    owner: object = None

    def row_range(self, first: int, count: int) -> Self:
        return self._view(first * self.stride, count, self.cols, self.stride)

    def last_rows(self, count: int) -> Self:
        return self.row_range(self.rows - count, count)

    def columns(self, first: int, count: int) -> Self:
        return self._view(first, self.rows, count, self.stride)

    def split(self, *widths: int) -> list[Self]:
        """Consecutive ranges of columns."""
        return [self.columns(sum(widths[:index]), width) for index, width in enumerate(widths)]

    def with_cols(self, cols: int) -> Self:
        """The same elements in rows of another length, such as one row for each head."""
        rows, left_over = divmod(self.rows * self.cols, cols)
        if left_over or not self.contiguous:
            raise InputError(f"cannot view [{self.rows}, {self.cols}] as rows of {cols}")
        return self._view(0, rows, cols, cols)

    def unowned(self) -> Self:
        """A view that a step can keep without keeping the scratch memory from being reused."""
        return type(self)(self.buffer, self.offset, self.rows, self.cols, self.stride)

    def _view(self, first_element: int, rows: int, cols: int, stride: int) -> Self:
        offset = self.offset + first_element * ELEMENT_BYTES
        view = type(self)(self.buffer, offset, rows, cols, stride)
        view.owner = self.owner
        return view
