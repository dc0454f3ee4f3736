"""How a model is fitted into memory: the trunk first, then the prefill chunk and the experts."""

import math
from typing import NamedTuple

from colibri_py.errors import ComputeError, InputError
from colibri_py.memory.budget import (
    GB,
    Budget,
    least_vram,
    nominal_memory,
    process_overhead,
    size_text,
)
from colibri_py.memory.claims import pending_claims
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.host_tier import plan_host_tier
from colibri_py.memory.plan import Plan
from colibri_py.models.families import Architecture
from colibri_py.options import Settings
from colibri_py.runtime.backend import TILE_ROWS
from colibri_py.streaming.trunk import buffer_sizes
from colibri_py.weights.config import Config
from colibri_py.weights.source import Source
from colibri_py.weights.sources.folder import converted_bits, describe_conversion

DEFAULT_CONTEXT = 8192
DEFAULT_CHUNK = 4096
_CHUNK_SHARE = 0.5  # of what the trunk leaves, at most, for a prompt's intermediate results
# Of all memory, kept from a trunk that must stream anyway. One more resident layer saves a token
# 1% of its reads, while each prefill chunk reads the streamed layers and its experts again.
_SPARED_SHARE = 0.1
# What a small card keeps for long prompts if it can, since each chunk crosses the bus with all its
# experts: rows in a chunk, and slots for the experts that are computed and those on their way.
_CARD_CHUNK = 512
_CARD_SLOTS = 8
_SNAPSHOT_SHARE = 0.1
_SNAPSHOT_STATES = 8  # the most for snapshots, in states at the full context
_GPU_TILE_ROWS = 2048  # a large GPU needs this many to fill its matrix units evenly


class _Trunk(NamedTuple):
    """One way to hold the trunk."""

    streamed: dict[int, int]
    buffers: int
    fixed_bytes: int  # what stays in memory: resident layers, buffers and the state


