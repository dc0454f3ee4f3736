"""Inkling: a bias by distance in place of RoPE, short convolutions, and weighted shared experts."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Annotated, Any, NamedTuple

import numpy as np

from colibri_py._native import Scoring
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.config import NoBias
from colibri_py.nn.decoder import DecoderConfig, Mlp, layer_name
from colibri_py.nn.kda import Taps
from colibri_py.nn.layers import Norm, Vocabulary
from colibri_py.nn.moe import RoutedExperts, link, stacked_experts
from colibri_py.runtime.graph import PRODUCT, SILU, Graph, TensorLike
from colibri_py.runtime.handles import Cache, Recurrent
from colibri_py.runtime.moe_block import Router
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Count,
    ExpertCount,
    Integer,
    Items,
    Kinds,
    LayerCount,
    Positions,
    Positive,
    Size,
    only,
    spelled,
)
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.manifest import Array, Formula
from colibri_py.weights.matrices import Part, Precision

_Always = Annotated[bool, only(True, reason="only true is supported")]
_Stack = Callable[[int], ExpertParts]


class InklingConfig(DecoderConfig):
    """Keys that begin with `swa_` are for the layers with a window."""

    vocab_size: Size = 201024  # once the config is read, without the rows that only pad
    padded_vocab_size: Annotated[Size, spelled("vocab_size")] = 201024
    unpadded_vocab_size: Size | None = None
    hidden_size: Size = 6144
    num_hidden_layers: LayerCount = 66
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Annotated[
        Positions, spelled("model_max_length", "max_position_embeddings")
    ] = 131072
    logits_mup_width_multiplier: Annotated[
        Positive, spelled("embedding_multiplier", "logits_mup_width_multiplier")
    ] = 24.0
    conv_kernel_size: Annotated[Taps, spelled("sconv_kernel_size", "conv_kernel_size")] = 4

    num_attention_heads: Size = 64
    num_key_value_heads: Size = 8
    head_dim: Size = 128
    swa_num_attention_heads: Size = 64
    swa_num_key_value_heads: Size = 16
    swa_head_dim: Size = 128
    sliding_window_size: Annotated[Size, spelled("sliding_window", "sliding_window_size")] = 512
    local_layer_ids: Items[Integer] | None = None
    d_rel: Size = 16
    rel_extent: Size = 1024
    log_scaling_n_floor: Positions | None = None
    log_scaling_alpha: float = 0.1

    mlp_layer_types: Kinds | None = None
    dense_mlp_idx: Count = 0
    dense_intermediate_size: Size | None = None
    intermediate_size: Size = 24576
    moe_intermediate_size: Size = 3072
    n_routed_experts: Annotated[ExpertCount, spelled("num_local_experts", "n_routed_experts")] = 256
    num_experts_per_tok: Size = 6
    n_shared_experts: ExpertCount = 2
    route_scale: float = 8.0

    quantization_config: Annotated[
        Any, only(None, reason="use the BF16 release, with --bits"), EMPTY_IS_ABSENT
    ] = None
    q_bias: NoBias = False
    o_bias: NoBias = False
    use_embed_norm: _Always = True
    use_sconv: _Always = True
    use_gate_bias: _Always = True
    use_global_scale: _Always = True
    norm_after_topk: _Always = True
    shared_expert_sink: _Always = True
    gate_activation: Annotated[str, only("sigmoid")] = "sigmoid"
    final_logit_softcapping: Annotated[Any, only(0, reason="a cap is not supported")] = 0

    def model_post_init(self, context: object) -> None:
        self.vocab_size = min(self.vocab_size, self.unpadded_vocab_size or self.vocab_size)
        if self.dense_intermediate_size:  # A release gives the experts' width the shorter name.
            self.moe_intermediate_size = self.intermediate_size
            self.intermediate_size = self.dense_intermediate_size

    def has_window(self, index: int) -> bool:
        if self.layer_types is not None:
            return self.layer_kinds("layer_types", ("hybrid", "hybrid_sliding"))[index] != "hybrid"
        if self.local_layer_ids is not None:
            return index in self.local_layer_ids
        return bool((index + 1) % 6)

    def is_dense(self, index: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.layer_kinds("mlp_layer_types", ("dense", "sparse"))[index] == "dense"
        return index < self.dense_mlp_idx


class _Names(NamedTuple):
    """What a checkpoint calls its tensors. The defaults are those of the release."""

    embedding: str = "model.embed"
    embedding_norm: str = "model.embed_norm"
    head: str = "model.unembed"
    attention: str = "attn"
    attention_norm: str = "attn_norm"
    mlp_norm: str = "mlp_norm"
    query: str = "wq_du"
    key: str = "wk_dv"
    value: str = "wv_dv"
    relative: str = "wr_du"
    output: str = "wo_ud"
    filters: str = "weight"
    router_bias: str = "bias"


_RELEASE = _Names()
_TRANSFORMERS = _Names(
    embedding="model.embed_tokens",
    embedding_norm="model.embed_tokens.embed_norm",
    head="lm_head",
    attention="self_attn",
    attention_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    query="q_proj",
    key="k_proj",
    value="v_proj",
    relative="r_proj",
    output="o_proj",
    filters="conv1d.weight",
    router_bias="e_score_correction_bias",
)


class _ShortConv:
    """Adds to each channel a mix of its latest values. `channels` is for each of `tensors`."""

    def __init__(
        self, config: InklingConfig, weights: Weights, channels: int, *tensors: str
    ) -> None:
        def side_by_side(*filters: Floats) -> Floats:
            return np.concatenate(filters)[:, 0].T

        taps, width = config.conv_kernel_size, channels * len(tensors)
        stored = (Array(name, (channels, 1, taps)) for name in tensors)
        self._taps = weights.tensor(taps, width, side_by_side, *stored)
        self._window = Recurrent(taps - 1, width)
        weights.state(self._window)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.short_conv(x, self._taps, self._window)


class _Attention:
    def __init__(self, config: InklingConfig, weights: Weights, names: _Names, index: int) -> None:
        name, width = f"{layer_name(index)}.{names.attention}", config.hidden_size
        window = config.sliding_window_size if config.has_window(index) else None
        kind = "swa_" if window else ""
        self._heads = heads = getattr(config, f"{kind}num_attention_heads")
        self._kv_heads = kv_heads = getattr(config, f"{kind}num_key_value_heads")
        self._dim = dim = getattr(config, f"{kind}head_dim")
        if heads % kv_heads:
            reason = f"it must divide the {heads} query heads"
            raise config.refuse(f"{kind}num_key_value_heads", reason)
        self._floor = None if window else config.log_scaling_n_floor
        self._slope = config.log_scaling_alpha

        self._query = weights.matrix(Part(f"{name}.{names.query}", heads * dim, width))
        # These are small, and their errors reach many scores.
        self._key_value_relative = weights.matrix(
            Part(f"{name}.{names.key}", kv_heads * dim, width),
            Part(f"{name}.{names.value}", kv_heads * dim, width),
            Part(f"{name}.{names.relative}", heads * config.d_rel, width),
            precision=Precision.SENSITIVE,
        )
        self._output = weights.matrix(Part(f"{name}.{names.output}", width, heads * dim))
        extent = window or config.rel_extent
        stored = Array(f"{name}.rel_logits_proj.proj", (config.d_rel, extent))
        self._by_distance = weights.derived_matrix(
            Part(f"{name}.by_distance", extent, config.d_rel),
            Formula((stored,), np.transpose),
            Precision.FULL,
        )
        filters = (f"{name}.{part}_sconv.{names.filters}" for part in "kv")
        self._conv = _ShortConv(config, weights, kv_heads * dim, *filters)
        self._query_norm = Norm(weights, f"{name}.q_norm", dim, config.rms_norm_eps)
        self._key_norm = Norm(weights, f"{name}.k_norm", dim, config.rms_norm_eps)
        self._cache = Cache(kv_heads, 2 * dim, window=window)
        weights.state(self._cache)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads, kv_heads, dim = self._heads, self._kv_heads, self._dim
        extent, d_rel = self._by_distance.rows, self._by_distance.cols
        q = self._query_norm(g, g.matmul(x, self._query))
        projected = g.matmul(x, self._key_value_relative)
        key_value, relative = projected.split(2 * kv_heads * dim, heads * d_rel)
        k, v = self._conv(g, key_value).split(kv_heads * dim, kv_heads * dim)
        g.kv_write(self._key_norm(g, k), v, self._cache, kv_heads=kv_heads)
        if self._floor:  # A score is linear in these two, so scaling them scales it.
            q, relative = (g.position_scale(t, self._slope, self._floor) for t in (q, relative))
        bias = g.matmul(g.contiguous(relative).with_cols(d_rel), self._by_distance)
        attended = g.attention(
            q,
            self._cache,
            heads=heads,
            kv_heads=kv_heads,
            values=range(dim, 2 * dim),
            scale=1 / dim,
            distance_bias=bias.with_cols(heads * extent),
        )
        return g.matmul(attended, self._output)


def _interleaved(
    inputs: str, outputs: str, stack: tuple[int, ...], width: int, hidden: int, index: int
) -> ExpertParts:
    """One of a stack of MLPs, which have gate and up as alternate rows."""
    gate_or_up = partial(Part, inputs, hidden, width, (*stack, 2 * hidden, width), row_step=2)
    return ExpertParts(
        gate=gate_or_up(first_row=2 * index * hidden),
        up=gate_or_up(first_row=2 * index * hidden + 1),
        down=Part(outputs, width, hidden, (*stack, width, hidden), index * width),
    )


def _apart(name: str, stack: tuple[int, ...], width: int, hidden: int, index: int) -> ExpertParts:
    """One of a stack of MLPs, which have a tensor for each of gate, up and down."""

    def part(role: str, rows: int, cols: int) -> Part:
        return Part(f"{name}.{role}_proj", rows, cols, (*stack, rows, cols), index * rows)

    gate, up = part("gate", hidden, width), part("up", hidden, width)
    return ExpertParts(gate=gate, up=up, down=part("down", width, hidden))


class _WeightedMlp:
    def __init__(self, weights: Weights, parts: ExpertParts) -> None:
        self.matrices = weights.matrix(parts.gate, parts.up), weights.matrix(parts.down)

    def __call__(self, g: Graph, x: Tensor, weight: TensorLike) -> Tensor:
        """`weight` is one number, or one for each row."""
        gate_up, down = self.matrices

        def tile(x: Tensor) -> Tensor:
            gate, up = g.matmul(x, gate_up).split(down.cols, down.cols)
            return g.matmul(g.gate(gate, up, SILU), down)

        return g.gate(weight, g.in_tiles(tile, x), PRODUCT)


def _dense(config: InklingConfig, weights: Weights, names: _Names, name: str) -> Mlp:
    shape = (), config.hidden_size, config.intermediate_size
    if names is _RELEASE:
        parts = _interleaved(f"{name}.w13_dn", f"{name}.w2_md", *shape, 0)
    else:
        parts = _apart(name, *shape, 0)
    return partial(_WeightedMlp(weights, parts), weight=weights.vector(f"{name}.global_scale", 1))


class _Moe:
    """The router's last rows weigh the shared experts, against the routed ones that it chose."""

    def __init__(self, config: InklingConfig, weights: Weights, names: _Names, name: str) -> None:
        count, shared = config.n_routed_experts, config.n_shared_experts
        top_k, width = config.num_experts_per_tok, config.hidden_size
        if top_k > count:
            raise config.refuse("num_experts_per_tok", f"there are only {count} experts")
        shape = width, config.moe_intermediate_size
        if names is _RELEASE:
            tensors = f"{name}.experts.w13_weight", f"{name}.experts.w2_weight"
            routed: _Stack = partial(_interleaved, *tensors, (count,), *shape)
            stem = f"{name}.shared_experts.shared"
            tensors = f"{stem}_w13_weight", f"{stem}_w2_weight"
            always = partial(_interleaved, *tensors, (shared,), *shape)
        else:
            tensors = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
            routed = stacked_experts(*tensors, count, *shape)
            always = partial(_apart, f"{name}.shared_experts", (shared,), *shape)

        rows = count + shared
        matrix = weights.matrix(Part(f"{name}.gate", rows, width), precision=Precision.FULL)
        bias = weights.vector(f"{name}.gate.{names.router_bias}", count)
        scale = Array(f"{name}.gate.global_scale", (1,))
        self.routed = RoutedExperts(
            Router(matrix, top_k, Scoring.SIGMOID, bias, shared=shared),
            weights.experts(count, top_k, routed),
            SILU,
            scale=config.route_scale,
            expert_scales=weights.tensor(1, rows, partial(np.repeat, repeats=rows), scale),
        )
        self._shared = [_WeightedMlp(weights, always(index)) for index in range(shared)]
        for expert in self._shared:
            weights.manifest.shared_experts += expert.matrices

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        block = self.routed.begin(g, x, x)
        shares = block.routing.shared_weights
        assert shares is not None
        outputs = (mlp(g, x, shares.columns(i, 1)) for i, mlp in enumerate(self._shared))
        shared = reduce(g.add, outputs)  # while missing experts load
        return g.add(g.moe_block_end(block), shared)


