"""What a source of drafts offers, and how it learns how often it is right."""

from collections.abc import Sequence
from typing import Protocol

_PRIOR_WEIGHT = 4  # in observations
_MEMORY = 0.98  # of a level's counts, at each new observation


class Drafter(Protocol):
    """Guesses for one sequence. Each step calls `chances`, and then perhaps `propose`."""

    def chances(self, most: int) -> list[float]:
        """For up to `most` next tokens: that each is right, if those before it are."""

    def cost(self, count: int, pass_s: float | None) -> float:
        """Of proposing so many, in plain passes of `pass_s`. With None, no clock may decide."""

    def propose(self, count: int) -> list[int]:
        """It may give fewer."""


class Acceptance:
    """The share of right guesses at each level of confidence, with the latest counting most."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances = list(priors)
        self._priors = priors
        self._right = [0.0] * len(priors)
        self._tried = [0.0] * len(priors)

    def record(self, level: int, is_right: bool) -> None:
        self._right[level] = (self._right[level] + is_right) * _MEMORY
        self._tried[level] = (self._tried[level] + 1) * _MEMORY
        right = self._right[level] + _PRIOR_WEIGHT * self._priors[level]
        self.chances[level] = right / (self._tried[level] + _PRIOR_WEIGHT)
