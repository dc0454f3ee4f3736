"""A discrete card that caches some of the experts in the host's memory."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from colibri_py._native import Buffer
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.bus import upload_seconds
from colibri_py.runtime.moe_block import Experts, ExpertSupply, LateExperts
from colibri_py.runtime.slots import CacheMemory, Slot
from colibri_py.runtime.tensor import Tensor
from colibri_py.streaming.cache import ExpertCache, Use
from colibri_py.streaming.cpu_share import CpuShare
from colibri_py.streaming.split import SplitPolicy
from colibri_py.streaming.workplace import Places, write_table
from colibri_py.weights.experts import ExpertGroup


@dataclass
class _Layer:
    expert_bytes: int
    table: Tensor
    storage: Sequence[Buffer]  # in the host's memory
    cpu_share: CpuShare | None = None


@dataclass
class _Turn:
    """Where one layer's experts stand. Those that are staged or running are pinned."""

    layer: int = 0
    use: Use = Use.DECODE
    for_cpu: dict[int, Slot] = field(default_factory=dict)
    cpu_has_input: bool = False
    waiting: deque[tuple[int, Slot]] = field(default_factory=deque)  # for a slot on the card
    staged: dict[int, Slot] = field(default_factory=dict)  # on the card, or on their way
    running: list[int] = field(default_factory=list)  # their kernels have been submitted


class Card:
    """A `Workplace`. One batch of experts crosses the bus while the one before it is computed.

    In decoding one row, the CPU computes a share of those that the card lacks, where they lie. The
    two round differently in fast arithmetic, so `shares_with_cpu` is off for a request with a seed.
    """

    computes_at_once = False

    def __init__(self, backend: Backend, cpu: Backend, memory: CacheMemory) -> None:
        self.shares_with_cpu = True
        self.memory = memory
        self.cache = ExpertCache(len(memory.slots))
        self._backend = backend
        self._cpu = cpu
        self._uploader = backend.uploader()
        self._split = SplitPolicy(upload_seconds(backend, memory.slabs[0], memory.slot_bytes))
        self._layers: list[_Layer] = []
        self._counts = {"card_hits": 0, "card_uploads": 0, "cpu_experts": 0}
        self._turn = _Turn()

    def add_layer(
        self, source: ExpertGroup, storage: Sequence[Buffer], supply: ExpertSupply
    ) -> Experts:
        table = self._backend.lasting_tensor(1, 2 * source.count)
        self._layers.append(_Layer(source.size, table, storage))
        return Experts(source.layout, table, self.memory.slabs, supply)

    def begin(self, layer: int, use: Use, ready: Places) -> None:
        self._release_running()
        self._turn = _Turn(layer, use)
        self._accept(ready)
        self._list_staged()

    def compute(self, landed: Places, late: LateExperts) -> None:
        turn = self._turn
        self._accept(landed)
        self._refill()
        if turn.for_cpu:
            self._compute_on_cpu(late)
        while turn.staged:
            self._uploader.join()
            self._list_staged()
            late.compute()
            self._refill()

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
        turn.staged |= {expert: self.memory.slots[slot] for expert, slot in found.items()}
        self._counts["card_hits"] += len(found)
        missing = [(expert, place) for expert, place in places.items() if expert not in found]
        if turn.use is Use.DECODE and self.shares_with_cpu:
            # The best-ranked come last, and are the likeliest to be wanted again.
            for_cpu = len(missing) - self._split.uploads(len(missing))
            turn.for_cpu.update(missing[:for_cpu])
            missing = missing[for_cpu:]
        turn.waiting.extend(missing)

    def _list_staged(self) -> None:
        """Hand the staged experts to the next MoE operation, and stage others beside it."""
        turn = self._turn
        self._release_running()
        batch, turn.staged = turn.staged, {}
        turn.running.extend(batch)
        self._start_uploads()
        write_table(self._backend, self._layers[turn.layer].table, batch)

    def _refill(self) -> None:
        """For when the running experts left no slot, or nothing was waiting before."""
        if self._turn.waiting and not self._turn.staged:
            self._release_running()
        self._start_uploads()

    def _start_uploads(self) -> None:
        turn = self._turn
        size = self._layers[turn.layer].expert_bytes
        batch = max(1, min(self.cache.slots, self.cache.scan_limit) // 2)
        while turn.waiting and len(turn.staged) < batch:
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
        turn, layer = self._turn, self._layers[self._turn.layer]
        if layer.cpu_share is None:
            layer.cpu_share = CpuShare(self._backend, self._cpu, layer.storage, late)
        if not turn.cpu_has_input:
            layer.cpu_share.take_input(late)
            turn.cpu_has_input = True
        started = perf_counter()
        layer.cpu_share.compute(turn.for_cpu, late)
        self._split.record_cpu(len(turn.for_cpu), perf_counter() - started)
        self._counts["cpu_experts"] += len(turn.for_cpu)
        turn.for_cpu.clear()
