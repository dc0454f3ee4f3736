"""What the trunk asks of an owner. A call stands alone, so it can be repeated anywhere."""

from collections.abc import Sequence
from typing import NamedTuple

MOST_CHOICES = 1024  # in one call; for Kimi K3 that brings back 15 MB


class Holding(NamedTuple):
    """How the trunk wants experts held and computed."""

    bits: int
    exact: bool
    trunk_spare: int  # bytes that the trunk may yet take of its own machine


class Call(NamedTuple):
    """Some of one layer's choices, each of one expert for one row. Arrays are raw bytes."""

    layer: int  # among those with experts
    prefill: bool
    steady: bool
    activation: tuple[int, float, float]
    x: bytes  # float32 [distinct rows, width]
    rows: Sequence[int]  # of `x`, for each choice
    experts: Sequence[int]  # for each choice
    biases: bytes  # float32, a row for each distinct expert in order of id; or empty
    guesses: Sequence[int]  # at the next layer's experts, the best first
    shares_with_cpu: bool  # a card may, as `Card` says
