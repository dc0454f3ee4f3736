"""How a model is fitted into memory: the trunk first, then the prefill chunk and the experts."""

import math
from bisect import bisect_right
from functools import partial
from typing import NamedTuple

from colibri_py.errors import ComputeError, InputError
from colibri_py.memory.asked import Asked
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
from colibri_py.memory.plan import FIRST_ROWS, FIRST_TOKENS, ContextBound, Plan, precision_text
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import TILE_ROWS
from colibri_py.runtime.state_layout import PAGE_POSITIONS, pages_for
from colibri_py.streaming.trunk import buffer_sizes
from colibri_py.weights.config import Config
from colibri_py.weights.layouts import AS_STORED
from colibri_py.weights.source import Source
from colibri_py.weights.sources.folder import converted_bits, describe_conversion

ASSURED_CONTEXT = 8192  # without `ctx`, the trunk leaves room for this if the budget can hold it
DEFAULT_CHUNK = 4096
_CHUNK_SHARE = 0.5  # of what the trunk leaves, at most, for a prompt's intermediate results
# Of all memory, kept from a trunk that must stream anyway. One more resident layer saves a token
# 1% of its reads, while each prefill chunk reads the streamed layers and its experts again.
_SPARED_SHARE = 0.1
# Behind a small card each chunk crosses the bus with all its experts, so the card takes long chunks
# if it has room beside slots for the experts that are computed and those on their way.
_CARD_CHUNK = 2048
_CARD_SLOTS = 6
# Its trunk streams if that is the only way to the first of these. It then makes way for the second.
_LEAST_CARD_CHUNK = 128
_STREAMING_CARD_CHUNK = 512
_TILE_COST = 0.1  # what larger tiles may add to a chunk's scratch when memory is short
_SNAPSHOT_SHARE = 0.1
_SNAPSHOT_STATES = 8  # the most for snapshots, in states of the assured context
_GPU_TILE_ROWS = 2048  # a large GPU needs this many to fill its matrix units evenly


class _Trunk(NamedTuple):
    """One way to hold the trunk."""

    streamed: dict[int, int]
    buffers: int
    held_bytes: int  # the resident layers and the buffers


class _Experts(NamedTuple):
    """The bytes that experts may get of the backend's memory."""

    asked: int | None  # None if they take what is left
    least: int
    most: int
    asked_of_host: int | None


