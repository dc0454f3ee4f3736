"""Which experts the cache keeps. This decides; it moves no bytes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable


class ExpertCache:
    """Assigns numbered slots to experts, which are known by their layer and id.

    Layers come round in a cycle, so one queue by last use would drop each expert just before its
    next turn unless it held a whole token's worth. Instead the victim is the least recently used
    expert of the layer that holds the most slots. Every layer thus keeps its share, and the slots
    that are needed in passing move from layer to layer.

    A slot is pinned from `claim` or `reserve` until it is released, and cannot be evicted.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._free = list(reversed(range(slots)))
        # By layer, then by expert: the slot. Idle ones are in order of last use.
        self._idle: defaultdict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._pinned: defaultdict[int, dict[int, int]] = defaultdict(dict)

    def claim(self, layer: int, experts: Iterable[int]) -> dict[int, int]:
        """Pin those of the experts that are cached, and return their slots."""
        idle = self._idle[layer]
        hits = {expert: idle.pop(expert) for expert in experts if expert in idle}
        self._pinned[layer].update(hits)
        return hits

    def reserve(self, layer: int, expert: int) -> int | None:
        """A pinned slot to load a missing expert into, or None while every slot is pinned."""
        slot = self._free.pop() if self._free else self._evict()
        if slot is not None:
            self._pinned[layer][expert] = slot
        return slot

    def release(self, layer: int, experts: Iterable[int]) -> None:
        """Unpin experts whose slots hold them whole. The last one counts as the latest used."""
        for expert in experts:
            self._idle[layer][expert] = self._pinned[layer].pop(expert)

    def drop_pinned(self) -> None:
        """Forget all pinned experts, whose reads may not have finished."""
        self._pinned.clear()
        # Counted afresh, since Ctrl-C may have caught a slot on its way between two of the lists.
        kept = {slot for idle in self._idle.values() for slot in idle.values()}
        self._free = [slot for slot in reversed(range(self._slots)) if slot not in kept]

    def _evict(self) -> int | None:
        def held(layer: int) -> int:
            return len(self._idle[layer]) + len(self._pinned[layer])

        fullest = max((layer for layer, idle in self._idle.items() if idle), key=held, default=None)
        return None if fullest is None else self._idle[fullest].popitem(last=False)[1]
