"""Which experts the cache keeps. This decides; it moves no bytes."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

from colibri_py.runtime.phase import Phase
from colibri_py.streaming.lots import Routed
from colibri_py.streaming.uses import Uses

# The reads that a prefill or a draft may have under way in a full cache: enough to keep several
# drives busy, and beyond the fewest, no more than an eighth of the slots.
_FEWEST_SCAN_READS = 8
_MOST_SCAN_READS = 32
_DRAFT_SHARE = 0.25  # of a layer's slots, for experts whose rows may yet be rejected


class Use(Enum):
    """What an expert was brought in for."""

    DECODE = auto()
    PREFILL = auto()
    DRAFT = auto()
    GUESS = auto()

    @staticmethod
    def in_phase(phase: Phase) -> "Use":
        return _USE_IN_PHASE[phase]


_USE_IN_PHASE = {Phase.PREFILL: Use.PREFILL, Phase.DECODE: Use.DECODE, Phase.VERIFY: Use.DRAFT}
_SCANS = Use.PREFILL, Use.DRAFT  # They may want more experts than a layer has slots.


class _Share:
    """One layer's slots, by expert."""

    def __init__(self) -> None:
        self.decoded: dict[int, int] = {}
        self.drafted: dict[int, int] = {}  # used by rows that are not yet kept or rejected
        self.scanned: OrderedDict[int, int] = OrderedDict()  # by prefills alone, the latest last
        self.pinned: dict[int, tuple[int, Use]] = {}
        self.idle = {Use.DECODE: self.decoded, Use.DRAFT: self.drafted, Use.PREFILL: self.scanned}
        self.draft: Routed | None = None  # the latest pass, if that was a VERIFY

    def least_drafted(self) -> int:
        """The one that the fewest rows chose."""
        assert self.draft
        return min(self.drafted, key=self.draft.rows.__getitem__)

    def settle_drafted(self) -> None:
        """From now on only their counted uses speak for them, so the rejected ones go early."""
        while self.drafted:
            expert, slot = self.drafted.popitem()
            self.decoded[expert] = slot


