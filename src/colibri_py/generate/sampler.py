"""Choosing the next token from a row of logits, without sorting the vocabulary."""

import numpy as np

from colibri_py._native import draw_token
from colibri_py.options import Sampling
from colibri_py.runtime.tensor import Floats

_FIRST_SEEDS = 256


class Sampler:
    """Draws the tokens of one reply. Among equal logits, filters prefer the lowest id."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._entropy = np.random.SeedSequence(sampling.seed)
        self._seeds = np.empty(0, np.uint64)

    def sample(self, logits: Floats, index: int) -> int:
        """The reply's token number `index`, from `[vocab]` logits that may hold minus infinity."""
        sampling = self._sampling
        if sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0:
            return int(logits.argmax())
        last = _id_at_rank(logits, sampling.top_k) if 0 < sampling.top_k < logits.size else None
        if index >= len(self._seeds):  # By index, so that a draw that is made again is the same.
            self._seeds = np.random.PCG64(self._entropy).random_raw(2 * index + _FIRST_SEEDS)
        seed = int(self._seeds[index])
        return draw_token(logits, sampling.temperature, last, sampling.top_p, sampling.min_p, seed)


def _id_at_rank(logits: Floats, rank: int) -> int:
    """The likeliest token has rank 1."""
    logit = np.partition(logits, -rank)[-rank]
    higher = np.count_nonzero(logits > logit)
    return int(np.flatnonzero(logits == logit)[rank - higher - 1])
