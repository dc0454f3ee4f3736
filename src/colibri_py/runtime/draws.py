"""Tokens drawn where the logits are. csrc/core/operations.h defines the operation, as `Draw`."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from colibri_py.runtime.tensor import Floats

TRIES = 4
MOST_TOKENS = 256 * 2048
MOST_FORBIDDEN = 21
_REQUEST = struct.Struct(f"<{1 + 2 * TRIES}f{2 + MOST_FORBIDDEN}i")
REQUEST_WORDS = _REQUEST.size // 4
RESULT_WORDS = 4 + 4 * TRIES
_LARGE = 1e37  # it and its inverse are both normal in float32


class DrawRequest(NamedTuple):
    temperature: float  # above 0
    shares: Sequence[float]  # two for each try, uniform in [0, 1)
    known: int  # ids from this one on are ruled out
    forbidden: Sequence[int]

    def packed(self) -> bytes:
        inverse = min(max(1 / self.temperature, 1 / _LARGE), _LARGE)
        padded = [*self.forbidden, *[0] * (MOST_FORBIDDEN - len(self.forbidden))]
        return _REQUEST.pack(inverse, *self.shares, self.known, len(self.forbidden), *padded)


def request_for_best(known: int) -> DrawRequest:
    """For a caller that reads only `Drawn.best`."""
    return DrawRequest(1.0, (0.0,) * (2 * TRIES), known, ())


class Try(NamedTuple):
    """A token drawn with no filter. The likeliest token has a weight of 1."""

    token: int
    weight: float
    count_before: int  # of the tokens that rank before it, as is the next
    weight_before: float


class Drawn(NamedTuple):
    """What comes back in place of a row of logits."""

    result: list[float]
    logits: Callable[[], Floats]  # fetches the row after all, until the next batch runs

    @property
    def is_finite(self) -> bool:
        return self.result[0] == 1

    @property
    def best(self) -> int:
        return int(self.result[1])

    @property
    def total(self) -> float:
        return self.result[2]

    def try_at(self, index: int) -> Try:
        token, weight, count_before, weight_before = self.result[4 + 4 * index : 8 + 4 * index]
        return Try(int(token), weight, int(count_before), weight_before)
