"""How a model is fitted into memory: the trunk first, then the prefill chunk, then experts."""

from dataclasses import dataclass

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.loading import Loading
from colibri_py.checkpoint.store import WeightStore
from colibri_py.engine.forward import ForwardPass, PassKind
from colibri_py.errors import CheckpointError, ComputeError, InputError
from colibri_py.experts.resident import resident_size
from colibri_py.experts.source import ExpertGroup, slot_size
from colibri_py.models.families import family_of
from colibri_py.models.weights import Weights
from colibri_py.runtime.backend import Backend, Memory
from colibri_py.runtime.graph import Experts
from colibri_py.runtime.state import State
from colibri_py.settings import Settings

GB = 1e9
DEFAULT_CONTEXT = 8192
DEFAULT_CHUNK = 4096
USABLE_SHARE = 0.9  # of free memory: a cache that grows into memory pressure is slower than none
_CHUNK_SHARE = 0.5  # of what the trunk leaves, at most, for a prompt's intermediate results
_GPU_SCRATCH = int(GB)  # what a GPU backend takes for itself while it runs a large model


@dataclass(frozen=True)
class Plan:
    bits: int
    bits_reason: str  # empty if the user chose them
    context: int
    chunk: int
    trunk_bytes: int
    expert_bytes: int  # of all routed experts
    slot_bytes: int
    cache_slots: int | None  # None if all experts are resident

    @property
    def held_expert_bytes(self) -> int:
        return self.expert_bytes if self.cache_slots is None else self.cache_slots * self.slot_bytes

    def describe(self) -> str:
        experts = f"all experts ({_size(self.expert_bytes)}) in memory"
        if self.cache_slots is not None:
            experts = (
                f"experts ({_size(self.expert_bytes)}) streamed from disk "
                f"through a cache of {_size(self.held_expert_bytes)}"
            )
        return f"{self.bits} bits{self.bits_reason}, trunk {_size(self.trunk_bytes)}, {experts}"


class Footprint:
    """What a model needs at given bits, found by building it on memory that is only counted."""

    def __init__(self, config: Config, store: WeightStore, bits: int, context: int) -> None:
        self.bits = bits
        self.sources: list[ExpertGroup] = []
        self._memory = Memory()
        weights = Weights(store, bits, self._memory, Loading(), self._count_experts)
        try:
            self._network = family_of(config)(config, weights)
            self.trunk_bytes = self._memory.allocated_bytes
            self._state = State(self._memory, context)
            self.scratch_bytes(1)  # the first pass makes the state, and checks every operation
        except InputError as error:
            raise CheckpointError(f"{config.path} has sizes that cannot be run: {error}") from None
        self.slot_bytes = max((slot_size(source.size) for source in self.sources), default=0)
        self.fixed_bytes = self._memory.allocated_bytes
        self.expert_bytes = sum(map(resident_size, self.sources))

    def scratch_bytes(self, rows: int) -> int:
        before = self._memory.allocated_bytes
        ForwardPass(self._network, self._memory, self._state, PassKind(rows, 1))
        return self._memory.allocated_bytes - before

    def _count_experts(self, source: ExpertGroup) -> Experts:
        self.sources.append(source)
        return Experts(source.layout, self._memory.lasting_tensor(1, 2 * source.count), [], None)


def plannable_memory(backend: Backend) -> int:
    """The free bytes that a plan may count on."""
    free = backend.free_memory()
    # A GPU with little free can hold only a small model, whose scratch is small too.
    return free if backend.name == "cpu" else free - min(_GPU_SCRATCH, free // 4)


def make_plan(config: Config, store: WeightStore, settings: Settings, available: int) -> Plan:
    """`available` is the free memory in bytes."""
    context = _context(config, settings)
    usable = int(available * USABLE_SHARE)
    footprint = Footprint(config, store, settings.bits or 8, context)
    bits_reason = ""
    if settings.bits is None:
        bits_reason = " (the default)"
        if footprint.fixed_bytes + (0 if store.can_stream else footprint.expert_bytes) > usable:
            footprint = Footprint(config, store, 4, context)
            bits_reason = " (8 would not fit in memory)"

    expert_bytes = footprint.expert_bytes
    asked = _asked_cache(store, settings, expert_bytes)
    least = footprint.fixed_bytes + max(asked or 0, footprint.slot_bytes)
    if least > available:
        raise ComputeError(
            f"{store.name} needs {_size(least)} of memory at {footprint.bits} bits with "
            f"this context and expert cache, but only {_size(available)} are free"
        )

    chunk = min(settings.chunk or DEFAULT_CHUNK, context)
    scratch = footprint.scratch_bytes(chunk)
    while settings.chunk is None and chunk > 1 and scratch > (usable - least) * _CHUNK_SHARE:
        chunk //= 2
        scratch = footprint.scratch_bytes(chunk)
    if least + scratch > available:
        raise ComputeError(
            f"a chunk of {chunk} tokens needs {_size(scratch)} of memory, "
            f"but only {_size(available - least)} are left"
        )

    cache_bytes = max(0, usable - footprint.fixed_bytes - scratch) if asked is None else asked
    streamed = cache_bytes < expert_bytes
    return Plan(
        bits=footprint.bits,
        bits_reason=bits_reason,
        context=context,
        chunk=chunk,
        trunk_bytes=footprint.trunk_bytes,
        expert_bytes=expert_bytes,
        slot_bytes=footprint.slot_bytes,
        cache_slots=max(1, int(cache_bytes // footprint.slot_bytes)) if streamed else None,
    )


def _asked_cache(store: WeightStore, settings: Settings, expert_bytes: int) -> float | None:
    """The bytes that experts must get, or None if they take what is left."""
    if settings.expert_cache is None:
        return None if store.can_stream else expert_bytes
    asked = min(settings.expert_cache * GB, expert_bytes)
    if asked < expert_bytes and not store.can_stream:
        raise InputError(
            f"{store.name} has no files to stream experts from: "
            f"expert_cache must be unset, or hold all {_size(expert_bytes)} of them"
        )
    return asked


def _context(config: Config, settings: Settings) -> int:
    limit = config.size("max_position_embeddings", settings.ctx or DEFAULT_CONTEXT)
    if settings.ctx is not None and settings.ctx > limit:
        raise InputError(f"ctx is {settings.ctx}, but {config.path} allows at most {limit}")
    return settings.ctx or min(limit, DEFAULT_CONTEXT)


def _size(size: float) -> str:
    return f"{size / GB:,.1f} GB" if size >= GB else f"{size / 1e6:,.1f} MB"
