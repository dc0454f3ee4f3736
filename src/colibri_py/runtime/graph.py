"""The operations that models are written in. csrc/core/operations.h defines each one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import Activation, ActivationKind, Matrix, Scoring
from colibri_py.runtime.backend import Backend, Memory, Step
from colibri_py.runtime.flat import flat_pages, flat_slot
from colibri_py.runtime.handles import Cache, Recurrent, Weight
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.moe_block import (
    EarlyRouter,
    Experts,
    LateExperts,
    MoeBlock,
    Router,
    Routing,
)
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.program import Program
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor

MatrixLike = Matrix | Weight
TensorLike = Tensor | Weight
Placed = Mapping[Weight, Matrix | Tensor | Experts]

SILU = Activation(ActivationKind.SILU)
SIGMOID = Activation(ActivationKind.SIGMOID)


def situ(gate_cap: float, up_cap: float) -> Activation:
    return Activation(ActivationKind.SITU, gate_cap, up_cap)


def rope_frequencies(head_dim: int, theta: float) -> NDArray[np.uint64]:
    """How far each pair turns from one position to the next, in 2^-64 of a turn."""
    radians = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    return np.asarray(np.ldexp(radians / (2 * np.pi) % 1, 64), np.uint64)


class KdaWeights(NamedTuple):
    taps: TensorLike  # [width, 3 * heads * dim]
    decay_bias: TensorLike  # [1, heads * dim]
    log_rate: TensorLike  # [1, heads]
    norm_weight: TensorLike  # [1, dim]
    log_floor: float
    epsilon: float


class Graph:
    """Records operations. Each returns a new tensor, unless it is given `out` to fill.

    Args:
        memory: The backend to record for.
        start: `[1, 1]` int32, the position of the first row at the time of a run.
        weights: Where the weights are that layers hold handles of.
        outputs: How many rows at the end want logits.
        steady: Give a row the same bits in any batch, in fast arithmetic too.
    """

    def __init__(
        self,
        memory: Memory,
        start: Tensor,
        *,
        weights: Placed | None = None,
        state: State | None = None,
        phase: Phase = Phase.DECODE,
        outputs: int = 1,
        hook: Hook | None = None,
        steady: bool = False,
    ) -> None:
        self.phase = phase
        self.longest = state.capacity if state else 0  # no row sees more positions than this
        self.layer_steps: dict[int, Step] = {}  # what Python must do before a layer runs
        self.recording = _native.Recording(steady)
        self._steady = steady
        self._memory = memory
        self._weights = weights or {}
        self._state = state
        self._outputs = outputs
        self._hook = hook or Hook()
        self._scratch = Scratch(memory)
        self._steps: list[Step] = []
        self._start = start
        self._first_row = 0
        self._tiled_rows = 0  # of the whole, while a tile of it is being recorded
        self._across_layers: dict[str, Tensor] = {}
        self._tap_prefix = ""

    # For hooks

    @property
    def backend(self) -> Backend:
        assert isinstance(self._memory, Backend)
        return self._memory

    def pause(self, step: Callable[..., None], *tensors: Tensor) -> None:
        """Have each run call `step(*tensors)` at this point."""
        views = [tensor.unowned() for tensor in tensors]
        self._cut()
        self._steps.append(partial(step, *views))

    def first_position(self) -> Callable[[], int]:
        """A function that gives, during a run, the position of the present tile's first row."""
        backend, start, first_row = self.backend, self._start, self._first_row
        return lambda: int(backend.read(start, np.int32).item()) + first_row

    # The shape of the program

    def finish(self) -> Program:
        self._cut()
        return Program(tuple(self._steps))

    @contextmanager
    def layer(self, index: int) -> Iterator[None]:
        self._tap_prefix = f"layer.{index}."
        if index in self.layer_steps:
            self._stream(self.layer_steps[index])
        yield
        self._tap_prefix = ""
        # A prompt returns to Python after each layer, for progress and Ctrl-C.
        if self.phase is Phase.PREFILL or self._memory.submits_each_layer:
            self._cut()

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        """Name a tensor, for the hook."""
        return self._hook.tensor(self, self._tap_prefix + name, tensor)

    def outputs(self, x: Tensor) -> Tensor:
        """The rows of x that want logits."""
        return x.last_rows(self._outputs)

    def is_streamed(self, experts: Experts | Weight) -> bool:
        return self._placed(experts).supply is not None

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

    def _stream(self, step: Step) -> None:
        self.pause(self._hook.streaming(step))

    def _record(self, name: str, *arguments: object) -> None:
        self._hook.operation(self, name, [self._placed(argument) for argument in arguments])

    def _placed(self, value: object) -> Any:
        """The memory that a handle stands for. Anything else stays as it is."""
        if isinstance(value, Weight):
            return self._weights[value]
        if self._state and isinstance(value, Cache):
            return self._state.cache(value, value.heads, value.width)
        if self._state and isinstance(value, Recurrent):
            return self._state.recurrent(value, value.rows, value.cols)
        return value

    def _spans(self) -> _native.Spans:
        return _native.Spans(self._start, self._first_row)

    def _pages(self, cache: Tensor | Cache, heads: int) -> _native.Pages:
        return flat_pages(self._memory, self._placed(cache), heads)

    def empty(self, rows: int, cols: int) -> Tensor:
        return self._scratch.take(rows, cols)

    def like(self, x: Tensor) -> Tensor:
        return self.empty(x.rows, x.cols)

    # Operations on rows

    def embed(self, table: MatrixLike, ids: Tensor) -> Tensor:
        out = self.empty(ids.rows, self._placed(table).layout.cols)
        self._record("embed", table, ids, out)
        return self.tap("embedding", out)

    def matmul(
        self, x: Tensor, weights: MatrixLike, *, heads: int = 1, out: Tensor | None = None
    ) -> Tensor:
        out = out or self.empty(x.rows, self._placed(weights).layout.rows // heads)
        self._record("matmul", x, weights, heads, out)
        return out

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._record("scale", x, 1.0, out)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self.like(x)
        self._record("scale", x, factor, out)
        return out

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1.0) -> Tensor:
        out = self.like(x)
        self._record("add", x, y, y_factor, out)
        return out

    def clamp(self, x: Tensor, limit: float) -> Tensor:
        out = self.like(x)
        self._record("clamp", x, limit, out)
        return out

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = self.like(gate)
        self._record("gate", gate, up, activation, out)
        return out

    def rms_norm(self, x: Tensor, weight: TensorLike, epsilon: float) -> Tensor:
        out = self.like(x)
        self._record("rms_norm", x, weight, epsilon, out)
        return out

    def layer_norm(self, x: Tensor, weight: TensorLike, bias: TensorLike, epsilon: float) -> Tensor:
        out = self.like(x)
        self._record("layer_norm", x, weight, bias, epsilon, out)
        return out

    def rope(
        self,
        x: Tensor,
        frequencies: TensorLike,
        *,
        rows_per_position: int = 1,
        interleaved: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        out = out or self.like(x)
        self._record("rope", x, frequencies, self._spans(), rows_per_position, interleaved, out)
        return out

    def attn_res_mix(
        self, blocks: Tensor, running: Tensor, scorer: TensorLike, epsilon: float
    ) -> Tensor:
        out = self.like(running)
        self._record("attn_res_mix", blocks, running, scorer, epsilon, out)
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
        window: Tensor | Recurrent,
        state: Tensor | Recurrent,
    ) -> Tensor:
        """`decay`, `beta` and `gate` are logits."""
        out = self.like(gate)
        slot = flat_slot(self._memory, self._placed(window), self._placed(state))
        self._record("kda_step", qkv, decay, beta, gate, *weights, *slot, True, out)
        return out

    def kv_write(
        self, first: Tensor, second: Tensor, cache: Tensor | Cache, *, kv_heads: int
    ) -> None:
        pages = self._pages(cache, kv_heads)
        self._record("kv_write", first, second, self._spans(), pages, self._memory.tensor(1, 1))

    def index_select(
        self, q: Tensor, head_weights: Tensor, keys: Tensor | Cache, *, out: Tensor
    ) -> None:
        self._record("index_select", q, head_weights, self._pages(keys, 1), self._spans(), out)

    def attention(
        self,
        q: Tensor,
        cache: Tensor | Cache,
        *,
        heads: int,
        kv_heads: int,
        values: range,
        scale: float,
        selected: Tensor | None = None,
    ) -> Tensor:
        """`values` says which columns of a cache entry are its value."""
        out = self.empty(q.rows, heads * len(values))
        pages, spans = self._pages(cache, kv_heads), self._spans()
        self._record("attention", q, pages, heads, values.start, scale, spans, selected, out)
        return out

    # Mixtures of experts

    def route(
        self,
        logits: Tensor,
        top_k: int,
        scoring: Scoring,
        *,
        bias: TensorLike | None = None,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> Routing:
        routing = Routing(self.empty(logits.rows, top_k), self.empty(logits.rows, top_k))
        self.tap("router", logits)
        self._record("route", logits, bias, scoring, normalize, scale, *routing)
        self.tap("expert_ids", routing.ids)
        self.tap("expert_weights", routing.weights)
        return routing

    def early_router(self, x: Tensor, router: Router) -> EarlyRouter:
        """For the `moe_block_begin` that is recorded next."""
        matrix = self._placed(router.matrix)
        logits = self.empty(x.rows, matrix.layout.rows)
        routing = Routing(self.empty(x.rows, router.top_k), self.empty(x.rows, router.top_k))
        early = _native.Recording()
        early.matmul(x, matrix, 1, logits)
        early.route(logits, self._placed(router.bias), router.scoring, False, 1.0, *routing)
        return EarlyRouter(self._memory.compile(early), routing.ids.unowned())

    def moe_block_begin(
        self,
        x: Tensor,
        routing: Routing,
        experts: Experts | Weight,
        activation: Activation,
        early_router: EarlyRouter | None = None,
    ) -> MoeBlock:
        """Compute the experts that are in memory. The rest load until `moe_block_end`."""
        placed: Experts = self._placed(experts)
        outputs = self.empty(x.rows * routing.ids.cols, placed.layout.down.rows)
        block = MoeBlock(x, routing, placed, activation, outputs)
        if supply := placed.supply:
            self._stream(partial(supply.request, routing.ids.unowned(), self.phase, early_router))
        self._record("moe_block_begin", *block.arguments())
        return block

    def moe_block_end(self, block: MoeBlock) -> Tensor:
        if supply := block.experts.supply:
            recording = _native.Recording(self._steady)
            recording.moe_block_begin(*block.arguments())
            late = LateExperts(block.unowned(), self._memory.compile(recording))
            self._stream(lambda: supply.deliver(late))
        out = self.empty(block.x.rows, block.outputs.cols)
        self._record("moe_block_end", block.outputs, block.routing.weights, out)
        return out
