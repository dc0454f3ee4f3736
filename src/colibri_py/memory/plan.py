"""What is held where, and how much of it. `planner` decides that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from colibri_py._native import Format
from colibri_py.memory.budget import size_text
from colibri_py.memory.host_tier import HostTier
from colibri_py.runtime.backend import round_up
from colibri_py.streaming.trunk import buffer_sizes
from colibri_py.weights.layouts import AS_STORED

ContextBound = Literal["asked", "model", "budget"]

# Set aside from the start, so that short requests move no memory: state and rows of scratch.
FIRST_TOKENS = 1024
FIRST_ROWS = 256
HEAD_ROWS = 128  # the most in a pass through a prediction head
DRAFTING_REPLIES = 4  # that a head or a draft model is sure to have state for


def precision_text(bits: int, quantized_types: Sequence[str]) -> str:
    if not quantized_types:
        return f"{bits} bits"
    floats = "" if bits == AS_STORED else f" and floats at {bits} bits"
    return f"{' + '.join(quantized_types)} as stored{floats}"


class HeadPlan(NamedTuple):
    """What is set aside for a prediction head. The fields are as in `Plan`."""

    trunk_bytes: int
    expert_bytes: int
    slot_bytes: int
    cache_slots: int | None
    host: HostTier
    pages: int
    state_bytes: int
    scratch_bytes: int
    step_cost: float  # a guess at the time of a drafted token, in passes of the model

    @property
    def size(self) -> int:
        experts = self.cache_slots * self.slot_bytes if self.cache_slots else self.expert_bytes
        return self.trunk_bytes + experts + self.state_bytes + self.scratch_bytes


class DraftPlan(NamedTuple):
    own: "Plan"
    step_cost: float  # as in `HeadPlan`

    @property
    def size(self) -> int:
        return self.own.trunk_bytes + self.own.shared_bytes


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. State, scratch, snapshots and experts share what the trunk leaves."""

    bits: int
    bits_reason: str  # empty if the user chose them
    formats: frozenset[Format]  # in which weights are held
    cache_bits: int  # of a number in a page
    context: int
    context_bound: ContextBound
    context_reason: str  # why no larger one can be had, if the config does not show it
    chunk: int
    tile_rows: int
    trunk_bytes: int
    streamed_layer_bytes: dict[int, int]  # by layer, for those whose trunk is not resident
    trunk_buffers: int  # that those layers take turns in
    shared_bytes: int
    first_state_bytes: int
    state_bytes: int  # of a sequence that fills the context, with a chunk's rows in its windows
    first_scratch_bytes: int
    scratch_bytes: int  # of a whole chunk
    verified_row_bytes: int  # of scratch, for each row of a pass that checks drafts
    snapshot_bytes: int  # the most that they take; behind a card, of the host's memory
    expert_bytes: int  # of all routed experts
    slot_bytes: int
    cache_slots: int | None  # at the start; None if all experts are resident
    least_expert_bytes: int  # what a context may leave them
    most_expert_bytes: int
    host: HostTier
    host_if_streamed: HostTier  # should resident experts have to leave a card
    quantized_types: tuple[str, ...] = ()  # of a quantized model, of which `bits` says nothing
    experts_elsewhere: bool = False  # A cluster has them, so none of the sizes counts them.
    # These two have memory beside all of the above.
    head: HeadPlan | None = None
    draft: DraftPlan | None = None

    @property
    def first_tokens(self) -> int:
        return min(self.context, FIRST_TOKENS)

    @property
    def first_rows(self) -> int:
        return min(self.chunk, FIRST_ROWS)

    @property
    def first_bytes(self) -> int:
        return self.first_state_bytes + self.first_scratch_bytes

    @property
    def most_state_bytes(self) -> int:
        """Of all sequences together, so that a whole chunk can always run."""
        return self.shared_bytes - self.scratch_bytes - self.least_expert_bytes

    def rounded_context(self, tokens: int) -> int:
        """By up to a quarter, so that a few recordings serve all lengths and idle little."""
        step = 1 << max(tokens.bit_length() - 3, 0)
        return min(self.context, round_up(tokens, max(step, FIRST_TOKENS)))

    def scratch_for(self, rows: int) -> int:
        """About what so many rows need, and seldom less."""
        in_proportion = self.first_scratch_bytes * max(rows, FIRST_ROWS) // FIRST_ROWS
        if rows <= self.chunk:
            return min(in_proportion, self.scratch_bytes)
        return self.scratch_bytes * rows // self.chunk

    def streaming_through(self, cache_slots: int) -> Self:
        return replace(self, cache_slots=cache_slots, host=self.host_if_streamed)

    @property
    def streams_experts(self) -> bool:
        """Here, or on the machines of a cluster."""
        return self.cache_slots is not None or self.experts_elsewhere

    @property
    def streamed_layers(self) -> int:
        return len(self.streamed_layer_bytes)

    @property
    def streamed_trunk_bytes(self) -> int:
        """Fetched again for every token."""
        return sum(self.streamed_layer_bytes.values())

    @property
    def disk_trunk_bytes(self) -> int:
        return self.streamed_trunk_bytes - self.host.trunk_bytes

    @property
    def resident_trunk_bytes(self) -> int:
        return self.trunk_bytes - self.streamed_trunk_bytes

    @property
    def trunk_buffer_bytes(self) -> int:
        return sum(buffer_sizes([*self.streamed_layer_bytes.values()], self.trunk_buffers))

    @property
    def held_expert_bytes(self) -> int:
        return self.expert_bytes if self.cache_slots is None else self.cache_slots * self.slot_bytes

    @property
    def held_bytes(self) -> int:
        """The weights and caches of weights in memory."""
        return self.resident_trunk_bytes + self.trunk_buffer_bytes + self.held_expert_bytes

    def host_bytes(self, *, on_card: bool) -> int:
        """What the model takes of the host's memory before any context has grown."""
        if on_card:
            of_head = self.head.host.held_bytes if self.head else 0
            return self.host.held_bytes + self.snapshot_bytes + of_head
        return self.held_bytes + self.first_bytes + sum(self.drafter_bytes.values())

    @property
    def drafter_bytes(self) -> dict[str, int]:
        drafters = {"prediction head": self.head, "draft model": self.draft}
        return {name: drafter.size for name, drafter in drafters.items() if drafter}

    def placing(self, head: HeadPlan) -> Self:
        """One by which to place the head's weights."""
        return replace(
            self,
            streamed_layer_bytes={},
            expert_bytes=head.expert_bytes,
            slot_bytes=head.slot_bytes,
            cache_slots=head.cache_slots,
            host=head.host,
        )

    def describe(self) -> str:
        caches = ", 8-bit caches" if self.cache_bits == 8 else ""
        precision = precision_text(self.bits, self.quantized_types) + self.bits_reason
        drafters = "".join(f", {name} {size_text(n)}" for name, n in self.drafter_bytes.items())
        return f"{precision}{caches}, {self._trunk_text()}, {self._experts_text()}{drafters}"

    def _trunk_text(self) -> str:
        parts = []
        if count := len(self.host.layers):
            parts.append(f"{count} layers ({size_text(self.host.trunk_bytes)}) streamed from RAM")
        if count := self.streamed_layers - len(self.host.layers):
            parts.append(f"{count} layers ({size_text(self.disk_trunk_bytes)}) streamed from disk")
        trunk = f"trunk {size_text(self.trunk_bytes)}"
        return f"{trunk} with {' and '.join(parts)}" if parts else trunk

    def _experts_text(self) -> str:
        if not self.expert_bytes:
            return "experts on the cluster" if self.experts_elsewhere else "no experts"
        experts = f"experts ({size_text(self.expert_bytes)})"
        cache = f"a cache of {size_text(self.held_expert_bytes)}"
        if self.cache_slots is None:
            return f"all {experts} in memory"
        if self.host.cache_slots is None:
            return f"all {experts} in RAM, with {cache} on the card"
        if self.host.holds_experts:
            cache += f" on the card and one of {size_text(self.host.expert_bytes)} in RAM"
        return f"{experts} streamed from disk through {cache}"