class _Layer:
    def __init__(self, config: InklingConfig, weights: Weights, names: _Names, index: int) -> None:
        name, width = layer_name(index), config.hidden_size
        norm = partial(Norm, weights, width=width, epsilon=config.rms_norm_eps)
        conv = partial(_ShortConv, config, weights, width)
        self._attention_norm = norm(f"{name}.{names.attention_norm}")
        self._attention = _Attention(config, weights, names, index)
        self._attention_conv = conv(f"{name}.attn_sconv.{names.filters}")
        self._mlp_norm = norm(f"{name}.{names.mlp_norm}")
        mlp = _dense if config.is_dense(index) else _Moe
        self.mlp = mlp(config, weights, names, f"{name}.mlp")
        self._mlp_conv = conv(f"{name}.mlp_sconv.{names.filters}")

    def __call__(self, g: Graph, hidden: Tensor) -> Tensor:
        x = g.tap("nrm_attn", self._attention_norm(g, hidden))
        attended = g.tap("att", g.in_tiles(partial(self._attention, g), x))
        hidden = g.add(hidden, self._attention_conv(g, attended))
        x = g.tap("nrm_mlp", self._mlp_norm(g, hidden))
        mixed = g.tap("mlp", self.mlp(g, x))
        return g.tap("hidden", g.add(hidden, self._mlp_conv(g, mixed)))


