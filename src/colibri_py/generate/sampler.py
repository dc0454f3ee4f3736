"""Choosing the next token from a row of logits, without sorting the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import draw_token
from colibri_py.errors import InputError
from colibri_py.options import Sampling
from colibri_py.runtime.draws import TRIES, Drawn, DrawRequest, Try
from colibri_py.runtime.tensor import Floats

_FIRST_SEEDS = 256


class Allowed(NamedTuple):
    """The tokens that may come next."""

    known: int  # A head may be padded beyond the tokenizer's ids.
    forbidden: Sequence[int] = ()
    mask: NDArray[np.bool_] | None = None  # as a `Constraint` gives it

    def of(self, logits: Floats) -> Floats:
        """With minus infinity for the others. The given row stays as it is."""
        logits = logits[: self.known]
        if forbidden := [token for token in self.forbidden if token < logits.size]:
            logits = logits.copy()
            logits[forbidden] = -np.inf
        if self.mask is not None:
            mask = self.mask[: logits.size]
            logits = np.where(mask, logits[: mask.size], np.float32(-np.inf))
            if logits.max() == -np.inf:
                raise InputError("no token can continue the reply in the form that was asked for")
        return logits


class Sampler:
    """Draws the tokens of one reply. Among equal logits, filters prefer the lowest id.

    Random numbers go by a token's index in the reply, so a draw that is made again is the same.
    """

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self.is_greedy = sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0
        self._entropy = np.random.SeedSequence(sampling.seed)
        self._seeds = np.empty(0, np.uint64)
        self._shares = np.empty((0, 2 * TRIES), np.float32)

    def sample(self, logits: Floats, index: int) -> int:
        """The reply's token number `index`, from `[vocab]` logits that may hold minus infinity."""
        sampling = self._sampling
        if self.is_greedy:
            return int(logits.argmax())
        last = _id_at_rank(logits, sampling.top_k) if 0 < sampling.top_k < logits.size else None
        if index >= len(self._seeds):
            self._seeds = np.random.PCG64(self._entropy).random_raw(2 * index + _FIRST_SEEDS)
        seed = int(self._seeds[index])
        return draw_token(logits, sampling.temperature, last, sampling.top_p, sampling.min_p, seed)

    def request(self, index: int, allowed: Allowed) -> DrawRequest:
        """For a GPU to draw some tries at that token."""
        if index >= len(self._shares):
            random = np.random.Generator(np.random.PCG64(self._entropy).jumped())
            self._shares = random.random((2 * index + _FIRST_SEEDS, 2 * TRIES), np.float32)
        temperature = self._sampling.temperature or 1
        return DrawRequest(
            temperature, self._shares[index].tolist(), allowed.known, allowed.forbidden
        )

    def choose(self, drawn: Drawn, index: int, allowed: Allowed) -> int:
        """The first try that passes the filters, which has just the distribution of `sample`."""
        if self.is_greedy:
            return drawn.best
        for each in map(drawn.try_at, range(TRIES)):
            if self._passes(each, drawn, allowed):
                return each.token
        return self.sample(allowed.of(drawn.logits()), index)

    def _passes(self, tried: Try, drawn: Drawn, allowed: Allowed) -> bool:
        top_k, top_p = self._sampling.top_k, self._sampling.top_p
        if tried.weight < self._sampling.min_p or 0 < top_k <= tried.count_before:
            return False
        if top_p >= 1 or not tried.count_before:
            return True
        # Top-p is a share of what top-k keeps, whose weight seldom needs to be known exactly.
        least = most = drawn.total
        if 0 < top_k < allowed.known:
            least = tried.weight_before + tried.weight
            most = min(most, tried.weight_before + (top_k - tried.count_before) * tried.weight)
        if top_p * least <= tried.weight_before < top_p * most:
            kept = np.partition(allowed.of(drawn.logits()), -top_k)[-top_k:].astype(np.float64)
            least = np.exp((kept - kept.max()) / self._sampling.temperature).sum()
        return tried.weight_before < top_p * least


def _id_at_rank(logits: Floats, rank: int) -> int:
    """The likeliest token has rank 1."""
    logit = np.partition(logits, -rank)[-rank]
    higher = np.count_nonzero(logits > logit)
    return int(np.flatnonzero(logits == logit)[rank - higher - 1])
