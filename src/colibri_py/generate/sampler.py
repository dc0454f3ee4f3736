"""Choosing the next token from a row of logits, without sorting the vocabulary."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import draw_token
from colibri_py.options import Sampling

Floats = NDArray[np.float32]


class Sampler:
    """Draws the tokens of one reply. Among equal logits, filters prefer the lowest id."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._seeds = np.random.PCG64(sampling.seed)

    def sample(self, logits: Floats, forbidden: Sequence[int] = ()) -> int:
        """Choose an id that is not `forbidden` from finite logits `[vocab]`."""
        if forbidden:
            logits = logits.copy()
            logits[[token for token in forbidden if token < logits.size]] = -np.inf
        sampling = self._sampling
        if sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0:
            return int(logits.argmax())
        last = _id_at_rank(logits, sampling.top_k) if 0 < sampling.top_k < logits.size else None
        seed = self._seeds.random_raw()
        return draw_token(logits, sampling.temperature, last, sampling.top_p, sampling.min_p, seed)


def _id_at_rank(logits: Floats, rank: int) -> int:
    """The likeliest token has rank 1."""
    logit = np.partition(logits, -rank)[-rank]
    higher = np.count_nonzero(logits > logit)
    return int(np.flatnonzero(logits == logit)[rank - higher - 1])
