"""Every operation on seeded inputs, in the shapes that send it to each of its kernels."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import ops
from colibri_py._native import LOT_SLOTS, MatrixLayout, PageType, format_info
from colibri_py.ops import Backend, Format
from colibri_py.ops.call import Call
from colibri_py.runtime.backend import round_up
from colibri_py.runtime.draws import DrawRequest
from colibri_py.runtime.graph import GELU, PRODUCT, SIGMOID, limited_silu
from colibri_py.selfcheck import batched, chains, variants
from colibri_py.selfcheck.random_weights import random_weights
from colibri_py.selfcheck.tolerance import IN_FLOAT32, Tolerance

Random = np.random.Generator

_ROW_COUNTS = (1, 3, 37)  # a decode step, a few rows, and a prompt that fills no tile evenly
_LARGE_TILE = 90  # rows
_K3_EXPERTS = 896
_ODD_WIDTH = 77  # it ends within a lane's columns
_LANES_WIDTH = 256  # the columns that the 32 lanes take at once
_GROUP = 32  # of the tuned kernels


class Case(NamedTuple):
    name: str
    tolerance: float
    run: Callable[..., Any]  # takes `backend`, and gives an array or a tuple of them


def cases(tolerance: Tolerance, formats: Collection[Format]) -> Iterator[Case]:
    """They launch every kernel, and those that read weights do so in each of the formats."""
    rng, formats = np.random.default_rng(0), [each for each in Format if each in formats]
    in_blocks = [each for each in formats if format_info(each).is_in_blocks]
    plain = [each for each in formats if each not in in_blocks]
    tuned = [each for each in in_blocks if format_info(each).is_tuned_on_gpu]
    # The others differ only within the one decoder that they share, so the first stands for all.
    first_untuned = [each for each in in_blocks if each not in tuned][:1]
    yield from _rowwise(rng)
    for format in plain:
        yield from _products(rng, format, tolerance)
    for format in in_blocks:
        yield from _block_products(rng, format, tolerance, format in tuned + first_untuned)
    yield from _products_after(rng, tolerance)
    yield from _routers(rng)
    for format in plain + tuned[:1] + first_untuned:
        yield from _experts(rng, format, tolerance)
    yield _lots(rng, tolerance)
    yield from _biased_experts(rng, tolerance)
    yield from _caches(rng)
    yield from _attention(rng, tolerance)
    yield from _sparse_attention(rng, tolerance)
    yield from _kda(rng)
    yield from _spans(rng, tolerance)
    yield from _chains(rng)
    draw = _draw(rng)  # in any case, so that the later inputs are the same
    if tolerance != IN_FLOAT32:  # In exact arithmetic the CPU draws, so a GPU's bits do not matter.
        yield draw
    yield from _variants(rng)
    yield from _local_attention(rng, tolerance)
    yield from _denormals(rng)


def _normal(rng: Random, *shape: int) -> NDArray[np.float32]:
    return rng.standard_normal(shape, np.float32)


def _rowwise(rng: Random) -> Iterator[Case]:
    for rows, width in (1, 7168), (5, 73):
        x, y = 4 * _normal(rng, 2, rows, width)
        vectors, scorer = _normal(rng, 4, rows, width), _normal(rng, width) / np.sqrt(width)
        calls = {
            "add": partial(ops.add, x, y),
            "scale": partial(_scale, x, 0.3),
            "rms_norm": partial(ops.rms_norm, x, y[0]),
            "layer_norm": partial(ops.layer_norm, x, y[0], vectors[0, 0]),
            "clamp": partial(ops.clamp, x, 3.0),
            "silu_gate": partial(ops.silu_gate, x, y),
            "sigmoid_gate": partial(ops.sigmoid_gate, x, y),
            "situ_gate": partial(ops.situ_gate, 20 * x, 20 * y),  # far into both caps
            "attn_res_mix": partial(ops.attn_res_mix, vectors, y[0] / 4, scorer),
        }
        for name, call in calls.items():
            yield Case(f"{name} {rows}x{width}", IN_FLOAT32.product, call)


def _scale(x: NDArray[np.float32], factor: float, *, backend: Backend) -> NDArray[np.float32]:
    """Models use this operation, but `ops` has no need of it."""
    call = Call("scale", backend)
    return call.result(call.g.scale(call.upload(x), factor), *x.shape)


def _products(rng: Random, format: Format, tolerance: Tolerance) -> Iterator[Case]:
    def case(weights: ops.Weights, rows: int, heads: int = 1) -> Case:
        outputs, cols = weights.shape
        name = f"matmul {format.name} {rows}x{cols}x{outputs // heads}"
        call = partial(ops.matmul, _normal(rng, rows, cols), weights, heads=heads)
        return Case(name + (" by head" if heads > 1 else ""), tolerance.product, call)

    weights = random_weights(rng, format, 201, 1280)
    yield from (case(weights, rows) for rows in _ROW_COUNTS)
    yield from (case(weights, rows, heads=3) for rows in (3, 51))
    # These fill both halves of the large tile, and end in a small one that is half empty.
    x, narrow = _normal(rng, _LARGE_TILE, 256), random_weights(rng, format, 131, 256)
    for tile, name in (0, "first"), (-1, "last"):
        call = partial(chains.steady_product, x, narrow, tile)
        yield Case(f"matmul {format.name} in the {name} tile", tolerance.product, call)
    info = format_info(format)
    # Groups of 32 are kept whole, which gives the tuned kernels a short last block.
    in_groups = MatrixLayout.packed(format, 1, info.column_step, 2 * _GROUP).group == _GROUP
    odd_width = round_up(_ODD_WIDTH, max(info.column_step, _GROUP if in_groups else 1))
    if odd_width % _LANES_WIDTH:
        odd = random_weights(rng, format, 67, odd_width)
        yield from (case(odd, rows) for rows in (1, 37))
    if not info.is_rotated:  # rotated rows cannot be a table
        call = partial(ops.embed, weights, [200, 0, 77])
        yield Case(f"embed {format.name}", IN_FLOAT32.product, call)


def _block_products(
    rng: Random, format: Format, tolerance: Tolerance, in_every_kernel: bool
) -> Iterator[Case]:
    """GGUF's and MLX's formats are many, so their matrices are small."""
    cols = round_up(_LANES_WIDTH + _GROUP, format_info(format).column_step)
    weights = random_weights(rng, format, 35, cols)
    yield Case(f"embed {format.name}", IN_FLOAT32.product, partial(ops.embed, weights, [34, 0]))
    for rows in (1, 3, 11) if in_every_kernel else (1,):
        call = partial(ops.matmul, _normal(rng, rows, cols), weights)
        yield Case(f"matmul {format.name} {rows}x{cols}x35", tolerance.product, call)
    if in_every_kernel:
        for tile, name in (0, "first"), (-1, "last"):
            call = partial(chains.steady_product, _normal(rng, 5, cols), weights, tile)
            yield Case(f"matmul {format.name} in the {name} tile", tolerance.product, call)


def _products_after(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    weights = random_weights(rng, Format.Q4, 67, 1280)
    for name in "norm", "gate":
        for rows in 1, 2:
            call = partial(chains.product_after, name, _normal(rng, 2, rows, 1280), weights)
            yield Case(f"matmul {rows} after a {name}", tolerance.product, call)
    for rows in 1, 9:
        call = partial(ops.matmul, _normal(rng, rows, 1280), weights)
        yield Case(f"matmul {rows} alone", tolerance.product, call)
    for tile, name in (0, "first"), (-1, "last"):
        call = partial(chains.steady_product, _normal(rng, 5, 1280), weights, tile)
        yield Case(f"matmul 5 in the {name} tile", tolerance.product, call)


def _routers(rng: Random) -> Iterator[Case]:
    """The scores lie on a grid, with some equal, so that no choice hangs on a rounding."""
    bias = rng.integers(2, size=_K3_EXPERTS) / 16
    for rows in 1, 9:
        logits = rng.integers(-256, 256, (rows, _K3_EXPERTS)) / 128
        call = partial(ops.route, logits, 16, bias=bias, scale=2.5)
        yield Case(f"route sigmoid {rows}x{_K3_EXPERTS}", IN_FLOAT32.product, call)
        call = partial(ops.route, logits[:, :37], 8, scoring="softmax")
        yield Case(f"route softmax {rows}x37", IN_FLOAT32.product, call)
        call = partial(call, normalize=False)
        yield Case(f"route softmax over all {rows}x37", IN_FLOAT32.product, call)


def _experts(rng: Random, format: Format, tolerance: Tolerance) -> Iterator[Case]:
    width, hidden = 256, round_up(96, format_info(format).column_step)
    shapes = (hidden, width), (hidden, width), (width, hidden)
    experts = {
        id_: ops.Expert(*(random_weights(rng, format, *shape) for shape in shapes))
        for id_ in (0, 7, 300, _K3_EXPERTS - 1)
    }
    for rows in _ROW_COUNTS:
        ids = np.stack([rng.permutation(list(experts))[:3] for _ in range(rows)])
        inputs = _normal(rng, rows, width), ids, rng.uniform(0.1, 1, ids.shape)
        caps = (4.0, 25.0) if format == Format.MXFP4 else None  # as in Kimi K3
        call = partial(_in_two_lots, inputs, experts, caps)
        yield Case(f"experts {format.name} {rows}x{width}", tolerance.two_products, call)


def _lots(rng: Random, tolerance: Tolerance) -> Case:
    rows, top_k, count, width = LOT_SLOTS // 8 + 1, 8, 20, 32
    experts = [
        ops.Expert(*(random_weights(rng, Format.Q4, width, width) for _ in range(3)))
        for _ in range(count)
    ]
    ids = np.argsort(rng.random((rows, count)))[:, :top_k].astype(np.int32)
    weights = rng.random(ids.shape, np.float32)
    call = partial(chains.streamed_experts, _normal(rng, rows, width), ids, weights, experts)
    return Case(f"experts in lots {rows}x{width}", tolerance.two_products, call)


def _biased_experts(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    experts = [
        ops.Expert(*(random_weights(rng, Format.Q4, 64, 64) for _ in range(3))) for _ in "ab"
    ]
    for rows in 1, 5, 12, 70:
        ids = np.argsort(rng.random((rows, 2))).astype(np.int32)
        inputs = _normal(rng, rows, 64), ids, rng.random(ids.shape, np.float32)
        call = partial(chains.streamed_experts, *inputs, experts, _normal(rng, 2, 3 * 64))
        yield Case(f"experts with biases {rows}x64", tolerance.two_products, call)


def _in_two_lots(
    inputs: tuple[NDArray[Any], NDArray[Any], NDArray[Any]],
    experts: dict[int, ops.Expert],
    caps: tuple[float, float] | None,
    *,
    backend: Backend,
) -> NDArray[np.float32]:
    """As when some experts are in the cache and the others come from disk."""
    at_hand = dict(list(experts.items())[::2])
    pending = ops.moe_block_begin(*inputs, at_hand, situ_caps=caps, backend=backend)
    return ops.moe_block_end(pending, experts)


def _caches(rng: Random) -> Iterator[Case]:
    x, cache = _normal(rng, 5, 2, 66), _normal(rng, 2, 40, 66 + 23)
    calls = {
        "rope": partial(ops.rope, x, 999_999),
        "rope interleaved": partial(ops.rope, x, 3, interleaved=True),
        "kv_write": partial(ops.kv_write, cache, x, _normal(rng, 5, 2, 23), 15),
        "kv_clear": partial(ops.kv_clear, cache, 5, 20),
    }
    for name, call in calls.items():
        yield Case(name, IN_FLOAT32.product, call)


def _attention(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    # Heads, key width, key/value heads, entry width, and the latent's width if there is one.
    kinds = {
        "grouped": (4, 64, 2, 128, None),
        "grouped odd": (6, 56, 2, 56 + 24, None),
        "latent": (3, 576, 1, 576, 512),
    }
    for kind, (heads, key_dim, kv_heads, entry, latent_dim) in kinds.items():
        cache = _normal(rng, kv_heads, 400, entry)
        for rows, position in (1, 390), (19, 0), (19, 250):
            q = _normal(rng, rows, heads, key_dim)
            call = partial(
                ops.attention, q, cache, position, scale=key_dim**-0.5, latent_dim=latent_dim
            )
            yield Case(f"attention {kind} {rows} at {position}", tolerance.two_products, call)


def _sparse_attention(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    """The indexer's inputs are small integers, so that no choice hangs on a rounding."""
    keys, cache = rng.integers(-3, 4, (400, 32)), _normal(rng, 1, 400, 72)
    for rows, position, heads in (1, 390, 20), (5, 137, 4):
        q, weights = rng.integers(-3, 4, (rows, heads, 32)), rng.integers(-3, 4, (rows, heads))
        select = partial(ops.index_select, q, weights, keys, position, 140)
        yield Case(f"index_select {rows} at {position}", 0, select)
        call = partial(ops.attention, _normal(rng, rows, heads, 72), cache, position, scale=0.1)
        call = partial(call, latent_dim=64, selected=select())
        yield Case(f"attention sparse {rows} at {position}", tolerance.two_products, call)


