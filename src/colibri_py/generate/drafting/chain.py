"""What the drafters that are models share. Each guesses a token from the one before it."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from colibri_py.generate.drafting.drafter import Acceptance
from colibri_py.generate.reply import Reply

# Tokens without a try, after which a drafter claims half of what it lacks of being always right.
# So the gate tries it again, and the later the worse it was.
_PATIENCE = 256
_NEW_WEIGHT = 0.2
_MOST_OUTLIER = 2  # times the mean: more than that is a hiccup of the machine


class Pace:
    """The time that a piece of a drafter's work takes. All replies share it."""

    def __init__(self) -> None:
        self._seconds: float | None = None

    def record(self, seconds: float) -> None:
        mean = self._seconds or seconds
        self._seconds = mean + _NEW_WEIGHT * (min(seconds, _MOST_OUTLIER * mean) - mean)

    def cost(self, guess: float, pass_s: float | None, hope: float) -> float:
        """In plain passes. With `hope`, a time above the guess is taken for a slow moment."""
        if self._seconds is None or pass_s is None:
            return guess
        measured = self._seconds / pass_s
        return measured - hope * max(0, measured - guess)


class Chain(ABC):
    """A `Drafter` that learns its acceptance by depth. The last of `priors` is for all deeper."""

    def __init__(self, reply: Reply, priors: Sequence[float]) -> None:
        self._reply = reply
        self._ids = reply.sequence.ids
        self._acceptance = Acceptance(priors)
        self._tried_at = [len(self._ids)] * len(priors)  # the sequence's length, by level
        self._unjudged: deque[int] = deque()  # of the latest guesses
        self._next_judged = 0  # the position of the first of those

    def chances(self, most: int) -> list[float]:
        self._judge()
        by_level = [p + (1 - p) * self._hope(i) for i, p in enumerate(self._acceptance.chances)]
        return [by_level[self._level(depth)] for depth in range(min(most, self._reach()))]

    @abstractmethod
    def cost(self, count: int, pass_s: float | None) -> float: ...

    def propose(self, count: int) -> list[int]:
        if guesses := self._guess(count):
            self._unjudged, self._next_judged = deque(guesses), len(self._ids)
            for depth in range(len(guesses)):
                self._tried_at[self._level(depth)] = len(self._ids)
        return guesses

    @abstractmethod
    def _reach(self) -> int:
        """The most tokens that it can guess now."""

    @abstractmethod
    def _guess(self, count: int) -> list[int]:
        """It raises nothing that is the drafter's own fault."""

    def _hope(self, level: int = 0) -> float:
        idle = len(self._ids) - self._tried_at[level]
        return idle / (idle + _PATIENCE)

    def _level(self, depth: int) -> int:
        return min(depth, len(self._tried_at) - 1)

    def _judge(self) -> None:
        """By the tokens that came, so a guess counts even if no pass checked it."""
        while self._unjudged and self._next_judged < len(self._ids):
            is_right = self._unjudged.popleft() == self._ids[self._next_judged]
            self._acceptance.record(self._level(self._next_judged - self._tried_at[0]), is_right)
            self._next_judged += 1
            if not is_right:
                self._unjudged.clear()
