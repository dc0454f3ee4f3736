"""One machine's experts: on its drive, in its cache, and computed on its backend."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from colibri_py._native import Activation, ActivationKind, Lot, Recording, Temporaries
from colibri_py.cluster.assignment import Pace
from colibri_py.cluster.messages import MOST_CHOICES, Call, Holding
from colibri_py.engine.selection import Vet, start_on_best_backend
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import GB, Budget, plannable_memory, size_text, within_free_memory
from colibri_py.memory.claims import Claim, planning_alone
from colibri_py.options import Settings
from colibri_py.runtime.backend import Backend, Step, cpu_backend
from colibri_py.runtime.bus import PinnedMemory
from colibri_py.runtime.machine import default_threads
from colibri_py.runtime.moe_block import EarlyRouter, LateExperts, MoeBlock, Routing
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.slots import CacheMemory
from colibri_py.runtime.tensor import ELEMENT_BYTES, Floats, Tensor
from colibri_py.streaming.card import Card
from colibri_py.streaming.streamer import ExpertStreamer
from colibri_py.streaming.workplace import InPlace
from colibri_py.weights.experts import StreamableGroup, slot_size
from colibri_py.weights.layouts import Layouts, lay_out
from colibri_py.weights.loading import Progress
from colibri_py.weights.manifest import ExpertsEntry, Manifest
from colibri_py.weights.prepared import PreparedWeights
from colibri_py.weights.share import COMPARED_EXPERT
from colibri_py.weights.source import FileSource

_TIMED_LAYERS = 3
_TIMED_EXPERTS = 8
_COPIES = 4  # of a call's rows: on the wire, in Python, on the backend and inside its kernels


def open_owner(
    layers: Sequence[ExpertsEntry],
    held: Sequence[Sequence[int]],
    source: FileSource,
    settings: Settings,
    holding: Holding,
    *,
    beside_trunk: bool,
    progress: Progress | None = None,
) -> "Owner":
    manifest = Manifest(experts=[*map(_only, layers, held)])
    prepared = PreparedWeights(manifest, source, settings.cache_dir, part="experts")
    source, _ = prepared.open(holding.bits, settings.threads or default_threads(), progress)
    layouts = lay_out(manifest, source, holding.bits)
    settings = replace(settings, exact=holding.exact)

    def start(backend: Backend, vet: Vet) -> Owner:
        vet(layouts)
        with planning_alone():
            budget = within_free_memory(plannable_memory(backend, settings), backend)
            if beside_trunk and settings.ram is None:
                budget = budget._replace(own=budget.own - min(holding.trunk_spare, budget.own // 2))
            return Owner(backend, source, prepared, layouts, held, budget, settings)

    return start_on_best_backend(settings, start)


def _only(entry: ExpertsEntry, held: Sequence[int]) -> ExpertsEntry:
    """The held experts, numbered from 0. A share without any still has the compared one."""
    ids = held or [COMPARED_EXPERT]
    return replace(entry, rows=len(ids), parts=lambda index: entry.parts(ids[index]))


class Owner:
    """Serves one call at a time."""

    remark = ""

    def __init__(
        self,
        backend: Backend,
        source: FileSource,
        prepared: PreparedWeights,
        layouts: Layouts,
        held: Sequence[Sequence[int]],
        budget: Budget,
        settings: Settings,
    ) -> None:
        self.backend = backend
        self._prepared = prepared
        self._numbers = [{expert: n for n, expert in enumerate(ids)} for ids in held]
        groups = [group for group in layouts.experts.values() if isinstance(group, StreamableGroup)]
        downs = [group.layout.down for group in groups]
        widest = max(max(group.layout.gate.cols, group.layout.down.rows) for group in groups)
        bias_cols = max(2 * down.cols + down.rows for down in downs)
        most_held = max(group.count for group in groups)

        slot_bytes = max(slot_size(group.size) for group in groups)
        rows_bytes = ELEMENT_BYTES * (_COPIES * MOST_CHOICES + most_held) * (widest + bias_cols)
        if (lack := slot_bytes + rows_bytes - budget.own) > 0:
            raise ComputeError(f"{size_text(lack)} more must be free for one expert")
        most_slots = sum(group.count for group in groups)
        if settings.expert_cache is not None:
            most_slots = min(most_slots, max(1, int(settings.expert_cache * GB) // slot_bytes))
        own_slots, host_slots = (
            min(most_slots, (room - rows_bytes) // slot_bytes) for room in (budget.own, budget.host)
        )
        memory = CacheMemory(backend, own_slots, slot_bytes)
        self._workplace: InPlace | Card = InPlace(backend)
        if host_slots > own_slots:  # behind a discrete card, whose experts are among the host's
            cpu = cpu_backend(exact=backend.exact, threads=settings.threads)
            self._workplace = Card(backend, cpu, memory)
            memory = CacheMemory(PinnedMemory(backend), host_slots, slot_bytes)
        self.cache_bytes = len(memory.slots) * slot_bytes
        self._cached = len(memory.slots) / len(groups)
        self._claim = Claim(self.cache_bytes if backend.uses_host_memory else 0)

        self._streamer = ExpertStreamer(backend, source.open_reader(), memory, self._workplace)
        for group in groups:
            group.check()
        self._experts = [self._streamer.add_layer(group) for group in groups]
        self._temporaries = Temporaries()
        self._x, self._outputs = (backend.tensor(MOST_CHOICES, widest) for _ in range(2))
        self._ids, self._guesses = (backend.tensor(MOST_CHOICES, 1) for _ in range(2))
        self._biases = backend.tensor(most_held, bias_cols)
        self._kept_steps: dict[tuple[object, ...], tuple[Step, LateExperts]] = {}
        self._reported: dict[str, int] = {}

    def compute(self, call: Call) -> Floats:
        """A row for each choice."""
        first, late = self._steps_for(call)
        block = late.block
        self._write_inputs(call, block)
        if isinstance(self._workplace, Card):
            self._workplace.shares_with_cpu = call.shares_with_cpu
        # A drafted row counts as a use, since an owner never hears which rows were kept.
        phase = Phase.PREFILL if call.prefill else Phase.DECODE
        try:
            self._streamer.request(call.layer, block.routing.ids, phase, self._hints(call))
            first()
            self._streamer.deliver(late)
        except BaseException:
            self._streamer.abandon()
            self._workplace.abandon()
            self._prepared.discard_damaged()
            raise
        return self.backend.read(block.outputs)

    def new_counts(self) -> dict[str, int]:
        """What the counters have gained since this was last asked."""
        before, self._reported = self._reported, self._streamer.counters()
        self._reported |= self._workplace.counters()
        return {name: count - before.get(name, 0) for name, count in self._reported.items()}

    def measure(self) -> Pace:
        """While the cache is empty. Noise only ever adds time, so the best of a few counts."""
        cold, warm = [], []
        for layer, numbers in enumerate(self._numbers[:_TIMED_LAYERS]):
            experts = list(numbers)[: min(_TIMED_EXPERTS, max(1, int(self._cached)))]
            if not experts:
                continue
            x = np.ones(self._experts[layer].layout.gate.cols, np.float32).tobytes()
            silu = ActivationKind.SILU.value, 0, 0
            call = Call(layer, False, False, silu, x, [0] * len(experts), experts, b"", [], True)
            first, *later = (self._seconds_for(call) / len(experts) for _ in range(4))
            cold.append(first)
            warm += later
        self.new_counts()
        self._kept_steps.clear()  # They lack the model's biases.
        compute_s = min(warm, default=0)
        return Pace(compute_s, max(0, min(cold, default=0) - compute_s), self._cached)

    def _seconds_for(self, call: Call) -> float:
        started = perf_counter()
        self.compute(call)
        return perf_counter() - started

    def _steps_for(self, call: Call) -> tuple[Step, LateExperts]:
        """For the experts that are cached, and for the others."""
        width = self._experts[call.layer].layout.gate.cols
        is_one_row = len(call.x) == width * ELEMENT_BYTES
        key = *call[:4], len(call.experts)
        if is_one_row and key in self._kept_steps:
            return self._kept_steps[key]
        # Several rows differ in how many of their experts are here, so each choice gets its own.
        block = self._block(call, rows=1 if is_one_row else len(call.experts))
        first = self._compiled(call, block, Lot.FIRST)
        steps = first, LateExperts(block, self._compiled(call, block, Lot.LATER))
        # Kimi K3 has thousands of these, which on a GPU would take memory that no plan counts.
        if is_one_row and not self.backend.is_gpu:
            self._kept_steps[key] = steps
        return steps

    def _block(self, call: Call, rows: int) -> MoeBlock:
        experts, choices = self._experts[call.layer], len(call.experts)
        gate, down = experts.layout.gate, experts.layout.down
        x, ids = _shaped(self._x, rows, gate.cols), _shaped(self._ids, rows, choices // rows)
        biases = None
        if call.biases:
            biases = _shaped(self._biases, experts.table.cols // 2, 2 * down.cols + down.rows)
        kind, *caps = call.activation
        activation = Activation(ActivationKind(kind), *caps)
        outputs = _shaped(self._outputs, choices, down.rows)
        # The trunk weighs the outputs, so the routing's weights are never read.
        return MoeBlock(x, Routing(ids, ids), experts, activation, outputs, biases)

    def _write_inputs(self, call: Call, block: MoeBlock) -> None:
        numbers = [self._numbers[call.layer][expert] for expert in call.experts]
        inputs = np.frombuffer(call.x, np.float32)
        if block.x.rows > 1:
            inputs = inputs.reshape(-1, block.x.cols).take(call.rows, axis=0)
        self.backend.write(block.x, inputs)
        self.backend.write(block.routing.ids, np.array(numbers, np.int32))
        if block.biases:
            rows = np.frombuffer(call.biases, np.float32).reshape(-1, block.biases.cols)
            for number, row in zip(sorted(set(numbers)), rows, strict=True):
                self.backend.write(block.biases.row_range(number, 1), row)

    def _compiled(self, call: Call, block: MoeBlock, lot: Lot) -> Step:
        recording = Recording(call.steady, self._temporaries, as_alone=not call.prefill)
        recording.moe_block_begin(*block.arguments(lot))
        return self.backend.compile(recording)

    def _hints(self, call: Call) -> EarlyRouter | None:
        if not call.guesses:
            return None
        numbers = [self._numbers[call.layer + 1][expert] for expert in call.guesses]
        ids = self._guesses.row_range(0, len(numbers))
        return EarlyRouter(lambda: self.backend.write(ids, np.array(numbers, np.int32)), ids)


def _shaped(tensor: Tensor, rows: int, cols: int) -> Tensor:
    return Tensor(tensor.buffer, tensor.offset, rows, cols, cols)