def make_plan(model: Architecture, source: Source, asked: Asked, budget: Budget) -> Plan:
    """`budget` is what `plannable_memory` gives. The plan never takes more."""
    limit, context_reason = context_limit(model, source.config, asked.ctx)
    needs, bits_reason = _choose_bits(model, source, asked, limit, budget)
    experts = _bounds_of_experts(source, asked, needs, budget)
    if min(experts.most, budget.own - needs.trunk_bytes) < needs.expert_bytes:
        needs.expect_streaming()
    trunk, assured = _fit_trunk(source, asked, needs, experts, budget, limit)
    _refuse_large_pieces(source, needs, trunk, budget)
    shared = budget.own - trunk.held_bytes

    spare = shared - needs.state.bytes_for(assured)
    chunk = min(asked.chunk or _choose_chunk(needs, limit, spare, experts, budget), limit)
    while not needs.results_fit(chunk):
        chunk //= 2
    first_state = needs.state.bytes_for(min(limit, FIRST_TOKENS), min(chunk, FIRST_ROWS))
    first_scratch = needs.scratch_bytes(min(chunk, FIRST_ROWS))
    for_experts = shared - first_state - first_scratch
    is_resident = min(experts.most, max(for_experts, 0)) >= needs.expert_bytes
    if is_resident and asked.chunk is None and chunk > FIRST_ROWS:
        # A larger chunk saves reads, so it is not worth making the experts stream.
        beside = int((shared - first_state - needs.expert_bytes) * _CHUNK_SHARE)
        chunk = max(FIRST_ROWS, _largest_chunk(needs, chunk, beside))
    tile_rows = TILE_ROWS
    if budget.on_gpu:
        spare -= needs.window_bytes(chunk)
        share = 0 if is_resident else int(spare * _SPARED_SHARE)
        share = max(share, int(needs.scratch_bytes(chunk) * (1 + _TILE_COST)))
        room = min(max(spare - experts.most, share), spare - _least_cache(needs, experts, budget))
        tile_rows = _largest_tile(needs, chunk, room)
    scratch = needs.scratch_bytes(chunk, tile_rows)

    context = _tokens_within(needs, shared - scratch - experts.least, chunk, limit) or limit
    bound: ContextBound = "asked" if asked.ctx else "model"
    if context < limit:
        bound, context_reason = "budget", "that is the most that the memory budget holds"

    snapshot_bytes = 0
    if asked.reuse:
        room = max(0, budget.host - sum(trunk.streamed.values())) if budget.host else for_experts
        longest = assured if budget.host else context  # Behind a card, all of it is set aside.
        snapshot_bytes = _snapshot_bytes(needs, longest, room, experts.asked)
    for_host = max(0, budget.host - snapshot_bytes)
    most_slots = max(1, min(experts.most, for_experts) // max(1, needs.slot_bytes))
    cache_slots = None if is_resident else most_slots
    host_with = partial(plan_host_tier, needs, trunk.streamed, experts.asked_of_host, for_host)
    return Plan(
        bits=needs.bits,
        bits_reason=bits_reason,
        quantized_types=tuple(source.config.quantized_types),
        formats=needs.layouts.formats,
        cache_bits=needs.state.bits,
        context=context,
        context_bound=bound,
        context_reason=context_reason,
        chunk=chunk,
        tile_rows=tile_rows,
        trunk_bytes=needs.trunk_bytes,
        streamed_layer_bytes=trunk.streamed,
        trunk_buffers=trunk.buffers,
        shared_bytes=shared,
        first_state_bytes=first_state,
        state_bytes=needs.state.bytes_for(context, chunk),
        first_scratch_bytes=first_scratch,
        scratch_bytes=scratch,
        verified_row_bytes=needs.verified_row_bytes(),
        snapshot_bytes=snapshot_bytes,
        expert_bytes=needs.expert_bytes,
        slot_bytes=needs.slot_bytes,
        cache_slots=cache_slots,
        least_expert_bytes=experts.least,
        most_expert_bytes=min(experts.most, for_experts),
        host=host_with(cache_slots),
        host_if_streamed=host_with(most_slots),
        experts_elsewhere=bool(model.manifest.elsewhere),
    )


def _bounds_of_experts(source: Source, asked: Asked, needs: Footprint, budget: Budget) -> _Experts:
    size = _asked_cache(source, asked, needs.expert_bytes)
    most = needs.expert_bytes
    if size is not None and size < most:
        most = max(1, size // needs.slot_bytes) * needs.slot_bytes
    if max(size or 0, needs.slot_bytes) <= budget.host:
        return _Experts(size, needs.slot_bytes, most, asked_of_host=size)
    return _Experts(size, needs.slot_bytes if size is None else most, most, asked_of_host=0)


def _fit_trunk(
    source: Source, asked: Asked, needs: Footprint, experts: _Experts, budget: Budget, limit: int
) -> tuple[_Trunk, int]:
    """The best way to hold the trunk, and the context that it leaves room for."""
    least_beside = experts.least + needs.chunk_bytes(min(asked.chunk or 1, limit))
    wanted = max(least_beside, int(budget.own * _SPARED_SHARE))
    enough = least_beside
    if budget.host:
        chunks = _LEAST_CARD_CHUNK, _STREAMING_CARD_CHUNK
        least, usual = (needs.chunk_bytes(min(asked.chunk or n, limit)) for n in chunks)
        enough = max(enough, least + experts.least)
        wanted = max(wanted, usual + _CARD_SLOTS * needs.slot_bytes)
    host_takes_trunk = sum(needs.layer_bytes.values()) + (experts.asked or 0) <= budget.host

    for context in (
        [limit] if asked.ctx else [min(limit, n) for n in (ASSURED_CONTEXT, FIRST_TOKENS)]
    ):
        room = budget.own - needs.state.bytes_for(context)
        trunk = _Trunk({}, 0, needs.trunk_bytes)
        if trunk.held_bytes + enough > room and (source.can_stream_trunk or host_takes_trunk):
            trunk = _streamed_trunk(needs, room - wanted)
        if (lacking := trunk.held_bytes + least_beside - room) <= 0:
            return trunk, context
    raise _too_little(source, asked, needs.bits, budget.own + lacking, budget)


def _refuse_large_pieces(source: Source, needs: Footprint, trunk: _Trunk, budget: Budget) -> None:
    """Each of these lies in one buffer. Caches and pools are cut into slabs that fit."""
    matrices = needs.layouts.matrices.values()
    pieces = {
        "a matrix": max((held.size for held in matrices), default=0),
        "an expert": needs.slot_bytes,
        "a streamed layer": max(trunk.streamed.values(), default=0),
    }
    for piece, size in pieces.items():
        if size > budget.largest_buffer:
            precision = precision_text(needs.bits, source.config.quantized_types)
            raise ComputeError(
                f"{source.name} has {piece} of {size_text(size)} at {precision}, but this GPU "
                f"allocates at most {size_text(budget.largest_buffer)} at once: "
                "take fewer bits, or another backend"
            )


def _tokens_within(needs: Footprint, room: int, chunk: int, limit: int) -> int:
    lengths = range(PAGE_POSITIONS, (pages_for(limit) + 1) * PAGE_POSITIONS, PAGE_POSITIONS)
    pages = bisect_right(lengths, room, key=lambda tokens: needs.state.bytes_for(tokens, chunk))
    return min(limit, pages * PAGE_POSITIONS)


def _choose_bits(
    model: Architecture, source: Source, asked: Asked, context: int, budget: Budget
) -> tuple[Footprint, str]:
    footprint = partial(
        Footprint,
        model,
        source,
        context=context,
        page_bits=asked.page_bits,
        on_gpu=budget.on_gpu,
        largest_buffer=budget.largest_buffer,
    )
    if bits := converted_bits(source.config, asked.bits):
        return footprint(bits), describe_conversion(source.config)
    if source.config.quantized_types:
        return footprint(asked.bits or AS_STORED), ""
    needs = footprint(asked.bits or 8)
    if asked.bits is not None:
        return needs, ""
    least_experts = needs.slot_bytes if source.can_stream or asked.vram else needs.expert_bytes
    if needs.trunk_bytes + least_experts <= nominal_memory(asked):
        return needs, " (the default)"
    return footprint(4), " (8 would not fit in memory)"


def _streamed_trunk(needs: Footprint, room: int) -> _Trunk:
    """The most resident layers that fit in `room`, or else the least memory of all.

    With two buffers, a layer is fetched while the one before it runs. One is the last resort.
    """
    layers = sorted(needs.layer_bytes.items())

    def choice(resident: int, buffers: int) -> _Trunk:
        streamed = dict(layers[resident:])
        sizes = [*streamed.values()]
        saved = sum(sizes) - sum(buffer_sizes(sizes, buffers))
        return _Trunk(streamed, buffers, needs.trunk_bytes - saved)

    choices = [*(choice(resident, 2) for resident in reversed(range(len(layers)))), choice(0, 1)]
    return next((choice for choice in choices if choice.held_bytes <= room), choices[-1])


def _snapshot_bytes(needs: Footprint, context: int, room: int, asked_cache: int | None) -> int:
    """What the experts leave of `room`, or a share of it if they would take it all."""
    left_over = room - max(
        needs.slot_bytes, needs.expert_bytes if asked_cache is None else asked_cache
    )
    if left_over < 0 and asked_cache is None:
        left_over = int((room - needs.slot_bytes) * _SNAPSHOT_SHARE)
    several = _SNAPSHOT_STATES * needs.state.bytes_for(min(context, ASSURED_CONTEXT))
    return max(0, min(left_over, max(several, needs.state.bytes_for(context))))


def _least_cache(needs: Footprint, experts: _Experts, budget: Budget) -> int:
    """That a long prompt leaves."""
    return max(experts.least, _CARD_SLOTS * needs.slot_bytes if budget.host else 0)


def _choose_chunk(
    needs: Footprint, context: int, spare: int, experts: _Experts, budget: Budget
) -> int:
    share = int((spare - experts.least) * _CHUNK_SHARE)
    chunk = _largest_chunk(needs, min(DEFAULT_CHUNK, context), share)
    if budget.host:
        room = spare - _least_cache(needs, experts, budget)
        chunk = max(chunk, _largest_chunk(needs, min(_CARD_CHUNK, context), room))
    return chunk


def _largest_chunk(needs: Footprint, chunk: int, room: int) -> int:
    while chunk > 1 and needs.chunk_bytes(chunk) > room:
        chunk //= 2
    return chunk


def _largest_tile(needs: Footprint, chunk: int, room: int) -> int:
    rows = _GPU_TILE_ROWS
    while rows > TILE_ROWS and (
        needs.scratch_bytes(chunk, rows) > room or not needs.results_fit(chunk, rows)
    ):
        rows //= 2
    return rows


def _too_little(
    source: Source, asked: Asked, bits: int, least: int, budget: Budget
) -> ComputeError:
    precision = precision_text(bits, source.config.quantized_types)
    least, free = least + budget.drafting, budget.own + budget.drafting
    draft = f" and a draft model of {size_text(budget.drafting)}" if budget.drafting else ""
    message = (
        f"{source.name} needs {size_text(least)} of memory at {precision} with this context, "
        f"chunk and expert cache{draft}, but only {size_text(free)} are free"
    )
    claims = pending_claims()
    fits_ram = asked.ram is None or least + process_overhead(asked) <= asked.ram * GB
    if (claimed := sum(claims.values())) and fits_ram and not budget.host:
        processes = ", ".join(map(str, sorted(claims)))
        message += (
            f", as other models that colibri has loaded (process {processes}) will take "
            f"{size_text(claimed)} more: close one, or give each its share with --ram"
        )
        if asked.vram is None:
            return ComputeError(message)
    if asked.vram is not None and (vram := least_vram(least) / GB) > asked.vram:
        advice = f"the least is --vram {math.ceil(vram * 100) / 100:g}"
        return ComputeError(f"{message} within --vram {asked.vram:g}; {advice}")
    if asked.ram is None or budget.host:
        return ComputeError(message)
    # One step more than rounding up, since the process is not the same size at every start.
    ram = math.ceil((least + process_overhead(asked)) / GB * 100 + 1) / 100
    return ComputeError(f"{message} within --ram {asked.ram:g}; the least is --ram {ram:g}")


def _asked_cache(source: Source, asked: Asked, expert_bytes: int) -> int | None:
    """The bytes that experts must get, or None if they take what is left."""
    if asked.expert_cache is None:
        return None if source.can_stream else expert_bytes
    size = int(min(asked.expert_cache * GB, expert_bytes))
    if size < expert_bytes and not source.can_stream:
        raise InputError(
            f"{source.name} has no files to stream experts from: "
            f"expert_cache must be unset, or hold all {size_text(expert_bytes)} of them"
        )
    return size


def context_limit(model: Architecture, config: Config, ctx: int | None) -> tuple[int, str]:
    """The context if memory allows, with the reason if a missing indexer is what limits it."""
    limit = model.context_limit or ctx or ASSURED_CONTEXT
    dense = model.network.dense_limit
    if dense is not None and dense <= min(limit, ctx or limit):
        reason = (
            "the model's files lack the indexer's weights, "
            f"without which its attention is right only up to {dense} tokens"
        )
        if ctx is not None and ctx > dense:
            raise InputError(f"ctx is {ctx}, but {reason}")
        return dense, reason
    if ctx is not None and ctx > limit:
        raise InputError(f"ctx is {ctx}, but {config.path} allows at most {limit}")
    return ctx or limit, ""
