"""The operations that models are written in. csrc/core/operations.h defines each one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import Activation, ActivationKind, Matrix, Scoring
from colibri_py.runtime.backend import Memory, Step
from colibri_py.runtime.moe_block import (
    EarlyRouter,
    Experts,
    LateExperts,
    MoeBlock,
    Router,
    Routing,
)
from colibri_py.runtime.program import Program
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.tensor import Tensor

SILU = Activation(ActivationKind.SILU)
SIGMOID = Activation(ActivationKind.SIGMOID)


def situ(gate_cap: float, up_cap: float) -> Activation:
    return Activation(ActivationKind.SITU, gate_cap, up_cap)


def rope_frequencies(head_dim: int, theta: float) -> NDArray[np.uint64]:
    """How far each pair turns from one position to the next, in 2^-64 of a turn."""
    radians = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    return np.asarray(np.ldexp(radians / (2 * np.pi) % 1, 64), np.uint64)


class KdaWeights(NamedTuple):
    taps: Tensor  # [width, 3 * heads * dim]
    decay_bias: Tensor  # [1, heads * dim]
    log_rate: Tensor  # [1, heads]
    norm_weight: Tensor  # [1, dim]
    log_floor: float
    epsilon: float


class Graph:
    """Records operations. Each returns a new tensor, unless it is given `out` to fill.

    Args:
        memory: The backend to record for.
        start: `[1, 1]` int32, the position of the first row at the time of a run.
        pause_between_layers: Return to Python after each layer, for progress and Ctrl-C.
        tracing: Keep what is passed to `tap`, in `taps`.
        steady: Give a row the same bits in any batch, in fast arithmetic too.
    """

    def __init__(
        self,
        memory: Memory,
        start: Tensor,
        *,
        pause_between_layers: bool = False,
        tracing: bool = False,
        steady: bool = False,
    ) -> None:
        self._steady = steady
        self.taps: dict[str, Tensor] = {}
        self.layer_steps: dict[int, Step] = {}  # what Python must do before a layer runs
        self.recording = _native.Recording(self._steady)
        self._memory = memory
        self._scratch = Scratch(memory)
        self._steps: list[Step] = []
        self._start = start
        self._first_row = 0
        self._tiled_rows = 0  # of the whole, while a tile of it is being recorded
        self._across_layers: dict[str, Tensor] = {}
        self._pause_between_layers = pause_between_layers
        self._tracing = tracing
        self._tap_prefix = ""

    # The shape of the program

    def finish(self) -> Program:
        self._cut()
        return Program(tuple(self._steps))

    @contextmanager
    def layer(self, index: int) -> Iterator[None]:
        self._tap_prefix = f"layer.{index}."
        if index in self.layer_steps:
            self._call_python(self.layer_steps[index])
        yield
        self._tap_prefix = ""
        if self._pause_between_layers or self._memory.submits_each_layer:
            self._cut()

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        if self._tracing:
            self.taps[self._tap_prefix + name] = tensor
        return tensor

    def in_tiles(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`sublayer(x)`, of the same width as x, computed some rows at a time and in order."""
        tile_rows = self._memory.tile_rows
        if x.rows <= tile_rows:
            return sublayer(x)
        out = self.like(x)
        self._tiled_rows = x.rows
        for first in range(0, x.rows, tile_rows):
            self._first_row = first
            rows = first, min(tile_rows, x.rows - first)
            self.copy(sublayer(x.row_range(*rows)), out.row_range(*rows))
        self._first_row = self._tiled_rows = 0
        return out

    def across_layers(self, name: str, rows: int, cols: int) -> Tensor:
        """The present tile's rows of a tensor that one layer writes and later ones read."""
        if name not in self._across_layers:
            self._across_layers[name] = self.empty(self._tiled_rows or rows, cols)
        return self._across_layers[name].row_range(self._first_row, rows)

    def _cut(self) -> None:
        if len(self.recording):
            self._steps.append(self._memory.compile(self.recording))
            self.recording = _native.Recording(self._steady)

    def _call_python(self, step: Step) -> None:
        self._cut()
        self._steps.append(step)

    def _position(self) -> _native.Position:
        return _native.Position(self._start, self._first_row)

    def empty(self, rows: int, cols: int) -> Tensor:
        return self._scratch.take(rows, cols)

    def like(self, x: Tensor) -> Tensor:
        return self.empty(x.rows, x.cols)

    # Operations on rows

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = self.empty(ids.rows, table.layout.cols)
        self.recording.embed(table, ids, out)
        return out

    def matmul(
        self, x: Tensor, weights: Matrix, *, heads: int = 1, out: Tensor | None = None
    ) -> Tensor:
        out = out or self.empty(x.rows, weights.layout.rows // heads)
        self.recording.matmul(x, weights, heads, out)
        return out

    def copy(self, x: Tensor, out: Tensor) -> None:
        self.recording.scale(x, 1.0, out)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self.like(x)
        self.recording.scale(x, factor, out)
        return out

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        out = self.like(x)
        self.recording.add(x, y, y_factor, out)
        return out

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        out = self.like(x)
        self.recording.clamp(x, limit, out)
        return out

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.like(gate)
        self.recording.gate(gate, up, activation, out)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        out = self.like(x)
        self.recording.rms_norm(x, weight, epsilon, out)
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        out = self.like(x)
        self.recording.layer_norm(x, weight, bias, epsilon, out)
        return out

    def rope(
        self,
        x: Tensor,
        frequencies: Tensor,
        *,
        rows_per_position: int = 1,
        interleaved: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        out = out or self.like(x)
        self.recording.rope(x, frequencies, self._position(), rows_per_position, interleaved, out)
        return out

    def attn_res_mix(
        self, blocks: Tensor, running: Tensor, scorer: Tensor, epsilon: float
    ) -> Tensor:
        out = self.like(running)
        self.recording.attn_res_mix(blocks, running, scorer, epsilon, out)
        return out

    # Attention

    def kda_step(
        self,
        qkv: Tensor,
        *,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        weights: KdaWeights,
        window: Tensor,
        state: Tensor,
    ) -> Tensor:
        """`decay`, `beta` and `gate` are logits."""
        out = self.like(gate)
        self.recording.kda_step(qkv, decay, beta, gate, *weights, window, state, out)
        return out

    def kv_write(self, first: Tensor, second: Tensor, cache: Tensor, *, kv_heads: int) -> None:
        self.recording.kv_write(first, second, kv_heads, self._position(), cache)

    def index_select(self, q: Tensor, head_weights: Tensor, keys: Tensor, *, out: Tensor) -> None:
        self.recording.index_select(q, head_weights, keys, self._position(), out)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        *,
        heads: int,
        kv_heads: int,
        values: range,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """`values` says which columns of a cache entry are its value."""
        out = self.empty(q.rows, heads * len(values))
        position = self._position()
        self.recording.attention(
            q, cache, heads, kv_heads, values.start, scale, position, selected, out
        )
        return out

    # Mixtures of experts

    def route(
        self,
        logits: Tensor,
        top_k: int,
        scoring: Scoring,
        *,
        bias: Tensor | None = None,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> Routing:
        routing = Routing(self.empty(logits.rows, top_k), self.empty(logits.rows, top_k))
        self.recording.route(logits, bias, scoring, normalize, scale, *routing)
        self.tap("expert_ids", routing.ids)
        self.tap("expert_weights", routing.weights)
        return routing

    def early_router(self, x: Tensor, router: Router) -> EarlyRouter:
        """For the `moe_block_begin` that is recorded next."""
        logits = self.empty(x.rows, router.matrix.layout.rows)
        routing = Routing(self.empty(x.rows, router.top_k), self.empty(x.rows, router.top_k))
        early = _native.Recording()
        early.matmul(x, router.matrix, 1, logits)
        early.route(logits, router.bias, router.scoring, False, 1.0, *routing)
        return EarlyRouter(self._memory.compile(early), routing.ids.unowned())

    def moe_block_begin(
        self,
        x: Tensor,
        routing: Routing,
        experts: Experts,
        activation: Activation,
        early_router: EarlyRouter | None = None,
    ) -> MoeBlock:
        """Compute the experts that are in memory. The rest load until `moe_block_end`."""
        outputs = self.empty(x.rows * routing.ids.cols, experts.layout.down.rows)
        block = MoeBlock(x, routing, experts, activation, outputs)
        if supply := experts.supply:
            ids = routing.ids.unowned()
            self._call_python(lambda: supply.request(ids, early_router))
        block.record(self.recording)
        return block

    def moe_block_end(self, block: MoeBlock) -> Tensor:
        if supply := block.experts.supply:
            recording = _native.Recording(self._steady)
            block.record(recording)
            late = LateExperts(block.unowned(), self._memory.compile(recording))
            self._call_python(lambda: supply.deliver(late))
        out = self.empty(block.x.rows, block.outputs.cols)
        self.recording.moe_block_end(block.outputs, block.routing.weights, out)
        return out