class _UnpaddedVocabulary(Vocabulary):
    """The rows past the last token are never read, so they have no logits and cannot be drawn."""

    def __init__(self, config: InklingConfig, weights: Weights, names: _Names) -> None:
        self.size, width = config.vocab_size, config.hidden_size
        tokens = partial(Part, rows=self.size, cols=width, within=(config.padded_vocab_size, width))
        self.embedding = weights.matrix(tokens(names.embedding), precision=Precision.SENSITIVE)
        self.head = weights.matrix(tokens(names.head), precision=Precision.SENSITIVE)


class Inkling:
    dense_limit: int | None = None

    def __init__(self, config: InklingConfig, weights: Weights) -> None:
        names = _RELEASE if weights.has(f"{_RELEASE.embedding_norm}.weight") else _TRANSFORMERS
        norm = partial(Norm, weights, width=config.hidden_size, epsilon=config.rms_norm_eps)
        self.vocabulary: Vocabulary = _UnpaddedVocabulary(config, weights, names)
        self._embedding_norm = norm(names.embedding_norm)
        self._layers = []
        for index in config.layer_indices:
            with weights.layer(index):
                self._layers.append(_Layer(config, weights, names, index))
        link(layer.mlp.routed for layer in self._layers if isinstance(layer.mlp, _Moe))
        self._norm = norm("model.norm")
        self._logit_factor = 1 / config.logits_mup_width_multiplier

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        hidden = self._embedding_norm(g, g.embed(self.vocabulary.embedding, ids))
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                hidden = layer(g, hidden)
        x = g.tap("final_norm", self._norm(g, g.outputs(hidden)))
        return g.matmul(g.scale(x, self._logit_factor), self.vocabulary.head)


FAMILY = Family(
    InklingConfig, Inkling, ChatFacts("Inkling", syntax="inkling"), stray_eos_token_id=2
)
