"""The frequencies of rotary positions."""

import numpy as np
from numpy.typing import NDArray


def rope_radians(head_dim: int, theta: float) -> NDArray[np.float64]:
    """How far each pair turns from one position to the next."""
    return np.asarray(theta ** (-np.arange(0, head_dim, 2) / head_dim))


def as_turns(radians: NDArray[np.float64]) -> NDArray[np.uint64]:
    """In 2^-64 of a turn, as `Graph.rope` takes its frequencies."""
    return np.asarray(np.ldexp(radians / (2 * np.pi) % 1, 64), np.uint64)


def rope_frequencies(head_dim: int, theta: float) -> NDArray[np.uint64]:
    return as_turns(rope_radians(head_dim, theta))
