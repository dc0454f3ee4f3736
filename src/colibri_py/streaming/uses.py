"""Which of a layer's experts is the least likely to be wanted again. This only counts."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

_HALF_LIFE = 16  # of a use, in tokens. Real routing is served best by 16 to 32.
_GROWTH = 2 ** (1 / _HALF_LIFE)
_MOST_WEIGHT = 1e100  # far from overflow
_OPEN_BETS = 32  # for a layer, which makes at most one a token
_BET_WEIGHT = 1 / 1024  # in the running mean of outcomes, whose noise is then about 0.02
_LEAST_LEAD = 0.1  # for the other rule to take over


class _Layer:
    def __init__(self) -> None:
        self.latest: defaultdict[int, int] = defaultdict(int)  # by expert: its last use's number
        self.counts: defaultdict[int, float] = defaultdict(float)
        self.uses = 0
        self.weight = 1.0  # of a use now. It grows, so that no count has to shrink.
        self.bets: deque[tuple[int, int]] = deque(maxlen=_OPEN_BETS)  # the oldest, and the rarest
        self.may_bet = False


class Uses:
    """Ranks experts by a count of uses that decays, wherever that foretells more than the last use.

    Counts win where a model has lasting favourites, and lose badly where it has none. So when the
    two would drop different experts, that is a bet, lost by the rule whose choice is wanted first.
    Experts that are not cached are counted too.
    """

    def __init__(self) -> None:
        self._layers: defaultdict[int, _Layer] = defaultdict(_Layer)
        self._lead = 0.0  # the share of recent bets that counts have won, less that lost
        self.goes_by_counts = False

    def add(self, layer: int, experts: Sequence[int]) -> None:
        """One token's, of which the last counts as the latest."""
        own, wanted = self._layers[layer], set(experts)
        for bet in [bet for bet in own.bets if not wanted.isdisjoint(bet)]:
            own.bets.remove(bet)
            self._lead += _BET_WEIGHT * ((bet[0] in wanted) - (bet[1] in wanted) - self._lead)
        if abs(self._lead) > _LEAST_LEAD:
            self.goes_by_counts = self._lead > 0
        own.may_bet = True
        own.weight *= _GROWTH
        if own.weight > _MOST_WEIGHT:
            own.counts.update({expert: n / own.weight for expert, n in own.counts.items()})
            own.weight = 1.0
        for expert in experts:
            own.uses += 1
            own.latest[expert] = own.uses
            own.counts[expert] += own.weight

    def least_wanted(self, layer: int, experts: Collection[int]) -> int:
        own = self._layers[layer]
        if not own.may_bet:
            return min(experts, key=(own.counts if self.goes_by_counts else own.latest).__getitem__)
        oldest = min(experts, key=own.latest.__getitem__)
        rarest = min(experts, key=own.counts.__getitem__)
        if oldest != rarest:
            own.bets.append((oldest, rarest))
            own.may_bet = False
        return rarest if self.goes_by_counts else oldest
