"""How much of a prompt a saved sequence spares."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


def common_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if differing.size else length


class Origin(NamedTuple):
    """Whose a saved state is, and how it was computed."""

    owner: str = ""
    steady_on: str = ""  # the processor, if the state has the bits that a cold start would give


class Prompt(NamedTuple):
    ids: Ids
    origins: frozenset[Origin]  # of the states that it may resume from
    can_rewind: bool  # the model has only caches, which hold shorter sequences too

    def spared_by(self, saved: Ids, *, has_logits: bool, earliest: int) -> int:
        """The last token is computed again unless the logits that follow it were saved.

        Before `earliest` tokens, a window of the saved sequence lacks its pages.
        """
        spared = common_length(saved, self.ids)
        if spared < len(saved) or (spared == len(self.ids) and not has_logits):
            spared = min(spared, len(self.ids) - 1) if self.can_rewind else 0
        return spared if spared >= earliest else 0