def _kda(rng: Random) -> Iterator[Case]:
    for rows, heads, dim in (1, 2, 128), (19, 2, 128), (1, 3, 40), (7, 3, 40):
        inner = heads * dim
        state, qkv = _normal(rng, heads, dim, dim), _normal(rng, rows, 3 * inner)
        window, taps = _normal(rng, 3, 3 * inner), _normal(rng, 4, 3 * inner)
        q, k, v = _normal(rng, 3, rows, heads, dim) / np.sqrt(dim)
        decay, beta = rng.random((rows, heads, dim)), rng.random((rows, heads))
        step: dict[str, Any] = {
            "decay_logits": _normal(rng, rows, inner),
            "beta_logits": _normal(rng, rows, heads),
            "gate_logits": _normal(rng, rows, inner),
            "decay_bias": _normal(rng, inner),
            "a_log": _normal(rng, heads),
            "norm_weight": _normal(rng, dim),
        }
        calls: dict[str, Callable[..., Any]] = {
            "kda_conv_silu": partial(ops.kda_conv_silu, qkv, window, taps),
            "kda_l2_norm": partial(ops.kda_l2_norm, q, k),
            "kda_state": partial(ops.kda_state, state, q, k, v, decay, beta),
            "kda_step": partial(ops.kda_step, state, window, qkv, taps=taps, **step),
        }
        calls["kda_step unbounded"] = partial(calls["kda_step"], lower_bound=-np.inf)
        for name, call in calls.items():
            yield Case(f"{name} {rows}x{heads}x{dim}", IN_FLOAT32.two_products, call)


