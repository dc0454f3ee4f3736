"""What a model needs, found by building it on memory that is only counted."""

from collections import Counter

from colibri_py.engine.forward import ForwardPass, PassKind
from colibri_py.errors import CheckpointError, InputError
from colibri_py.models.families import family_of
from colibri_py.runtime.backend import TILE_ROWS, Memory
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.state import State
from colibri_py.streaming.resident import resident_size
from colibri_py.streaming.trunk import padded
from colibri_py.weights.builder import Room, Weights
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertGroup, slot_size
from colibri_py.weights.loading import Loading
from colibri_py.weights.store import WeightStore


class Footprint:
    """Sizes in bytes, at given bits and context.

    Attributes:
        trunk_bytes: All weights but the routed experts.
        layer_bytes: By layer, the part of the trunk that can be left on disk.
        state_bytes: A sequence's state at the full context, and a decode step's scratch.
        fixed_bytes: The trunk and the state.
    """

    def __init__(self, config: Config, store: WeightStore, bits: int, context: int) -> None:
        self.bits = bits
        self.sources: list[ExpertGroup] = []
        self.layer_bytes: Counter[int] = Counter()
        self._memory = Memory()
        self._loading = Loading()
        weights = Weights(
            store, bits, self._memory, self._loading, self._count_experts, self._count_in_layer
        )
        try:
            self._network = family_of(config)(config, weights)
            self.trunk_bytes = self._memory.allocated_bytes
            self._state = State(self._memory, context)
            self.scratch_bytes(1)  # the first pass makes the state, and checks every operation
        except InputError as error:
            raise CheckpointError(f"{config.path} has sizes that cannot be run: {error}") from None
        self.fixed_bytes = self._memory.allocated_bytes
        self.state_bytes = self.fixed_bytes - self.trunk_bytes
        self.slot_bytes = max((slot_size(source.size) for source in self.sources), default=0)
        self.expert_bytes = sum(map(resident_size, self.sources))

    def scratch_bytes(self, rows: int, tile_rows: int = TILE_ROWS) -> int:
        self._memory.tile_rows = tile_rows
        before = self._memory.allocated_bytes
        ForwardPass(self._network, self._memory, self._state, PassKind(rows, 1))
        return self._memory.allocated_bytes - before

    def _count_in_layer(self, layer: int, size: int) -> Room:
        self.layer_bytes[layer] += padded(size)
        return Room(self._memory.buffer(padded(size)), 0, self._loading)

    def _count_experts(self, source: ExpertGroup) -> Experts:
        self.sources.append(source)
        return Experts(source.layout, self._memory.lasting_tensor(1, 2 * source.count), [], None)
