"""How a model is fitted into memory: the trunk first, then the prefill chunk and the experts."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.store import WeightStore, converted_bits, describe_conversion
from colibri_py.engine.budget import GB, process_overhead, size_text
from colibri_py.engine.footprint import Footprint
from colibri_py.engine.trunk import buffer_sizes
from colibri_py.errors import ComputeError, InputError
from colibri_py.settings import Settings

DEFAULT_CONTEXT = 8192
DEFAULT_CHUNK = 4096
_CHUNK_SHARE = 0.5  # of what the trunk leaves, at most, for a prompt's intermediate results
# Of all memory, kept from a trunk that must stream anyway. One more resident layer saves a token
# 1% of its reads, while each prefill chunk reads the streamed layers and its experts again.
_SPARED_SHARE = 0.1


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes."""

    bits: int
    bits_reason: str  # empty if the user chose them
    context: int
    chunk: int
    trunk_bytes: int
    streamed_layer_bytes: dict[int, int]  # by layer, for those whose trunk stays on disk
    state_bytes: int
    scratch_bytes: int  # of a whole chunk
    expert_bytes: int  # of all routed experts
    slot_bytes: int
    cache_slots: int | None  # None if all experts are resident

    @property
    def streamed_layers(self) -> int:
        return len(self.streamed_layer_bytes)

    @property
    def streamed_trunk_bytes(self) -> int:
        """Read again for every token."""
        return sum(self.streamed_layer_bytes.values())

    @property
    def resident_trunk_bytes(self) -> int:
        return self.trunk_bytes - self.streamed_trunk_bytes

    @property
    def trunk_buffer_bytes(self) -> int:
        return sum(buffer_sizes([*self.streamed_layer_bytes.values()]))

    @property
    def held_expert_bytes(self) -> int:
        return self.expert_bytes if self.cache_slots is None else self.cache_slots * self.slot_bytes

    @property
    def held_bytes(self) -> int:
        """The weights and caches of weights in memory."""
        return self.resident_trunk_bytes + self.trunk_buffer_bytes + self.held_expert_bytes

    def describe(self) -> str:
        trunk = f"trunk {size_text(self.trunk_bytes)}"
        if self.streamed_layers:
            streamed = size_text(self.streamed_trunk_bytes)
            trunk += f" with {self.streamed_layers} layers ({streamed}) streamed from disk"
        experts = f"all experts ({size_text(self.expert_bytes)}) in memory"
        if self.cache_slots is not None:
            experts = (
                f"experts ({size_text(self.expert_bytes)}) streamed from disk "
                f"through a cache of {size_text(self.held_expert_bytes)}"
            )
        return f"{self.bits} bits{self.bits_reason}, {trunk}, {experts}"


class _Trunk(NamedTuple):
    """One way to hold the trunk."""

    streamed: dict[int, int]
    fixed_bytes: int  # what stays in memory: resident layers, buffers and the state


def make_plan(config: Config, store: WeightStore, settings: Settings, available: int) -> Plan:
    """`available` is what `plannable_memory` gives. The plan never takes more."""
    context = _context(config, settings)
    needs, bits_reason = _choose_bits(config, store, settings, context, available)
    asked_cache = _asked_cache(store, settings, needs.expert_bytes)
    least_cache = max(asked_cache or 0, needs.slot_bytes)
    least_scratch = needs.scratch_bytes(min(settings.chunk or 1, context))

    trunk = _choose_trunk(needs, store.can_stream_trunk, available, least_cache + least_scratch)
    least = trunk.fixed_bytes + least_cache + least_scratch
    if least > available:
        raise _too_little(store, settings, needs.bits, least, available)

    spare = available - trunk.fixed_bytes
    chunk = min(settings.chunk or DEFAULT_CHUNK, context)
    scratch = needs.scratch_bytes(chunk)
    while settings.chunk is None and chunk > 1 and scratch > (spare - least_cache) * _CHUNK_SHARE:
        chunk //= 2
        scratch = needs.scratch_bytes(chunk)

    cache_bytes = spare - scratch if asked_cache is None else asked_cache
    streamed = cache_bytes < needs.expert_bytes
    return Plan(
        bits=needs.bits,
        bits_reason=bits_reason,
        context=context,
        chunk=chunk,
        trunk_bytes=needs.trunk_bytes,
        streamed_layer_bytes=trunk.streamed,
        state_bytes=needs.state_bytes,
        scratch_bytes=scratch,
        expert_bytes=needs.expert_bytes,
        slot_bytes=needs.slot_bytes,
        cache_slots=max(1, cache_bytes // needs.slot_bytes) if streamed else None,
    )


def _choose_bits(
    config: Config, store: WeightStore, settings: Settings, context: int, available: int
) -> tuple[Footprint, str]:
    if bits := converted_bits(config, settings.bits):
        return Footprint(config, store, bits, context), describe_conversion(config)
    needs = Footprint(config, store, settings.bits or 8, context)
    if settings.bits is not None:
        return needs, ""
    least_experts = needs.slot_bytes if store.can_stream else needs.expert_bytes
    if needs.fixed_bytes + least_experts + needs.scratch_bytes(1) <= available:
        return needs, " (the default)"
    return Footprint(config, store, 4, context), " (8 would not fit in memory)"


def _choose_trunk(needs: Footprint, can_stream: bool, available: int, others: int) -> _Trunk:
    """The most resident layers that leave room for `others`, or else the least memory of all."""
    whole = _Trunk({}, needs.fixed_bytes)
    if not can_stream or whole.fixed_bytes + others <= available:
        return whole
    layers = sorted(needs.layer_bytes.items())
    choices = [whole]
    for resident in reversed(range(len(layers))):
        streamed = dict(layers[resident:])
        sizes = [*streamed.values()]
        choices.append(_Trunk(streamed, needs.fixed_bytes - sum(sizes) + sum(buffer_sizes(sizes))))
    room = available - max(others, available * _SPARED_SHARE)
    smallest = min(choices, key=lambda choice: choice.fixed_bytes)
    return next((choice for choice in choices if choice.fixed_bytes <= room), smallest)


def _too_little(
    store: WeightStore, settings: Settings, bits: int, least: int, available: int
) -> ComputeError:
    message = (
        f"{store.name} needs {size_text(least)} of memory at {bits} bits with this context, "
        f"chunk and expert cache, but only {size_text(available)} are free"
    )
    if settings.ram is None:
        return ComputeError(message)
    # One step more than rounding up, since the process is not the same size at every start.
    ram = math.ceil((least + process_overhead(settings)) / GB * 100 + 1) / 100
    return ComputeError(f"{message} within --ram {settings.ram:g}; the least is --ram {ram:g}")


def _asked_cache(store: WeightStore, settings: Settings, expert_bytes: int) -> int | None:
    """The bytes that experts must get, or None if they take what is left."""
    if settings.expert_cache is None:
        return None if store.can_stream else expert_bytes
    asked = int(min(settings.expert_cache * GB, expert_bytes))
    if asked < expert_bytes and not store.can_stream:
        raise InputError(
            f"{store.name} has no files to stream experts from: "
            f"expert_cache must be unset, or hold all {size_text(expert_bytes)} of them"
        )
    return asked


def _context(config: Config, settings: Settings) -> int:
    limit = config.size("max_position_embeddings", settings.ctx or DEFAULT_CONTEXT)
    if settings.ctx is not None and settings.ctx > limit:
        raise InputError(f"ctx is {settings.ctx}, but {config.path} allows at most {limit}")
    return settings.ctx or min(limit, DEFAULT_CONTEXT)
