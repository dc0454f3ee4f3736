"""What a sequence has taken in, from which its state can be made again."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from colibri_py.runtime.tensor import Floats


class Tokens(NamedTuple):
    ids: Sequence[int]
    embeddings: Floats | None  # [len(ids), hidden], in place of the ids' own

    def part(self, first: int, most: int) -> "Tokens":
        rows = slice(first, first + most)
        return Tokens(self.ids[rows], None if self.embeddings is None else self.embeddings[rows])


class History:
    def __init__(self) -> None:
        self.length = 0
        self._steps: list[Tokens] = []

    def append(self, tokens: Tokens) -> None:
        self._steps.append(tokens)
        self.length += len(tokens.ids)

    def ids(self) -> list[int]:
        return [token for step in self._steps for token in step.ids]

    def chunks(self, size: int) -> Iterator[Tokens]:
        """Everything again, with decode steps joined, since a prefill is much faster."""
        for _, group in groupby(self._steps, key=lambda step: step.embeddings is None):
            steps = list(group)
            given = [step.embeddings for step in steps if step.embeddings is not None]
            ids = [token for step in steps for token in step.ids]
            joined = Tokens(ids, np.concatenate(given) if given else None)
            for first in range(0, len(ids), size):
                yield joined.part(first, size)