class ExpertCache:
    """Assigns numbered slots to experts, which are known by their layer and id.

    Layers come round in a cycle, so one queue by last use would drop each expert just before its
    next turn unless it held a whole token's worth. Instead the victim is the least wanted
    expert of the layer that holds the most slots. Every layer thus keeps its share, and the slots
    that are needed in passing move from layer to layer.

    Wrong guesses go before anything else. A prefill recycles the slots of prefills, and takes
    from decode only the few that it needs to keep reading. A VERIFY pass likewise recycles
    its own. Its rows count as uses only once they are kept.

    A slot is pinned from `claim` or `reserve` until it is released, and cannot be evicted.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self._free = list(reversed(range(slots)))
        self._shares: defaultdict[int, _Share] = defaultdict(_Share)
        self._wrong_guesses: OrderedDict[tuple[int, int], int] = OrderedDict()
        self._scan_reads: set[int] = set()  # slots that a scan has reserved and not released
        # The slots held by each layer that has an idle one; the layer last changed is at the end.
        self._sizes: dict[int, int] = {}
        self.uses = Uses()

    @property
    def scan_limit(self) -> int:
        return min(_MOST_SCAN_READS, max(_FEWEST_SCAN_READS, self.slots // 8))

    @property
    def _draft_room(self) -> int:
        return int(_DRAFT_SHARE * self.slots / len(self._shares))

    def holds(self, layer: int, expert: int) -> bool:
        """Whether the expert has a slot, even one that is still being read into."""
        share = self._shares[layer]
        lists = share.decoded, share.drafted, share.scanned, share.pinned
        return any(expert in held for held in lists) or (layer, expert) in self._wrong_guesses

    def begin(self, layer: int, use: Use, routed: Routed) -> None:
        """Once for each of a layer's turns, before any claim."""
        share = self._shares[layer]
        share.settle_drafted()  # of a pass that was never committed
        share.draft = routed if use is Use.DRAFT else None
        if use is Use.DECODE:
            self.uses.add(layer, routed.experts)

    def keep_rows(self, rows: range) -> None:
        """Count these rows of the latest VERIFY pass, whose experts must all be released."""
        for layer, share in self._shares.items():
            if share.draft:
                share.settle_drafted()
                for experts in share.draft.ids[rows.start : rows.stop, ::-1].tolist():
                    self.uses.add(layer, experts)

    def claim(self, layer: int, experts: Iterable[int], use: Use) -> dict[int, int]:
        """Pin those of the experts that are cached or reserved, and return their slots."""
        share = self._shares[layer]
        found = {}
        for expert in experts:
            if expert in share.decoded:
                share.pinned[expert] = share.decoded.pop(expert), Use.DECODE
            elif expert in share.scanned:
                share.pinned[expert] = share.scanned.pop(expert), use
            elif expert in share.drafted:
                share.pinned[expert] = share.drafted.pop(expert), use
            elif (layer, expert) in self._wrong_guesses:
                share.pinned[expert] = self._wrong_guesses.pop((layer, expert)), use
            elif expert in share.pinned:
                share.pinned[expert] = share.pinned[expert][0], use
            else:
                continue
            found[expert] = share.pinned[expert][0]
        self._recount(layer)
        return found

    def reserve(self, layer: int, expert: int, use: Use) -> int | None:
        """A pinned slot to load a missing expert into, or None until more are released."""
        slot = self._free.pop() if self._free else self._evict(layer, use)
        if slot is not None:
            self._shares[layer].pinned[expert] = slot, use
            if use in _SCANS:
                self._scan_reads.add(slot)
            self._recount(layer)
        return slot

    def release(self, layer: int, experts: Iterable[int]) -> None:
        """Unpin experts whose slots hold them whole. A prefill's last one is kept longest."""
        share = self._shares[layer]
        for expert in experts:
            slot, use = share.pinned.pop(expert)
            self._scan_reads.discard(slot)
            if use is Use.GUESS:  # never claimed
                self._wrong_guesses[layer, expert] = slot
            else:
                share.idle[use][expert] = slot
        self._recount(layer)

    def discard(self, layer: int, expert: int) -> None:
        """Free the slot of a guess whose read never started."""
        self._free.append(self._shares[layer].pinned.pop(expert)[0])
        self._recount(layer)

    def drop_pinned(self) -> None:
        """Forget all pinned experts, whose reads may not have finished."""
        # Counted afresh, since Ctrl-C may have caught a slot on its way between two of the lists.
        kept = set(self._wrong_guesses.values())
        for layer, share in self._shares.items():
            share.pinned.clear()
            kept.update(*(held.values() for held in share.idle.values()))
            self._recount(layer)
        self._scan_reads.clear()
        self._free = [slot for slot in reversed(range(self.slots)) if slot not in kept]

    def resize(self, slots: int) -> None:
        """Forget the experts in the slots from this one on, and the pinned ones."""
        idle: list[dict[Any, int]] = [self._wrong_guesses]
        idle += [held for share in self._shares.values() for held in share.idle.values()]
        for held in idle:
            for key in [key for key, slot in held.items() if slot >= slots]:
                del held[key]
        self.slots = slots
        self.drop_pinned()

    def _evict(self, layer: int, use: Use) -> int | None:
        if use in _SCANS and len(self._scan_reads) >= self.scan_limit:
            return None
        if self._wrong_guesses:
            return self._wrong_guesses.popitem(last=False)[1]
        if use is Use.DRAFT and not (own := self._shares[layer]).scanned:
            excess = len(own.drafted) - self._draft_room
            if excess + len(self._scan_reads) >= _FEWEST_SCAN_READS:
                return own.drafted.pop(own.least_drafted()) if excess > 0 else None
        giver = self._giver(layer, use)
        if giver is None:
            return None
        slot = self._take_from(giver)
        self._recount(giver)
        return slot

    def _take_from(self, layer: int) -> int:
        share = self._shares[layer]
        if share.scanned:
            return share.scanned.popitem(last=False)[1]
        if len(share.drafted) > self._draft_room or not share.decoded:
            return share.drafted.pop(share.least_drafted())
        return share.decoded.pop(self.uses.least_wanted(layer, share.decoded))

    def _giver(self, layer: int, use: Use) -> int | None:
        """The layer that gives a slot to `layer`. Of equals, the one whose turn is just over."""
        sizes = self._sizes
        if use is Use.PREFILL:
            sizes = {key: size for key, size in sizes.items() if self._shares[key].scanned} or sizes
        elif use is Use.GUESS:  # that layer is about to use what it has
            sizes = {key: size for key, size in sizes.items() if key != layer}
        if not sizes:
            return None
        fullest = max(reversed(sizes), key=sizes.__getitem__)
        # Taking from a layer that has just one more would only swap the two.
        return layer if layer in sizes and sizes[layer] + 1 >= sizes[fullest] else fullest

    def _recount(self, layer: int) -> None:
        share = self._shares[layer]
        self._sizes.pop(layer, None)
        if idle := len(share.decoded) + len(share.drafted) + len(share.scanned):
            self._sizes[layer] = idle + len(share.pinned)
