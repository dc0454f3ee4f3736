"""What the host's memory holds for a discrete card that is too small: the trunk first."""

from collections.abc import Mapping
from dataclasses import dataclass

from colibri_py.memory.footprint import Footprint


@dataclass(frozen=True)
class HostTier:
    """Sizes are in bytes. By default it holds nothing."""

    layers: frozenset[int] = frozenset()
    trunk_bytes: int = 0
    expert_bytes: int = 0
    cache_slots: int | None = 0  # None if it holds all experts

    @property
    def holds_experts(self) -> bool:
        return self.cache_slots != 0

    @property
    def held_bytes(self) -> int:
        return self.trunk_bytes + self.expert_bytes


def plan_host_tier(
    needs: Footprint,
    off_card: Mapping[int, int],
    asked_cache: int | None,
    available: int,
    card_slots: int | None,
) -> HostTier:
    """`off_card` has the size of each layer that the card cannot keep."""
    for_trunk = available - (asked_cache or 0)
    layers, trunk_bytes = set(), 0
    for layer, size in off_card.items():
        if trunk_bytes + size <= for_trunk:
            layers.add(layer)
            trunk_bytes += size

    room = min(available - trunk_bytes, needs.expert_bytes if asked_cache is None else asked_cache)
    if card_slots is not None and room == needs.expert_bytes:
        return HostTier(frozenset(layers), trunk_bytes, room, None)
    # The card's experts are a part of the host's, so a smaller cache here would add nothing.
    slots = room // needs.slot_bytes if card_slots is not None else 0
    slots = slots if slots > (card_slots or 0) else 0
    return HostTier(frozenset(layers), trunk_bytes, slots * needs.slot_bytes, slots)
