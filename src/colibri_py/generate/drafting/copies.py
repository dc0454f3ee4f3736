"""Drafts that go on with a stretch of the context which the reply seems to be copying."""

from bisect import bisect_right

from colibri_py.generate.drafting.drafter import Acceptance
from colibri_py.generate.drafting.runs import Runs

# The least length of a match at each level, and the chance that it holds for one more token.
_LEVELS = {2: 0.3, 3: 0.4, 4: 0.5, 6: 0.65, 8: 0.75, 12: 0.85, 20: 0.92, 40: 0.97}
_LONGEST = max(_LEVELS)
_LEVEL_OF = [bisect_right(list(_LEVELS), length) - 1 for length in range(_LONGEST + 1)]
_LEAST_MATCH = min(_LEVELS)

# An edit breaks a copy, which then usually resumes a little further on.
_LEAST_BROKEN = 12  # the length of a copy that is worth looking for again
_PATIENCE = 32  # tokens of the reply, for which that goes on
_REACH = {2: 64, 1: 6}  # how far on a match of each length may start
_RESUMED_BONUS = 4  # what such a match counts for beyond its length


class Copies:
    """It follows every token, drafted or not, so it learns its acceptance at no cost."""

    def __init__(self, ids: list[int]) -> None:
        self._ids = ids  # the sequence's own, which grows
        self._seen = len(ids) - 1
        self._runs = Runs(ids, self._seen)
        self._acceptance = Acceptance(list(_LEVELS.values()))
        self._source = 0  # where the next token would be copied from
        self._match = 0  # the tokens before that place which agree with the latest
        self._broken_source = 0
        self._broken_at = -_PATIENCE

    def chances(self, most: int) -> list[float]:
        while self._seen < len(self._ids):
            self._follow()
        if not self._match:
            return []
        by_level, first = self._acceptance.chances, self._match
        return [by_level[_LEVEL_OF[min(first + i, _LONGEST)]] for i in range(most)]

    def cost(self, count: int, pass_s: float | None) -> float:
        return 0

    def propose(self, count: int) -> list[int]:
        """A copy that reaches the end of the text goes on with what it has copied."""
        copied = self._ids[self._source : self._source + count]
        return (copied * -(-count // len(copied)))[:count]

    def _follow(self) -> None:
        if self._match:
            is_right = self._ids[self._source] == self._ids[self._seen]
            self._acceptance.record(_LEVEL_OF[min(self._match, _LONGEST)], is_right)
            if not is_right and self._match >= _LEAST_BROKEN:
                self._broken_source, self._broken_at = self._source, self._seen
            self._source, self._match = self._source + 1, (self._match + 1) * is_right
        self._seen += 1
        ends = self._runs.add()
        if self._match < _LONGEST:
            for end in ends:
                self._offer(end, self._match_before(end))
        if self._match < _LEAST_BROKEN and self._seen - self._broken_at < _PATIENCE:
            self._look_for_resumption()

    def _look_for_resumption(self) -> None:
        first, latest = self._broken_source + 1, self._ids[self._seen - 1]
        for least, reach in _REACH.items():
            for end in range(first, min(first + reach, self._seen)):
                if self._ids[end - 1] == latest and (match := self._match_before(end)) >= least:
                    return self._offer(end, match + _RESUMED_BONUS)

    def _offer(self, source: int, match: int) -> None:
        if match > self._match and match >= _LEAST_MATCH:
            self._source, self._match = source, match

    def _match_before(self, end: int) -> int:
        ids, last, length = self._ids, self._seen - 1, 0
        while length < min(end, _LONGEST) and ids[end - 1 - length] == ids[last - length]:
            length += 1
        return length
