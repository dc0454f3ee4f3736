"""Functions that change a row of logits before a token is drawn from it."""

from collections.abc import Callable, Sequence

import numpy as np

from colibri_py.runtime.tensor import Floats

# Gets all ids so far, the prompt's too, and `[vocab]` logits that it must not change in place.
Processor = Callable[[Sequence[int], Floats], Floats]


def only_the_first(count: int) -> Processor:
    """For a head that is padded beyond the tokenizer's ids."""
    return lambda ids, logits: logits[:count]


def forbidding(forbidden_now: Callable[[], Sequence[int]]) -> Processor:
    def process(ids: Sequence[int], logits: Floats) -> Floats:
        if forbidden := [token for token in forbidden_now() if token < logits.size]:
            logits = logits.copy()
            logits[forbidden] = -np.inf
        return logits

    return process
