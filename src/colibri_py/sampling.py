"""Choosing the next token from a row of logits, without sorting the vocabulary."""

import numpy as np
from numpy.typing import NDArray

from colibri_py.decoding import Decoding

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# Ever lower weights, relative to the likeliest token, above which to look for the nucleus.
_NUCLEUS_FLOORS = (1e-3, 1e-5, 1e-7, 0.0)
_TOP_K_STRIDE = 32
_DRAW_BLOCK = 512


class Sampler:
    """Draws the tokens of one reply. Among equal logits, filters prefer the lowest id."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self._random = np.random.default_rng(decoding.seed)

    def sample(self, logits: Floats) -> int:
        """Choose an id from finite logits `[vocab]`."""
        decoding = self._decoding
        if decoding.temperature == 0:
            return int(logits.argmax())
        if 0 < decoding.top_k < logits.size:
            ids = _largest(logits, decoding.top_k)
            return int(ids[self._sample_candidates(logits[ids])])
        return self._sample_candidates(logits)

    def _sample_candidates(self, logits: Floats) -> int:
        top_p, min_p = float(self._decoding.top_p), float(self._decoding.min_p)
        weights = _weights(logits, float(self._decoding.temperature))
        if top_p < 1:
            kept = _nucleus(weights, top_p)
            kept = kept[weights[kept] >= min_p]
        elif min_p > 0:
            kept = np.flatnonzero(weights >= min_p)
        else:
            return self._draw(weights)
        return int(kept[self._draw(weights[kept])])

    def _draw(self, weights: Floats) -> int:
        """Draw a block and then an index in it, since a running sum does not vectorise."""
        start = 0
        if weights.size > _DRAW_BLOCK:
            block_weights = np.add.reduceat(weights, np.arange(0, weights.size, _DRAW_BLOCK))
            start = self._draw(block_weights) * _DRAW_BLOCK
        running = np.cumsum(weights[start : start + _DRAW_BLOCK], dtype=np.float64)
        target = self._random.random() * running[-1]
        return start + int(np.searchsorted(running, target, side="right"))


def _weights(logits: Floats, temperature: float) -> Floats:
    """Probabilities, scaled so that the likeliest token has exactly 1."""
    weights: Floats = logits - logits.max()
    # A tiny temperature sends every other token to -inf, and so to its rightful weight of 0.
    with np.errstate(over="ignore", under="ignore"):
        weights *= np.float32(min(1 / temperature, _FLOAT32_MAX))
        np.exp(weights, out=weights)
    return weights


def _largest(values: Floats, count: int) -> Indices:
    """The indices of the `count` largest values, in increasing order."""
    # The count-th largest of a subset is a lower bound that rules out most of the values.
    subset = values[::_TOP_K_STRIDE] if count * _TOP_K_STRIDE <= values.size else values
    indices = np.flatnonzero(values >= np.partition(subset, -count)[-count])
    candidates = values[indices]
    return indices[_down_to(np.partition(candidates, -count)[-count], candidates, count)]


def _nucleus(weights: Floats, top_p: float) -> Indices:
    """The indices of the fewest weights, at least one, that hold `top_p` of the total."""
    wanted = top_p * float(weights.sum())
    for floor in _NUCLEUS_FLOORS:
        indices = np.flatnonzero(weights > floor)
        candidates = weights[indices]
        if candidates.sum() >= wanted:
            break
    descending = np.sort(candidates)[::-1]
    running = np.cumsum(descending, dtype=np.float64)
    count = min(int(np.searchsorted(running, wanted)) + 1, candidates.size)
    return indices[_down_to(descending[count - 1], candidates, count)]


def _down_to(cutoff: np.float32, values: Floats, count: int) -> Indices:
    """The indices of all values above `cutoff`, and of the first equal ones, `count` in all."""
    kept = values > cutoff
    tied = np.flatnonzero(values == cutoff)
    kept[tied[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)
