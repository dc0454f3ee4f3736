"""The length of draft that gives the most tokens for the time. This decides, and does no work."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# Each length needs a recording of its own, so there are few.
LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23, 31, 47, 63)
_LEAST_SPEEDUP = 1.05  # Estimates err, and a wrong draft should not make a reply slower.


class Offer(NamedTuple):
    """What one drafter can do for one reply of a pass."""

    reply: int
    chances: list[float]
    cost: Callable[[int], float]  # of proposing so many tokens, in plain passes


class Choice(NamedTuple):
    length: int = 0
    offers: Sequence[int] = ()  # those that are taken, at most one for each reply


def choose(offers: Sequence[Offer], replies: int, cost: Callable[[int, int], float]) -> Choice:
    """`cost(length, drafts)` is that of a pass in which so many replies have such a draft."""
    gains = [list(accumulate(accumulate(offer.chances, mul))) for offer in offers]
    best, best_speed = Choice(), _LEAST_SPEEDUP * replies
    for length in LENGTHS:
        able = [i for i, gain in enumerate(gains) if len(gain) >= length]
        own_costs = {i: offers[i].cost(length) for i in able}
        able.sort(key=lambda i: own_costs[i] * best_speed - gains[i][length - 1])
        taken: dict[int, int] = {}
        tokens, drafting = float(replies), 0.0
        for i in able:
            if taken.setdefault(offers[i].reply, i) == i:
                tokens, drafting = tokens + gains[i][length - 1], drafting + own_costs[i]
                if (speed := tokens / (cost(length, len(taken)) + drafting)) > best_speed:
                    best, best_speed = Choice(length, list(taken.values())), speed
    return best


def length_within(most: int) -> int:
    return max((length for length in LENGTHS if length <= most), default=0)
