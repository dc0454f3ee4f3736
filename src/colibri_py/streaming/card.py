"""A discrete card that caches some of the experts in the host's memory."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.bus import upload_seconds
from colibri_py.runtime.moe_block import Experts, ExpertSupply, LateExperts
from colibri_py.runtime.slots import CacheMemory, Slot
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.cpu_share import CpuShare
from colibri_py.streaming.lots import Places, Routed
from colibri_py.streaming.split import SplitPolicy
from colibri_py.streaming.workplace import write_table
from colibri_py.weights.experts import ExpertGroup

_FEW_ROWS = 4  # that cost the CPU little more than one, as it waits for the weights anyway
_NOTHING = Routed(np.zeros((0, 0), np.int32))


@dataclass
class _Layer:
    expert_bytes: int
    table: Tensor


@dataclass
class _Turn:
    """Where one layer's experts stand. Those that have a slot on the card are pinned."""

    layer: int = 0
    use: Use = Use.DECODE
    routed: Routed = _NOTHING
    for_cpu: dict[int, Slot] = field(default_factory=dict)
    x: Floats | None = None  # the experts' input, once the CPU has needed it
    waiting: deque[tuple[int, Slot]] = field(default_factory=deque)  # for a slot on the card
    staged: dict[int, Slot] = field(default_factory=dict)  # on their way
    ready: deque[Places] = field(default_factory=deque)  # lots that the next kernels may use
    running: list[int] = field(default_factory=list)  # their kernels have been submitted


class Card:
    """A `Workplace`. One batch of experts crosses the bus while the one before it is computed.

    Of the experts that the card lacks, the CPU computes a share of those with few rows. The two
    round differently in fast arithmetic, so `shares_with_cpu` is off for a request with a seed.
    """

    computes_at_once = False

    def __init__(self, backend: Backend, cpu: Backend, memory: CacheMemory) -> None:
        self.shares_with_cpu = True
        self.memory = memory
        self.cache = ExpertCache(len(memory.slots))
        self._backend = backend
        self._cpu_share = CpuShare(backend, cpu)
        self._uploader = backend.uploader()
        self._split = SplitPolicy(upload_seconds(backend, memory.slabs[0], memory.slot_bytes))
        self._layers: list[_Layer] = []
        self._counts = {"card_hits": 0, "card_uploads": 0, "cpu_experts": 0}
        self._turn = _Turn()

    def add_layer(
        self, source: ExpertGroup, storage: Sequence[Buffer], supply: ExpertSupply
    ) -> Experts:
        table = self._backend.lasting_tensor(1, 2 * source.count)
        self._layers.append(_Layer(source.size, table))
        return Experts(source.layout, table, self.memory.slabs, supply)

    def begin(self, layer: int, use: Use, routed: Routed, ready: Places) -> None:
        self._release_running()
        if self._turn.routed.is_crowded:
            self._uploader.join()  # for those of `look_ahead`
        self._turn = _Turn(layer, use, routed)
        self.cache.begin(layer, use, routed)
        self._accept(ready)
        self._list_next()

    def compute(self, landed: Places, late: LateExperts) -> None:
        turn = self._turn
        self._accept(landed)
        self._refill()
        if turn.for_cpu and turn.x is None:
            turn.x = self._backend.read(late.block.x)  # before the card has more to wait for
        while turn.ready or turn.staged:
            if not turn.ready:
                self._uploader.join()
                turn.ready.extend(turn.routed.lots(turn.staged))
                turn.staged = {}
            self._list_next()
            late.compute()
            self._refill()
        if turn.for_cpu:  # while the card and the bus work through their queues
            self._compute_on_cpu(late)

    def look_ahead(self, layer: int, slots: Sequence[Slot]) -> None:
        """A long prompt will want nearly all of the next layer, so some cross during attention."""
        turn = self._turn
        if not (turn.routed.is_crowded and turn.use is Use.PREFILL):
            return
        self._release_running()
        self._turn = turn = _Turn(layer, turn.use, turn.routed)
        turn.waiting.extend(
            each for each in enumerate(slots) if not self.cache.holds(layer, each[0])
        )
        self._start_uploads(self.cache.scan_limit)
        self.cache.release(layer, turn.staged)

    def keep_rows(self, rows: range) -> None:
        """After a VERIFY pass."""
        self._release_running()
        self.cache.keep_rows(rows)

    def abandon(self) -> None:
        self.cache.drop_pinned()
        self._turn = _Turn()
        self._uploader.join()  # so that the next wait covers the copies under way
        # An uploader keeps all its targets alive, and the cache may be about to give some up.
        self._uploader = self._backend.uploader()

    def counters(self) -> dict[str, int]:
        return dict(self._counts)

    def _accept(self, places: Places) -> None:
        turn = self._turn
        found = self.cache.claim(turn.layer, places, turn.use)
        hits = {expert: self.memory.slots[slot] for expert, slot in found.items()}
        turn.ready.extend(turn.routed.lots(hits))
        self._counts["card_hits"] += len(found)
        missing = {expert: place for expert, place in places.items() if expert not in found}
        if missing and self.shares_with_cpu:
            # The best-ranked come last, and are the likeliest to be wanted again.
            few = [expert for expert in missing if turn.routed.rows[expert] <= _FEW_ROWS]
            for expert in few[: len(missing) - self._split.uploads(len(missing))]:
                turn.for_cpu[expert] = missing.pop(expert)
        turn.waiting.extend(missing.items())

    def _list_next(self) -> None:
        """Hand a lot to the next MoE operation, and stage others beside it."""
        turn = self._turn
        self._release_running()
        lot = turn.ready.popleft() if turn.ready else {}
        turn.running.extend(lot)
        # The table crosses the same bus, and would wait behind the next experts.
        write_table(self._backend, self._layers[turn.layer].table, lot)
        self._start_uploads(self._batch)

    def _refill(self) -> None:
        """For when the running experts left no slot, or nothing was waiting before."""
        if self._turn.waiting and not self._turn.staged:
            self._release_running()
        self._start_uploads(self._batch)

    @property
    def _batch(self) -> int:
        return max(1, min(self.cache.slots, self.cache.scan_limit) // 2)

    def _start_uploads(self, most_staged: int) -> None:
        turn = self._turn
        size = self._layers[turn.layer].expert_bytes
        while turn.waiting and len(turn.staged) < most_staged:
            slot = self.cache.reserve(turn.layer, turn.waiting[0][0], turn.use)
            if slot is None:
                return
            expert, place = turn.waiting.popleft()
            turn.staged[expert] = self.memory.slots[slot]
            self._uploader.start(*place, *self.memory.slots[slot], size)
            self._counts["card_uploads"] += 1

    def _release_running(self) -> None:
        """Safe without a wait, since a copy starts after the kernels submitted before it."""
        turn = self._turn
        self.cache.release(turn.layer, turn.running)
        turn.running.clear()

    def _compute_on_cpu(self, late: LateExperts) -> None:
        turn, started = self._turn, perf_counter()
        assert turn.x is not None
        self._cpu_share.compute(late.block, turn.x, turn.routed.ids, turn.for_cpu)
        self._split.record_cpu(len(turn.for_cpu), perf_counter() - started)
        self._counts["cpu_experts"] += len(turn.for_cpu)
        turn.for_cpu.clear()
