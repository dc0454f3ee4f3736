"""What a request does to the logits before a token is drawn."""

from collections.abc import Sequence

import numpy as np

from colibri_py.options import Sampling
from colibri_py.runtime.tensor import Floats


class Penalties:
    """Its time and memory follow the distinct tokens that it has seen, and not the vocabulary."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int]) -> None:
        self._sampling = sampling
        self._repeated = set(prompt_ids) if sampling.repetition_penalty != 1 else set()
        self._generated: set[int] = set()
        self._offsets = {int(id_): float(bias) for id_, bias in (sampling.logit_bias or {}).items()}
        self._counts_tokens = bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.is_active = bool(self._repeated or self._offsets or self._counts_tokens)

    def push(self, token: int) -> None:
        if self._repeated:
            self._repeated.add(token)
        if self._counts_tokens:
            presence = 0 if token in self._generated else self._sampling.presence_penalty
            penalty = presence + self._sampling.frequency_penalty
            self._offsets[token] = self._offsets.get(token, 0) - penalty
            self._generated.add(token)

    def applied_to(self, logits: Floats) -> Floats:
        """The given row stays as it is."""
        if not self.is_active:
            return logits
        logits, factor = logits.copy(), np.float32(self._sampling.repetition_penalty)
        ids = np.fromiter(self._repeated, np.intp)
        logits[ids] = np.where(logits[ids] > 0, logits[ids] / factor, logits[ids] * factor)
        ids = np.fromiter(self._offsets, np.intp)
        logits[ids] += np.fromiter(self._offsets.values(), np.float32)
        return logits
