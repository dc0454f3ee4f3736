"""Recurrent steps in VERIFY, which leave the state as it was until it is known what to keep."""

from typing import Any, NamedTuple

from colibri_py._native import Recording, Slots
from colibri_py.runtime.shape import Stretch
from colibri_py.runtime.tensor import Tensor


class HeldBack(NamedTuple):
    """One such step. It holds on to its rows."""

    operation: str
    stretch: Stretch
    inputs: list[Tensor]
    weights: list[Any]
    offsets: list[int]  # of its state in a slot
    out: Tensor

    def record(self, recording: Recording, span: int, rows: int, slot: Slots) -> None:
        """The step that advances a span's state over its first rows, if the span is one of its."""
        index = span - self.stretch.first_span
        if 0 <= index < self.stretch.spans:
            first = index * self.stretch.length
            *inputs, unused = (each.row_range(first, rows) for each in (*self.inputs, self.out))
            step = getattr(recording, self.operation)
            step(*inputs, *self.weights, slot, *self.offsets, True, unused)
