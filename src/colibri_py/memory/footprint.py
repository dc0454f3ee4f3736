"""What a model needs, found by laying it out and recording it on memory that is only counted."""

from collections import Counter

from colibri_py._native import Matrix
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import TILE_ROWS, Memory
from colibri_py.runtime.graph import Graph, Placed
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.state import State
from colibri_py.streaming.resident import resident_size
from colibri_py.streaming.trunk import padded
from colibri_py.weights.experts import ExpertGroup, slot_size
from colibri_py.weights.layouts import Held, blaming, lay_out
from colibri_py.weights.source import Source
from colibri_py.weights.trunk import placed_matrix


class Footprint:
    """Sizes in bytes, at given bits and context.

    Attributes:
        trunk_bytes: All weights but the routed experts.
        layer_bytes: By layer, the part of the trunk that can be left on disk.
        state_bytes: A sequence's state at the full context, and a decode step's scratch.
        fixed_bytes: The trunk and the state.
    """

    def __init__(self, model: Architecture, source: Source, bits: int, context: int) -> None:
        self.bits = bits
        self.layouts = layouts = lay_out(model.manifest, source, bits)
        self.layer_bytes: Counter[int] = Counter()
        self._network = model.network
        self._memory = memory = Memory()
        self._weights: Placed = {
            **{entry: self._count_matrix(held) for entry, held in layouts.matrices.items()},
            **{e: memory.lasting_tensor(e.rows, e.cols) for e in model.manifest.tensors()},
            **{entry: self._count_experts(group) for entry, group in layouts.experts.items()},
        }
        self.trunk_bytes = memory.allocated_bytes
        self._state = State(memory, context)
        with blaming(source.config):
            self.scratch_bytes(1)  # the first pass makes the state, and checks every operation
        groups = layouts.experts.values()
        self.fixed_bytes = self._memory.allocated_bytes
        self.state_bytes = self.fixed_bytes - self.trunk_bytes
        self.slot_bytes = max((slot_size(group.size) for group in groups), default=0)
        self.expert_bytes = sum(map(resident_size, groups))

    def scratch_bytes(self, rows: int, tile_rows: int = TILE_ROWS) -> int:
        self._memory.tile_rows = tile_rows
        before = self._memory.allocated_bytes
        inputs = self._memory.tensor(1 + rows, 1)  # the position, then the ids
        start, ids = inputs.row_range(0, 1), inputs.row_range(1, rows)
        phase = Phase.DECODE if rows == 1 else Phase.PREFILL
        g = Graph(self._memory, start, weights=self._weights, state=self._state, phase=phase)
        self._network.forward(g, ids)
        return self._memory.allocated_bytes - before

    def _count_matrix(self, held: Held) -> Matrix:
        size = held.layout.end
        if held.streams_with is None:
            return placed_matrix(held.layout, *self._memory.lasting(size))
        self.layer_bytes[held.streams_with] += padded(size)
        return placed_matrix(held.layout, self._memory.buffer(padded(size)), 0)

    def _count_experts(self, group: ExpertGroup) -> Experts:
        return Experts(group.layout, self._memory.lasting_tensor(1, 2 * group.count), [], None)
