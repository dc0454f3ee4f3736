"""The operations that models are written in. csrc/core/operations.h defines each one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from colibri_py import _native
from colibri_py._native import Activation, ActivationKind, Lot, Matrix, Scoring
from colibri_py.runtime.backend import Backend, Memory, Step
from colibri_py.runtime.draws import REQUEST_WORDS, RESULT_WORDS
from colibri_py.runtime.flat import flat_pages, flat_slot
from colibri_py.runtime.handles import Cache, Recurrent, Weight
from colibri_py.runtime.held_back import HeldBack
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.moe_block import (
    EarlyRouter,
    Elsewhere,
    Experts,
    LateExperts,
    MoeBlock,
    Router,
    Routing,
    SentBlock,
)
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.program import Program
from colibri_py.runtime.scratch import Scratch
from colibri_py.runtime.shape import Shape, Stretch, stretches
from colibri_py.runtime.stack import Stack, products, stacked_rows
from colibri_py.runtime.state_layout import StateTables
from colibri_py.runtime.tensor import Tensor

MatrixLike = Matrix | Weight
TensorLike = Tensor | Weight
Placed = Mapping[Weight, Matrix | Stack | Tensor | Experts | Elsewhere]

SILU = Activation(ActivationKind.SILU)
SIGMOID = Activation(ActivationKind.SIGMOID)
GELU = Activation(ActivationKind.GELU)
PRODUCT = Activation(ActivationKind.PRODUCT)
_ONE_SPAN = Shape(Phase.DECODE, lengths=(1,), outputs=1, longest=0)


def situ(gate_cap: float, up_cap: float) -> Activation:
    return Activation(ActivationKind.SITU, gate_cap, up_cap)


def limited_silu(limit: float) -> Activation:
    return Activation(ActivationKind.LIMITED, limit, limit)


class KdaWeights(NamedTuple):
    taps: TensorLike  # [width, 3 * heads * dim]
    decay_bias: TensorLike  # [1, heads * dim], or [1, heads]
    log_rate: TensorLike  # [1, heads]
    norm_weight: TensorLike  # [1, dim]
    log_floor: float
    epsilon: float
    silu_gate: bool = False
    cyclic_keys: bool = False


class Graph:
    """Records operations. Each returns a new tensor, unless it is given `out` to fill.

    Args:
        memory: The backend to record for.
        starts: `[spans, 1]` int32, the position of each span's first row at the time of a run.
        shape: Of the batch. Without it there is one span, of whatever rows an operation gets.
        weights: Where the weights are that layers hold handles of. `state` is the same for state.

    Attributes:
        wants_hidden: The network must set `hidden_out`, for a prediction head.
        hidden_out: Every row as the output head would get it.
        hidden_in: Such rows, which a prediction head is given before each run.
    """

    def __init__(
        self,
        memory: Memory,
        starts: Tensor,
        shape: Shape = _ONE_SPAN,
        *,
        weights: Placed | None = None,
        state: StateTables | None = None,
        scratch: Scratch | None = None,
        hook: Hook | None = None,
    ) -> None:
        self.phase = shape.phase
        self.layer_steps: dict[int, Step] = {}  # what Python must do before a layer runs
        self.held_back: list[HeldBack] = []
        self.wants_hidden = False
        self.hidden_in: Tensor | None = None
        self.hidden_out: Tensor | None = None
        self._shape = shape
        self._memory = memory
        self._weights = weights or {}
        self._state = state
        self._hook = hook or Hook()
        self._scratch = scratch or Scratch(memory)
        self.recording = self.new_recording()
        self._steps: list[Step] = []
        self._starts = starts
        self._tile = range(shape.rows)  # the rows of the batch that are being recorded
        self._across_layers: dict[str, Tensor] = {}
        self._tap_prefix = ""

    # For hooks

    @property
    def backend(self) -> Backend:
        assert isinstance(self._memory, Backend)
        return self._memory

    def new_recording(self) -> _native.Recording:
        """For operations that are to be compiled apart from the others."""
        return _native.Recording(
            self._shape.steady, self._scratch.temporaries, as_alone=self.phase is Phase.VERIFY
        )

    def pause(self, step: Callable[..., None], *tensors: Tensor) -> None:
        """Have each run call `step(*tensors)` at this point."""
        views = [tensor.unowned() for tensor in tensors]
        self._cut()
        self._steps.append(partial(step, *views))

    def first_position(self) -> Callable[[], int]:
        """A function that gives, during a run, the position of the present tile's first row."""
        backend, first = self.backend, stretches(self._shape.lengths, self._tile)[0]
        start = self._starts.row_range(first.first_span, 1)
        return lambda: int(backend.read(start, np.int32).item()) + first.skipped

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
        # A prompt that takes a while returns to Python after each layer, for progress and Ctrl-C.
        is_slow = self.phase is Phase.PREFILL and self._shape.rows > self._memory.quick_rows
        if is_slow or self._memory.submits_each_layer:
            self._cut()

    def tap(self, name: str, tensor: Tensor) -> Tensor:
        """Name a tensor, for the hook."""
        return self._hook.tensor(self, self._tap_prefix + name, tensor)

    def outputs(self, x: Tensor) -> Tensor:
        """The rows of x that want logits."""
        lengths, counts = self._shape.lengths, self._shape.output_counts
        if len(lengths) == 1 or sum(counts) == x.rows:
            return x.last_rows(sum(counts))
        out = self.empty(sum(counts), x.cols)
        for end, out_end, count in zip(
            accumulate(lengths), accumulate(counts), counts, strict=True
        ):
            self.copy(x.row_range(end - count, count), out.row_range(out_end - count, count))
        return out

    def may_see_more_than(self, positions: int) -> bool:
        """A steady row must take the same way through the model in a batch that sees fewer."""
        return self._shape.longest > positions or self._shape.steady

    def is_streamed(self, experts: Experts | Weight) -> bool:
        placed = self._placed(experts)
        return isinstance(placed, Elsewhere) or placed.supply is not None

    def in_tiles(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """`sublayer(x)`, of the same width as x, computed some rows at a time and in order."""
        tile_rows = self._memory.tile_rows
        # In VERIFY, a tile would not see the recurrent state of the one before it.
        if x.rows <= tile_rows or self.phase is Phase.VERIFY:
            return sublayer(x)
        out = self.like(x)
        for first in range(0, x.rows, tile_rows):
            self._tile = range(first, min(first + tile_rows, x.rows))
            rows = first, len(self._tile)
            with self._scratch.lending():
                self.copy(sublayer(x.row_range(*rows)), out.row_range(*rows))
        self._tile = range(x.rows)
        return out

    def across_layers(self, name: str, cols: int) -> Tensor:
        """The present tile's rows of a tensor that one layer writes and later ones read."""
        if name not in self._across_layers:
            self._across_layers[name] = self._scratch.take_whole(self._shape.rows, cols)
        return self._across_layers[name].row_range(self._tile.start, len(self._tile))

    def _cut(self) -> None:
        if len(self.recording):
            self._steps.append(self._memory.compile(self.recording))
            self.recording = self.new_recording()

    def _stream(self, step: Step) -> None:
        self.pause(self._hook.streaming(step))

    def _record(self, name: str, *arguments: object) -> None:
        self._hook.operation(self, name, [self._placed(argument) for argument in arguments])

    def _placed(self, value: object) -> Any:
        """The memory that a handle stands for. Anything else stays as it is."""
        return self._weights[value] if isinstance(value, Weight) else value

    def _by_stretch(self, *tensors: Tensor) -> Iterator[tuple[Stretch, list[Tensor]]]:
        """Each stretch of the tile, with its rows of the tensors. A position may have several."""
        for stretch in stretches(self._shape.lengths, self._tile):
            each = [tensor.rows // len(self._tile) for tensor in tensors]
            first, rows = stretch.first_row, stretch.rows
            yield (
                stretch,
                [t.row_range(n * first, n * rows) for t, n in zip(tensors, each, strict=True)],
            )

    def _spans(self, stretch: Stretch) -> _native.Spans:
        starts = self._starts.row_range(stretch.first_span, stretch.spans)
        return _native.Spans(starts, stretch.skipped)

    def _pages(self, cache: Tensor | Cache, heads: int, stretch: Stretch) -> _native.Pages:
        if isinstance(cache, Tensor):
            return flat_pages(self._memory, cache, heads)
        assert self._state
        return self._state.pages(cache, stretch)

    def _slots(
        self, states: Sequence[Tensor | Recurrent], stretch: Stretch
    ) -> tuple[_native.Slots, list[int]]:
        """The slots, and the offset in them of each state."""
        if flat := [each for each in states if isinstance(each, Tensor)]:
            return flat_slot(self._memory, *flat)
        assert self._state
        offsets = self._state.memory.layout.recurrents
        slots = self._state.slots(stretch.first_span, stretch.spans)
        return slots, [offsets[each] for each in states if isinstance(each, Recurrent)]

    def _recur(
        self,
        operation: str,
        inputs: Sequence[Tensor],
        weights: Sequence[Any],
        states: Sequence[Tensor | Recurrent],
        out: Tensor,
    ) -> Tensor:
        advances = self.phase is not Phase.VERIFY
        for stretch, (*rows, results) in self._by_stretch(*inputs, out):
            slots, offsets = self._slots(states, stretch)
            self._record(operation, *rows, *weights, slots, *offsets, advances, results)
            if not advances:
                placed = [self._placed(weight) for weight in weights]
                self.held_back.append(HeldBack(operation, stretch, rows, placed, offsets, results))
        return out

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
        placed = self._placed(weights)
        out = out or self.empty(x.rows, stacked_rows(placed) // heads)
        for matrix, columns in products(placed, out):
            self._record("matmul", x, matrix, heads, columns)
        return out

    def copy(self, x: Tensor, out: Tensor) -> None:
        self._record("copy", x, out)

    def contiguous(self, x: Tensor) -> Tensor:
        """`x`, or a copy if there are gaps between its rows."""
        if not x.contiguous:
            self.copy(x, x := self.like(x))
        return x

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self.like(x)
        self._record("scale", x, factor, out)
        return out

    def add(
        self, x: Tensor, y: TensorLike, y_factor: float = 1.0, *, out: Tensor | None = None
    ) -> Tensor:
        out = out or self.like(x)
        self._record("add", x, y, y_factor, out)
        return out

    def clamp(self, x: Tensor, limit: float, *, soft: bool = False) -> Tensor:
        out = self.like(x)
        self._record("clamp", x, limit, soft, out)
        return out

    def position_scale(self, x: Tensor, slope: float, floor: float) -> Tensor:
        out = self.like(x)
        for stretch, (rows, scaled) in self._by_stretch(x, out):
            self._record("position_scale", rows, self._spans(stretch), slope, floor, scaled)
        return out

    def gate(self, gate: TensorLike, up: Tensor, activation: Activation) -> Tensor:
        out = self.like(up)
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
        for stretch, (rows, turned) in self._by_stretch(x, out):
            spans = self._spans(stretch)
            self._record("rope", rows, frequencies, spans, rows_per_position, interleaved, turned)
        return out

    def attn_res_mix(
        self, blocks: Tensor, running: Tensor, scorer: TensorLike, epsilon: float
    ) -> Tensor:
        out = self.like(running)
        self._record("attn_res_mix", blocks, running, scorer, epsilon, out)
        return out

    def draw(self, logits: Tensor, requests: Tensor) -> Tensor:
        out = self.empty(logits.rows, RESULT_WORDS)
        self._record("draw", logits, requests.with_cols(REQUEST_WORDS), out)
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
        inputs = qkv, decay, beta, gate
        return self._recur("kda_step", inputs, weights, (window, state), self.like(gate))

    def short_conv(self, x: Tensor, taps: TensorLike, window: Tensor | Recurrent) -> Tensor:
        return self._recur("short_conv", [x], [taps], [window], self.like(x))

    def kv_write(
        self, first: Tensor, second: Tensor, cache: Tensor | Cache, *, kv_heads: int
    ) -> None:
        overflow = self._state.memory.overflow if self._state else self.empty(1, 1)
        for stretch, parts in self._by_stretch(first, second):
            pages = self._pages(cache, kv_heads, stretch)
            self._record("kv_write", *parts, self._spans(stretch), pages, overflow)

    def index_select(
        self, q: Tensor, head_weights: Tensor, keys: Tensor | Cache, *, out: Tensor
    ) -> None:
        for stretch, (*inputs, chosen) in self._by_stretch(q, head_weights, out):
            pages = self._pages(keys, 1, stretch)
            self._record("index_select", *inputs, pages, self._spans(stretch), chosen)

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
        sinks: TensorLike | None = None,
        distance_bias: Tensor | None = None,
    ) -> Tensor:
        """`values` says which columns of a cache entry are its value."""
        out = self.empty(q.rows, heads * len(values))
        window = (isinstance(cache, Cache) and cache.window) or 0
        for stretch, rows in self._by_stretch(q, out, selected or q, distance_bias or q):
            queries, attended, chosen, bias = rows
            pages, spans = self._pages(cache, kv_heads, stretch), self._spans(stretch)
            masks = selected and chosen, window, sinks, distance_bias and bias
            self._record(
                "attention", queries, pages, heads, values.start, scale, spans, *masks, attended
            )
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
        expert_scales: TensorLike | None = None,
        shared: int = 0,
    ) -> Routing:
        """The last `shared` logits are those of experts that every row takes."""
        routing = self._routing(logits.rows, top_k, shared)
        self.tap("router", logits)
        self._record("route", logits, bias, scoring, normalize, scale, *routing, expert_scales)
        self.tap("expert_ids", routing.ids)
        self.tap("expert_weights", routing.weights)
        return routing

    def early_router(self, x: Tensor, router: Router) -> EarlyRouter:
        """For the `moe_block_begin` that is recorded next."""
        matrix = self._placed(router.matrix)
        logits = self.empty(x.rows, stacked_rows(matrix))
        routing = self._routing(x.rows, router.top_k, router.shared)
        early = self.new_recording()
        for run, columns in products(matrix, logits):
            early.matmul(x, run, 1, columns)
        if router.logit_bias:
            early.add(logits, self._placed(router.logit_bias), 1.0, logits)
        early.route(logits, self._placed(router.bias), router.scoring, False, 1.0, *routing, None)
        return EarlyRouter(self._memory.compile(early), routing.ids.unowned())

    def _routing(self, rows: int, top_k: int, shared: int) -> Routing:
        ids, weights = self.empty(rows, top_k), self.empty(rows, top_k)
        return Routing(ids, weights, self.empty(rows, shared) if shared else None)

    def moe_block_begin(
        self,
        x: Tensor,
        routing: Routing,
        experts: Experts | Weight,
        activation: Activation,
        early_router: EarlyRouter | None = None,
        biases: TensorLike | None = None,
    ) -> MoeBlock | SentBlock:
        """Compute the experts that are in memory. The rest load until `moe_block_end`."""
        placed: Experts | Elsewhere = self._placed(experts)
        if isinstance(placed, Elsewhere):
            x = self.contiguous(x)
            how = activation, self._placed(biases), early_router, self.phase, self._shape.steady
            unowned = Routing(routing.ids.unowned(), routing.weights.unowned())
            sent = SentBlock(x.unowned(), unowned, placed, *how)
            self._stream(partial(placed.owners.send, cast(Backend, self._memory), sent))
            return sent._replace(routing=routing)
        outputs = self.empty(x.rows * routing.ids.cols, placed.layout.down.rows)
        block = MoeBlock(x, routing, placed, activation, outputs, self._placed(biases))
        if supply := placed.supply:
            self._stream(partial(supply.request, routing.ids.unowned(), self.phase, early_router))
        self._record("moe_block_begin", *block.arguments(Lot.FIRST if supply else Lot.ONLY))
        return block

    def moe_block_end(self, block: MoeBlock | SentBlock) -> Tensor:
        ids = block.routing.ids
        if isinstance(block, SentBlock):
            outputs = self.empty(ids.rows * ids.cols, block.experts.width)
            receive = block.experts.owners.receive
            self._stream(partial(receive, cast(Backend, self._memory), outputs.unowned()))
        else:
            outputs = block.outputs
            if supply := block.experts.supply:
                self._cut()  # The first lot must be compiled before the later ones.
                recording = self.new_recording()
                recording.moe_block_begin(*block.arguments(Lot.LATER))
                late = LateExperts(block.unowned(), self._memory.compile(recording))
                self._stream(partial(supply.deliver, late))
        out = self.empty(ids.rows, outputs.cols)
        self._record("moe_block_end", outputs, block.routing.weights, out)
        return out