def make_plan(model: Architecture, source: Source, settings: Settings, budget: Budget) -> Plan:
    """`budget` is what `plannable_memory` gives. The plan never takes more."""
    context, context_reason = choose_context(model, source.config, settings.ctx)
    available = budget.own
    needs, bits_reason = _choose_bits(model, source, settings, context)
    asked_cache = _asked_cache(source, settings, needs.expert_bytes)
    host_takes_cache = max(asked_cache or 0, needs.slot_bytes) <= budget.host
    least_cache = max(0 if host_takes_cache else asked_cache or 0, needs.slot_bytes)
    least_scratch = needs.scratch_bytes(min(settings.chunk or 1, context))

    wanted = least_cache + least_scratch
    if budget.host:
        card_scratch = needs.scratch_bytes(min(settings.chunk or _CARD_CHUNK, context))
        wanted = max(wanted, card_scratch + _CARD_SLOTS * needs.slot_bytes)

    host_takes_trunk = sum(needs.layer_bytes.values()) + (asked_cache or 0) <= budget.host
    trunk = _Trunk({}, 0, needs.fixed_bytes)
    fits = trunk.fixed_bytes + least_cache + least_scratch <= available
    if not fits and (source.can_stream_trunk or host_takes_trunk):
        trunk = _streamed_trunk(needs, available - max(wanted, int(available * _SPARED_SHARE)))
    least = trunk.fixed_bytes + least_cache + least_scratch
    if least > available:
        raise _too_little(source, settings, needs.bits, least, budget)

    spare = available - trunk.fixed_bytes
    if settings.chunk is None:
        chunk = _choose_chunk(needs, context, spare, least_cache, on_card=bool(budget.host))
    else:
        chunk = min(settings.chunk, context)
    tile_rows = TILE_ROWS
    if budget.on_gpu:
        left_over = spare - (needs.expert_bytes if asked_cache is None else asked_cache)
        room = min(max(left_over, int(spare * _SPARED_SHARE)), spare - least_cache)
        tile_rows = _largest_tile(needs, chunk, room)
    scratch = needs.scratch_bytes(chunk, tile_rows)

    for_experts, for_host = spare - scratch, budget.host
    snapshot_bytes = 0
    if settings.reuse and budget.host:
        beyond_trunk = max(0, budget.host - sum(trunk.streamed.values()))
        snapshot_bytes = _snapshot_bytes(needs, beyond_trunk, asked_cache)
        for_host -= snapshot_bytes
    elif settings.reuse:
        snapshot_bytes = _snapshot_bytes(needs, for_experts, asked_cache)
        for_experts -= snapshot_bytes
    cache_bytes = for_experts if asked_cache is None else min(asked_cache, for_experts)
    streamed = cache_bytes < needs.expert_bytes
    cache_slots = max(1, cache_bytes // needs.slot_bytes) if streamed else None
    asked_of_host = asked_cache if host_takes_cache else 0
    return Plan(
        bits=needs.bits,
        bits_reason=bits_reason,
        context=context,
        context_reason=context_reason,
        chunk=chunk,
        tile_rows=tile_rows,
        trunk_bytes=needs.trunk_bytes,
        streamed_layer_bytes=trunk.streamed,
        trunk_buffers=trunk.buffers,
        state_bytes=needs.state_bytes,
        scratch_bytes=scratch,
        snapshot_bytes=snapshot_bytes,
        expert_bytes=needs.expert_bytes,
        slot_bytes=needs.slot_bytes,
        cache_slots=cache_slots,
        host=plan_host_tier(needs, trunk.streamed, cache_slots, asked_of_host, for_host),
    )


def _choose_bits(
    model: Architecture, source: Source, settings: Settings, context: int
) -> tuple[Footprint, str]:
    if bits := converted_bits(source.config, settings.bits):
        return Footprint(model, source, bits, context), describe_conversion(source.config)
    needs = Footprint(model, source, settings.bits or 8, context)
    if settings.bits is not None:
        return needs, ""
    least_experts = needs.slot_bytes if source.can_stream or settings.vram else needs.expert_bytes
    if needs.trunk_bytes + least_experts <= nominal_memory(settings):
        return needs, " (the default)"
    return Footprint(model, source, 4, context), " (8 would not fit in memory)"


def _streamed_trunk(needs: Footprint, room: int) -> _Trunk:
    """The most resident layers that fit in `room`, or else the least memory of all.

    With two buffers, a layer is fetched while the one before it runs. One is the last resort.
    """
    layers = sorted(needs.layer_bytes.items())

    def choice(resident: int, buffers: int) -> _Trunk:
        streamed = dict(layers[resident:])
        sizes = [*streamed.values()]
        saved = sum(sizes) - sum(buffer_sizes(sizes, buffers))
        return _Trunk(streamed, buffers, needs.fixed_bytes - saved)

    choices = [*(choice(resident, 2) for resident in reversed(range(len(layers)))), choice(0, 1)]
    return next((choice for choice in choices if choice.fixed_bytes <= room), choices[-1])


def _snapshot_bytes(needs: Footprint, room: int, asked_cache: int | None) -> int:
    """What the experts leave of `room`, or a share of it if they would take it all."""
    left_over = room - max(
        needs.slot_bytes, needs.expert_bytes if asked_cache is None else asked_cache
    )
    if left_over < 0 and asked_cache is None:
        left_over = int((room - needs.slot_bytes) * _SNAPSHOT_SHARE)
    return max(0, min(left_over, _SNAPSHOT_STATES * needs.state_bytes))


def _choose_chunk(
    needs: Footprint, context: int, spare: int, least_cache: int, *, on_card: bool
) -> int:
    share = int((spare - least_cache) * _CHUNK_SHARE)
    chunk = _largest_chunk(needs, min(DEFAULT_CHUNK, context), share)
    if on_card:
        room = spare - max(least_cache, _CARD_SLOTS * needs.slot_bytes)
        chunk = max(chunk, _largest_chunk(needs, min(_CARD_CHUNK, context), room))
    return chunk


def _largest_chunk(needs: Footprint, chunk: int, room: int) -> int:
    while chunk > 1 and needs.scratch_bytes(chunk) > room:
        chunk //= 2
    return chunk


def _largest_tile(needs: Footprint, chunk: int, room: int) -> int:
    rows = _GPU_TILE_ROWS
    while rows > TILE_ROWS and needs.scratch_bytes(chunk, rows) > room:
        rows //= 2
    return rows


def _too_little(
    source: Source, settings: Settings, bits: int, least: int, budget: Budget
) -> ComputeError:
    message = (
        f"{source.name} needs {size_text(least)} of memory at {bits} bits with this context, "
        f"chunk and expert cache, but only {size_text(budget.own)} are free"
    )
    claims = pending_claims()
    fits_ram = settings.ram is None or least + process_overhead(settings) <= settings.ram * GB
    if (claimed := sum(claims.values())) and fits_ram and not budget.host:
        processes = ", ".join(map(str, sorted(claims)))
        message += (
            f", as other models that colibri has loaded (process {processes}) will take "
            f"{size_text(claimed)} more: close one, or give each its share with --ram"
        )
        if settings.vram is None:
            return ComputeError(message)
    if settings.vram is not None and (vram := least_vram(least) / GB) > settings.vram:
        advice = f"the least is --vram {math.ceil(vram * 100) / 100:g}"
        return ComputeError(f"{message} within --vram {settings.vram:g}; {advice}")
    if settings.ram is None or budget.host:
        return ComputeError(message)
    # One step more than rounding up, since the process is not the same size at every start.
    ram = math.ceil((least + process_overhead(settings)) / GB * 100 + 1) / 100
    return ComputeError(f"{message} within --ram {settings.ram:g}; the least is --ram {ram:g}")


def _asked_cache(source: Source, settings: Settings, expert_bytes: int) -> int | None:
    """The bytes that experts must get, or None if they take what is left."""
    if settings.expert_cache is None:
        return None if source.can_stream else expert_bytes
    asked = int(min(settings.expert_cache * GB, expert_bytes))
    if asked < expert_bytes and not source.can_stream:
        raise InputError(
            f"{source.name} has no files to stream experts from: "
            f"expert_cache must be unset, or hold all {size_text(expert_bytes)} of them"
        )
    return asked


def choose_context(model: Architecture, config: Config, asked: int | None) -> tuple[int, str]:
    """The context, and the reason for it if it is all that a model without its indexer allows."""
    limit = model.context_limit or asked or DEFAULT_CONTEXT
    dense = model.network.dense_limit
    if dense is not None and dense <= min(limit, asked or DEFAULT_CONTEXT):
        reason = (
            "the model's files lack the indexer's weights, "
            f"without which its attention is right only up to {dense} tokens"
        )
        if asked is not None and asked > dense:
            raise InputError(f"ctx is {asked}, but {reason}")
        return dense, reason
    if asked is not None and asked > limit:
        raise InputError(f"ctx is {asked}, but {config.path} allows at most {limit}")
    return asked or min(limit, DEFAULT_CONTEXT), ""
