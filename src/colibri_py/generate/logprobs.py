"""From a row of logits to the logprobs of a token and of its rivals."""

import numpy as np

from colibri_py.runtime.tensor import Floats
from colibri_py.text import Tokenizer
from colibri_py.text.replies.pieces import Logprob


def logprob_of(token: int, logits: Floats, rivals: int, tokenizer: Tokenizer | None) -> Logprob:
    """The token's figure and its rivals' come from the same numbers, so equal ones are equal."""
    best = logits.max()
    normalizer = float(best) + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))

    def described(id_: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        spelled = tokenizer.token_bytes(id_) if tokenizer else b""
        text = spelled.decode(errors="replace")
        return Logprob(id_, text, tuple(spelled), float(logits[id_]) - normalizer, top)

    return described(token, tuple(map(described, _likeliest(logits, min(rivals, logits.size)))))


def _likeliest(logits: Floats, count: int) -> list[int]:
    """Among equals, the lowest id is first."""
    if not count:
        return []
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    ranked: list[int] = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
    return ranked
