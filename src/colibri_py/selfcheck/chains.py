"""Operations that follow each other in a layer, whose work a GPU joins or shares."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_py import ops
from colibri_py._native import PageType
from colibri_py.ops.call import Call, Floats
from colibri_py.ops.matrices import upload_matrix
from colibri_py.ops.moe import pack_expert
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.draws import REQUEST_WORDS, DrawRequest
from colibri_py.runtime.graph import SILU, Graph
from colibri_py.runtime.moe_block import EarlyRouter, Experts, LateExperts, Routing
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.rotary import rope_frequencies
from colibri_py.runtime.shape import Shape
from colibri_py.runtime.slots import Slot
from colibri_py.runtime.tensor import Tensor
from colibri_py.selfcheck.batched import PagedCaches, spans_at
from colibri_py.streaming.lots import Places, Routed
from colibri_py.streaming.workplace import write_table


def _results(call: Call, *tensors: Tensor) -> tuple[Floats, ...]:
    return tuple(call.result(tensor, tensor.rows, tensor.cols) for tensor in tensors)


def product_after(name: str, inputs: Floats, weights: ops.Weights, *, backend: Backend) -> Floats:
    """After a "norm" or a "gate" of the two inputs, which may also write the product's halves."""
    call = Call("matmul", backend)
    x, y = (call.upload(values) for values in inputs)
    made = (
        call.g.rms_norm(x, y.row_range(0, 1), 1e-5) if name == "norm" else call.g.gate(x, y, SILU)
    )
    return _results(call, call.g.matmul(made, upload_matrix(call, weights)))[0]


def steady_product(x: Floats, weights: ops.Weights, tile: int, *, backend: Backend) -> Floats:
    """As in a prompt with a seed, which takes the kernels for many rows. `tile` is an index."""
    call, chosen = Call("matmul", backend), backend.tile_side
    call.g = Graph(backend, call.start, Shape(Phase.PREFILL, (len(x),), 1, 0, steady=True))
    try:
        backend.use_tile(backend.tile_sides[tile] if backend.tile_sides else None)
        return _results(call, call.g.matmul(call.upload(x), upload_matrix(call, weights)))[0]
    finally:
        backend.use_tile(chosen)


def sum_and_norm(
    outputs: Floats, weights: Floats, residual: Floats, norm_weight: Floats, *, backend: Backend
) -> tuple[Floats, ...]:
    """The experts' weighted sum, that added to the residual, and the norm of the result."""
    call = Call("sum_and_norm", backend)
    mixed = call.g.empty(*residual.shape)
    call.g.recording.moe_block_end(call.upload(outputs), call.upload(weights), mixed)
    added = call.g.add(call.upload(residual), mixed, 0.3)
    return _results(call, mixed, added, call.g.rms_norm(added, call.upload(norm_weight), 1e-5))


def cache_keys(
    caches: Floats,
    keys: Floats,
    values: Floats,
    norm_weight: Floats,
    starts: Sequence[int],
    *,
    page_type: PageType,
    backend: Backend,
) -> tuple[Floats, ...]:
    """The keys normed, then turned, the caches with them and the values, and the overflow mark."""
    call, rows = Call("cache_keys", backend), len(keys)
    paged, spans = PagedCaches(call, caches, starts, rows, page_type), spans_at(call, starts)
    frequencies = call.upload(rope_frequencies(keys.shape[-1], 1e4))
    normed = call.g.rms_norm(call.upload(keys, rows), call.upload(norm_weight), 1e-5)
    turned, overflow = call.g.like(normed), call.upload(np.ones(1, np.float32))
    call.g.recording.rope(normed, frequencies, spans, 1, False, turned)
    call.g.recording.kv_write(turned, call.upload(values, rows), spans, paged.pages, overflow)
    return *_results(call, normed, turned), paged.read(), *_results(call, overflow)


class _Lots:
    """An `ExpertSupply` that has all experts at hand, but gives them as a streamer would."""

    def __init__(self, backend: Backend, table: Tensor, places: Places) -> None:
        self._backend, self._table, self._places = backend, table, places
        self._later: list[Places] = []

    def request(self, ids: Tensor, phase: Phase, early_router: EarlyRouter | None) -> None:
        routed = Routed(self._backend.read(ids, np.int32))
        first, *self._later = routed.lots({each: self._places[each] for each in routed.experts})
        write_table(self._backend, self._table, first)

    def deliver(self, late: LateExperts) -> None:
        for lot in self._later:
            write_table(self._backend, self._table, lot)
            late.compute()


def streamed_experts(
    x: Floats,
    ids: NDArray[np.int32],
    weights: Floats,
    experts: Sequence[ops.Expert],
    biases: Floats | None = None,
    *,
    backend: Backend,
) -> Floats:
    call, places = Call("moe_block", backend), {}
    layouts, packed = zip(*map(pack_expert, experts), strict=True)
    for expert, data in enumerate(packed):
        places[expert] = Slot(backend.buffer(len(data)), 0)
        backend.write_bytes(*places[expert], data)
    table, storage = backend.tensor(1, 2 * len(experts)), [each.buffer for each in places.values()]
    listed = Experts(layouts[0], table, storage, _Lots(backend, table, places))
    routing = Routing(call.upload(ids), call.upload(weights))
    block = call.g.moe_block_begin(
        call.upload(x),
        routing,
        listed,
        SILU,
        biases=None if biases is None else call.upload(biases),
    )
    return _results(call, call.g.moe_block_end(block))[0]


def draw(logits: Floats, requests: Sequence[DrawRequest], *, backend: Backend) -> Floats:
    call = Call("draw", backend)
    packed = np.frombuffer(b"".join(request.packed() for request in requests), np.int32)
    words = call.upload(packed.reshape(-1, REQUEST_WORDS))
    return _results(call, call.g.draw(call.upload(logits), words))[0]
