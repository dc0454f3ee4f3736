"""What a model needs, found by laying it out and recording it on memory that is only counted."""

import sys
from collections import Counter
from typing import NamedTuple

from colibri_py._native import Matrix
from colibri_py.errors import InputError
from colibri_py.models.families import Architecture
from colibri_py.runtime.backend import TILE_ROWS, CountedGpu, Memory
from colibri_py.runtime.draws import MOST_TOKENS
from colibri_py.runtime.forward import ForwardPass, PlacedNetwork
from colibri_py.runtime.graph import Placed
from colibri_py.runtime.moe_block import Experts
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.shape import Shape
from colibri_py.runtime.stack import Stack
from colibri_py.runtime.state_layout import StateLayout, StateMemory
from colibri_py.runtime.tensor import ELEMENT_BYTES
from colibri_py.streaming.resident import resident_size
from colibri_py.streaming.trunk import padded
from colibri_py.weights.experts import ExpertGroup, slot_size
from colibri_py.weights.layouts import Held, blaming, lay_out
from colibri_py.weights.source import Source
from colibri_py.weights.trunk import placed_matrix

_VERIFIED_ROWS = 8  # that are counted, to stand for any number


class _Scratch(NamedTuple):
    held: int = 0
    largest: int = 0  # of its buffers


class _NoSupply:
    """For a pass that never runs."""

    def request(self, *arguments: object) -> None: ...

    def deliver(self, *arguments: object) -> None: ...


class Footprint:
    """Sizes in bytes, at given bits. Making one checks every operation of a pass over `context`.

    Attributes:
        trunk_bytes: All weights but the routed experts.
        layer_bytes: By layer, the part of the trunk that can be left on disk.
    """

    def __init__(
        self,
        model: Architecture,
        source: Source,
        bits: int,
        context: int,
        *,
        page_bits: int = 16,
        on_gpu: bool = False,
        largest_buffer: int = sys.maxsize,
    ) -> None:
        self.bits = bits
        self.layouts = layouts = lay_out(model.manifest, source, bits)
        self.state = StateLayout(model.manifest.caches, model.manifest.recurrents, bits=page_bits)
        self.layer_bytes: Counter[int] = Counter()
        self._context = context
        self._largest_buffer = largest_buffer
        self._memory = memory = CountedGpu(exact=page_bits == 32) if on_gpu else Memory()
        weights: Placed = {
            **{entry: self._count_matrix(held) for entry, held in layouts.matrices.items()},
            **{e: memory.lasting_tensor(e.rows, e.cols) for e in model.manifest.tensors()},
            **{entry: self._count_experts(group) for entry, group in layouts.experts.items()},
            **dict(model.manifest.elsewhere.items()),
        }
        self.trunk_bytes = memory.allocated_bytes
        slabs = [memory.buffer(self.state.bytes_for(1))]
        state = StateMemory(
            self.state, dict.fromkeys(self.state.page_sizes, slabs), slabs, memory.tensor(1, 1)
        )
        self._network = PlacedNetwork(
            model.network.forward, weights, state, {}, layouts.widest_block_row
        )
        self._prefills: dict[tuple[int, int], _Scratch] = {}
        self._on_gpu = on_gpu
        self._logits_bytes = ELEMENT_BYTES * model.vocab_size
        self._can_draw = model.vocab_size <= MOST_TOKENS
        self._rounds_on_gpu = on_gpu and page_bits < 32
        try:
            self._decode_bytes = self._count_pass(Phase.DECODE, 1, TILE_ROWS).held
        except InputError:  # The config is at fault only if the CPU refuses it too.
            with blaming(source.config):
                plain = Memory()
                ForwardPass(
                    self._network, plain, Scratch(plain), Shape(Phase.DECODE, (1,), 1, context)
                )
            raise
        groups = layouts.experts.values()
        self.slot_bytes = max((slot_size(group.size) for group in groups), default=0)
        self.expert_bytes = sum(map(resident_size, groups))

    def expect_streaming(self) -> None:
        """Count the scratch of streamed experts from now on. On a GPU it is not the same."""
        if self._on_gpu:
            weights = {
                entry: each._replace(supply=_NoSupply()) if isinstance(each, Experts) else each
                for entry, each in self._network.weights.items()
            }
            self._network = self._network._replace(weights=weights)
            self._prefills.clear()
            self._decode_bytes = self._count_pass(Phase.DECODE, 1, TILE_ROWS).held

    def scratch_bytes(self, rows: int, tile_rows: int = TILE_ROWS) -> int:
        """For a chunk of a prompt, and for a step of decoding beside it."""
        return self._prefill(rows, tile_rows).held + self._decode_bytes

    def verified_row_bytes(self) -> int:
        """Twice a row's scratch, to hold shorter passes too, and the host's copy of its logits."""
        rows = min(_VERIFIED_ROWS, self._context)
        shape = Shape(Phase.VERIFY, (rows,), rows, self._context)
        return 2 * self._count_shape(shape).held // rows + self._logits_bytes

    def results_fit(self, rows: int, tile_rows: int = TILE_ROWS) -> bool:
        """Whether the backend can allocate each intermediate result of such a chunk."""
        is_unlimited = self._largest_buffer == sys.maxsize
        return is_unlimited or self._prefill(rows, tile_rows).largest <= self._largest_buffer

    def window_bytes(self, rows: int) -> int:
        """What a chunk adds to the state, since windows keep its pages until it is through."""
        return self.state.bytes_for(self._context, rows) - self.state.bytes_for(self._context)

    def chunk_bytes(self, rows: int) -> int:
        return self.scratch_bytes(rows) + self.window_bytes(rows)

    def _prefill(self, rows: int, tile_rows: int) -> _Scratch:
        key = rows, min(rows, tile_rows)
        if key not in self._prefills:
            self._prefills[key] = self._count_pass(Phase.PREFILL, *key) if rows > 1 else _Scratch()
        return self._prefills[key]

    def _count_pass(self, phase: Phase, rows: int, tile_rows: int) -> _Scratch:
        self._memory.tile_rows = tile_rows
        draws = self._rounds_on_gpu and phase is Phase.DECODE and self._can_draw
        shapes = [Shape(phase, (rows,), 1, self._context, draws=draws)]
        if self._rounds_on_gpu and phase is Phase.PREFILL:  # A seed takes other kernels.
            shapes.append(shapes[0]._replace(steady=True))
        return _Scratch(*map(max, zip(*map(self._count_shape, shapes), strict=True)))

    def _count_shape(self, shape: Shape) -> _Scratch:
        scratch = Scratch(self._memory)
        ForwardPass(self._network, self._memory, scratch, shape)
        gathered = ELEMENT_BYTES * shape.rows * self.layouts.widest_sent_row  # from a cluster
        return _Scratch(scratch.held_bytes + gathered, scratch.largest_bytes)

    def _count_matrix(self, held: Held) -> Matrix | Stack:
        size = held.size
        if held.streams_with is None:
            return placed_matrix(held, *self._memory.lasting(size))
        self.layer_bytes[held.streams_with] += padded(size)
        return placed_matrix(held, self._memory.buffer(padded(size)), 0)

    def _count_experts(self, group: ExpertGroup) -> Experts:
        return Experts(group.layout, self._memory.lasting_tensor(1, 2 * group.count), [], None)