def _spans(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    """Three sequences at once. What goes into a cache suits a half, so its type changes nothing."""
    starts = [127, 3, 300]

    def halves(*shape: int) -> NDArray[np.float32]:
        return _normal(rng, *shape).astype(np.float16).astype(np.float32)

    def integers(*shape: int) -> NDArray[np.float32]:
        return rng.integers(-3, 4, shape).astype(np.float32)

    def paged(name: str, bound: float, call: Callable[..., Any]) -> Iterator[Case]:
        def in_halves(backend: Backend) -> Any:
            return call(
                page_type=PageType.FLOAT32 if backend.exact else PageType.HALF, backend=backend
            )

        yield Case(f"{name} in pages", bound, partial(call, page_type=PageType.FLOAT32))
        yield Case(f"{name} in half pages", bound, in_halves)

    words = rng.integers(-(2**31), 2**31, (3, 300), np.int32)
    yield Case("copy", 0, partial(batched.copy, words))
    x, caches = halves(6, 2, 24), halves(3, 2, 384, 48)
    yield Case("rope in spans", IN_FLOAT32.product, partial(batched.rope, x, starts))
    yield from paged("kv_write", 0, partial(batched.kv_write, caches, x, -x, starts))
    # With a 127 in each 32 numbers, these lose nothing in 8 bits.
    on_grid = (rng.integers(-127, 128, caches.shape) / 64).astype(np.float32)
    on_grid[..., ::32] = 127 / 64
    keys, values = (part.copy() for part in np.split(on_grid[0, :, :6].swapaxes(0, 1), 2, axis=-1))
    write = partial(batched.kv_write, on_grid, keys, values, starts)
    yield Case("kv_write in 8-bit pages", 0, partial(_over_8_bits, write))
    for rows in 1, 9:
        q = _normal(rng, 3 * rows, 4, 24)
        call = partial(batched.attention, q, caches, starts, scale=0.2)
        yield from paged(f"attention 3x{rows}", tolerance.two_products, call)
        call = partial(_over_8_bits, partial(batched.attention, q, on_grid, starts, scale=0.2))
        yield Case(f"attention 3x{rows} in 8-bit pages", tolerance.two_products, call)
    scored = integers(6, 4, 32), integers(6, 4), integers(3, 384, 32)
    yield from paged("index_select", 0, partial(batched.index_select, *scored, starts, 100))
    shapes = (6, 240), (6, 80), (6, 2), (6, 80), (4, 240), (1, 80), (1, 2), (1, 40)
    inputs = [_normal(rng, *shape) for shape in shapes]
    step = partial(batched.kda_step, _normal(rng, 3, 2, 40, 40), _normal(rng, 3, 3, 240), inputs)
    for name, advance in ("in slots", True), ("without advancing", False):
        yield Case(f"kda_step {name}", IN_FLOAT32.two_products, partial(step, advance=advance))


def _over_8_bits(call: Callable[..., Any], *, backend: Backend) -> Any:
    return call(page_type=PageType.FLOAT32 if backend.exact else PageType.INT8, backend=backend)


def _variants(rng: Random) -> Iterator[Case]:
    x, y = 4 * _normal(rng, 2, 6, 72)
    logits = rng.permuted(np.tile(np.linspace(-2, 2, 40, dtype=np.float32), (3, 1)), axis=1)
    convolve = partial(batched.short_conv, _normal(rng, 2, 3, 72))
    shapes = (6, 160), (6, 2), (6, 2), (6, 80), (4, 240), (1, 2), (1, 2), (1, 40)
    inputs = [_normal(rng, *shape) for shape in shapes]
    step = partial(batched.kda_step, _normal(rng, 3, 2, 40, 40), _normal(rng, 3, 3, 240), inputs)
    calls: dict[str, Callable[..., Any]] = {
        "add a bias": partial(variants.add_bias, x, y[0]),
        "clamp softly": partial(variants.soft_clamp, x, 3.0),
        "gelu gate": partial(variants.gate, x, y, GELU),
        "limited gate": partial(variants.gate, x, y, limited_silu(3.0)),
        "gate of one column": partial(variants.gate, x[:, :1].copy(), y, SIGMOID),
        "gate of one row": partial(variants.gate, x[:1], y, PRODUCT),
        "position_scale": partial(batched.position_scale, x, [3, 98, 999_999], 0.1, 100.0),
        "route with shared": partial(variants.route_with_shared, logits, 5, 2, x[0, :40]),
        "short_conv": partial(convolve, np.vstack([x, y]), y[:4], advance=True),
        "short_conv of one row": partial(convolve, x[:2], y[:4], advance=True),
        "short_conv without advancing": partial(convolve, x, y[:4], advance=False),
        "kda_step with shared keys": partial(step, advance=True, silu_gate=True),
    }
    for name, call in calls.items():
        yield Case(name, IN_FLOAT32.two_products, call)


def _local_attention(rng: Random, tolerance: Tolerance) -> Iterator[Case]:
    caches = _normal(rng, 2, 2, 384, 48).astype(np.float16).astype(np.float32)
    sinks = 2 + _normal(rng, 4)

    def attend(q: NDArray[np.float32], *, backend: Backend, **options: Any) -> Any:
        options["page_type"] = PageType.FLOAT32 if backend.exact else PageType.HALF
        return batched.attention(q, caches, [3, 300], scale=0.2, backend=backend, **options)

    for rows in 1, 20:
        call = partial(attend, _normal(rng, 2 * rows, 4, 24), window=50, sinks=sinks)
        yield Case(f"attention 2x{rows} in a window", tolerance.two_products, call)
        call = partial(call, distance_bias=_normal(rng, 2 * rows, 4, 30))
        yield Case(f"attention 2x{rows} with a bias", tolerance.two_products, call)


def _chains(rng: Random) -> Iterator[Case]:
    shapes = (2 * 3, 2104), (2, 3), (2, 2104), (1, 2104)
    call = partial(chains.sum_and_norm, *(_normal(rng, *shape) for shape in shapes))
    yield Case("sum of experts, add and norm", IN_FLOAT32.two_products, call)
    caches, (keys, values) = _normal(rng, 2, 2, 256, 48), _normal(rng, 2, 4, 2, 24)
    call = partial(chains.cache_keys, caches, keys, values, _normal(rng, 1, 48), [127, 3])
    call = partial(call, page_type=PageType.FLOAT32)
    yield Case("norm, rope and kv_write", IN_FLOAT32.two_products, call)


def _draw(rng: Random) -> Case:
    requests = [DrawRequest(0.7, rng.random(8).tolist(), 5000, [7, 4100]) for _ in range(2)]
    call = partial(chains.draw, 3 * _normal(rng, 2, 5003), requests)
    return Case("draw", IN_FLOAT32.product, call)


def _denormals(rng: Random) -> Iterator[Case]:
    """A device that keeps them is within any tolerance, but lacks the CPU's bits."""
    x, y = _normal(rng, 2, 1, 64)
    x[:, ::2] *= 1e-30
    y[:, ::2] *= 1e-10
    yield Case("denormal products", IN_FLOAT32.product, partial(variants.gate, x, y, PRODUCT))
    tiny = x * y
    yield Case("denormal inputs", IN_FLOAT32.product, partial(ops.add, tiny, tiny))
