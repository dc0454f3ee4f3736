"""Which machine owns which experts. This decides; it sends nothing."""

from collections import Counter
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeVar

Machine = TypeVar("Machine")

_MESSAGE_S = 2e-4  # about what one expert's output costs to send, on any machine


class Pace(NamedTuple):
    """What a machine measured of one expert."""

    compute_s: float
    read_s: float
    cached: float  # how many of a layer's experts it has memory for

    def seconds_for(self, experts: int) -> float:
        """To use so many experts of a layer once each, if it owns just these."""
        missing = max(0, experts - self.cached)
        return experts * (self.compute_s + _MESSAGE_S) + missing * self.read_s


class Offer(NamedTuple):
    held: Container[int]
    pace: Pace


def assign(
    count: int, offers: Mapping[Machine, Offer], kept: Mapping[int, Machine]
) -> dict[int, Machine]:
    """An owner for each expert that anyone holds, so that all machines take about as long.

    Those in `kept` stay with an owner that is still there, since its cache is warm.
    """
    owners = {expert: owner for expert, owner in kept.items() if owner in offers}
    owned = Counter(owners.values())
    holders = {
        expert: [machine for machine, offer in offers.items() if expert in offer.held]
        for expert in range(count)
        if expert not in owners
    }
    for expert in sorted(filter(holders.get, holders), key=lambda expert: len(holders[expert])):
        owner = min(holders[expert], key=lambda one: offers[one].pace.seconds_for(owned[one] + 1))
        owners[expert] = owner
        owned[owner] += 1
    return owners
