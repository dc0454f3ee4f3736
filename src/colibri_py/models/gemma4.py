"""Gemma 4: windows between global layers of wider heads, and a dense block beside any experts."""

from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from colibri_py._native import Scoring
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import layer_name
from colibri_py.nn.layers import GatedMlp, Linear, Norm, Vocabulary
from colibri_py.nn.moe import RoutedExperts, link, stacked_experts
from colibri_py.nn.rope import Rope, RopeByKindConfig
from colibri_py.runtime.graph import GELU, PRODUCT, SILU, Graph
from colibri_py.runtime.handles import Cache
from colibri_py.runtime.moe_block import Router
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Count,
    ExpertCount,
    LayerCount,
    Positions,
    Positive,
    Section,
    Size,
    only,
)
from colibri_py.weights.manifest import Array, Formula
from colibri_py.weights.matrices import Part, Precision

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ACTIVATIONS = {"gelu_pytorch_tanh": GELU, "gelu_new": GELU, "silu": SILU, "swish": SILU}
_DEFAULT_ROPE = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
}


class _Heads(Section):
    """What a layer may have of its own."""

    head_dim: Size | None = None
    num_key_value_heads: Size | None = None

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        if others := [key for key in values if key not in cls.model_fields]:
            raise ValueError(f"{others[0]} is not supported for a single layer")
        return values


class Gemma4Config(RopeByKindConfig):
    vocab_size: Size = 262144
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 30
    hidden_activation: Annotated[
        str, only(*_ACTIVATIONS, reason="only tanh GELU and SiLU are supported")
    ] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True
    final_logit_softcapping: Positive | None = None

    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: Size = 256
    num_global_key_value_heads: Size | None = None
    global_head_dim: Size = 512
    per_layer_config: dict[Annotated[int, Field(strict=False)], _Heads] | None = None
    attention_k_eq_v: bool = False
    attention_bias: bool = False
    sliding_window: Size = 512
    gguf_rope_divisors: bool = False  # a tensor says which pairs the global layers turn
    use_bidirectional_attention: Annotated[
        str | None, only("vision", reason="only causal attention is supported")
    ] = None

    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    # The small models, E2B and E4B, have both.
    hidden_size_per_layer_input: Annotated[
        Count, only(0, reason="per-layer inputs are not supported"), Field(validate_default=True)
    ] = 256
    num_kv_shared_layers: Annotated[
        Count, only(0, reason="layers that share keys are not supported")
    ] = 0

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"rope_parameters": _DEFAULT_ROPE} | values

    def kind(self, index: int) -> str:
        """The last layer is global, whatever the list says."""
        if self.layer_types is None:
            kind = _SLIDING if (index + 1) % 6 else _FULL
        else:
            kind = self.layer_kinds("layer_types", (_SLIDING, _FULL))[index]
        return _FULL if index == self.num_hidden_layers - 1 else kind

    def key_heads(self, index: int) -> tuple[int, int]:
        """How many a layer has, and the width of each of its heads."""
        count, dim = None, None
        keys = "num_global_key_value_heads", "global_head_dim"
        if self.per_layer_config is not None:
            keys = "per_layer_config", "per_layer_config"
            if not all(0 <= layer < self.num_hidden_layers for layer in self.per_layer_config):
                raise self.refuse(keys[0], f"there are {self.num_hidden_layers} layers")
            if own := self.per_layer_config.get(index):
                count, dim = own.num_key_value_heads, own.head_dim
        elif self.kind(index) == _FULL:
            count = self.num_global_key_value_heads if self.attention_k_eq_v else None
            dim = self.global_head_dim
        shape = count or self.num_key_value_heads, dim or self.head_dim
        if self.num_attention_heads % shape[0]:
            reason = f"key heads must divide the {self.num_attention_heads} query heads"
            raise self.refuse(keys[0] if count else "num_key_value_heads", reason)
        if shape[1] % 2:
            raise self.refuse(keys[1] if dim else "head_dim", "RoPE needs heads of an even width")
        return shape

    def for_experts(self, field: str) -> int:
        size: int | None = getattr(self, field)
        if size is None:
            raise self.refuse(field, "enable_moe_block needs it")
        return size


class _BareNorm:
    """An RMSNorm with no weight, of each `width` columns."""

    def __init__(self, weights: Weights, width: int, epsilon: float) -> None:
        self._ones = weights.tensor(1, width, partial(np.ones, width, np.float32))
        self._epsilon = epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        parts = g.contiguous(x).with_cols(self._ones.cols)
        return g.rms_norm(parts, self._ones, self._epsilon).with_cols(x.cols)


class _Attention:
    def __init__(self, config: Gemma4Config, weights: Weights, index: int) -> None:
        name, kind = f"{layer_name(index)}.self_attn", config.kind(index)
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self._heads = heads = config.num_attention_heads
        kv_heads, dim = config.key_heads(index)
        linear = partial(Linear, weights, biased=config.attention_bias)
        self._query = linear(Part(f"{name}.q_proj", heads * dim, width))
        # Such a layer's value is its key, as that is before its norm and RoPE.
        stored = "k" if config.attention_k_eq_v and kind == _FULL else "kv"
        parts = (Part(f"{name}.{letter}_proj", kv_heads * dim, width) for letter in stored)
        self._key_value = linear(*parts, precision=Precision.SENSITIVE)
        self._output = linear(Part(f"{name}.o_proj", width, heads * dim))
        self._query_norm = Norm(weights, f"{name}.q_norm", dim, epsilon)
        self._key_norm = Norm(weights, f"{name}.k_norm", dim, epsilon)
        self._value_norm = _BareNorm(weights, dim, epsilon)
        rotation = config.rotation(kind)
        divisors = "model.rope_divisors" if config.gguf_rope_divisors and kind == _FULL else None
        self._rope = Rope(rotation, weights, dim, divisors=divisors)
        self._scale = rotation.lengthening**2  # The width of a head does not scale the scores.
        self._cache = Cache(kv_heads, 2 * dim, config.sliding_window if kind == _SLIDING else None)
        weights.state(self._cache)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        cache, dim = self._cache, self._rope.dim
        q, both, cols = self._query(g, x), self._key_value(g, x), cache.heads * dim
        v = self._value_norm(g, both.columns(both.cols - cols, cols))
        q = self._rope(g, self._query_norm(g, q))
        k = self._rope(g, self._key_norm(g, both.columns(0, cols)))
        g.kv_write(k, v, cache, kv_heads=cache.heads)
        attended = g.attention(
            q,
            cache,
            heads=self._heads,
            kv_heads=cache.heads,
            values=range(dim, 2 * dim),
            scale=self._scale,
        )
        return self._output(g, attended)


def _routed(config: Gemma4Config, weights: Weights, name: str) -> RoutedExperts:
    count, top_k = config.for_experts("num_experts"), config.for_experts("top_k_experts")
    width, hidden = config.hidden_size, config.for_experts("moe_intermediate_size")
    if top_k > count:
        raise config.refuse("top_k_experts", f"there are only {count} experts")
    # With its norm's scale in its matrix, a router can guess from the input of the one before it.
    scaled = Formula(
        (
            Array(f"{name}.router.proj.weight", (count, width)),
            Array(f"{name}.router.scale", (width,)),
        ),
        lambda matrix, scale: matrix * (scale * width**-0.5),
    )
    part = Part(f"{name}.router.scaled_proj", count, width)
    router = Router(weights.derived_matrix(part, scaled, Precision.FULL), top_k, Scoring.SOFTMAX)
    parts = stacked_experts(
        f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj", count, width, hidden
    )
    return RoutedExperts(
        router,
        weights.experts(count, top_k, parts),
        _ACTIVATIONS[config.hidden_activation],
        expert_scales=weights.vector(f"{name}.router.per_expert_scale", count),
    )


def _layer_norm(config: Gemma4Config, weights: Weights, index: int, name: str) -> Norm:
    return Norm(weights, f"{layer_name(index)}.{name}", config.hidden_size, config.rms_norm_eps)


class _Mixture:
    """The experts and the dense block, side by side, each between norms of its own."""

    def __init__(self, config: Gemma4Config, weights: Weights, index: int, dense: GatedMlp) -> None:
        norm = partial(_layer_norm, config, weights, index)
        self.routed = _routed(config, weights, layer_name(index))
        self._dense = dense
        weights.manifest.shared_experts += dense.matrices
        self._before_router = _BareNorm(weights, config.hidden_size, config.rms_norm_eps)
        self._before_experts = norm("pre_feedforward_layernorm_2")
        self._after_experts = norm("post_feedforward_layernorm_2")
        self._after_dense = norm("post_feedforward_layernorm_1")

    def __call__(self, g: Graph, hidden: Tensor, dense_input: Tensor) -> Tensor:
        block = self.routed.begin(
            g, self._before_router(g, hidden), self._before_experts(g, hidden)
        )
        dense = self._after_dense(g, self._dense(g, dense_input))  # while missing experts load
        return g.add(dense, self._after_experts(g, g.moe_block_end(block)))


class _Layer:
    def __init__(self, config: Gemma4Config, weights: Weights, index: int) -> None:
        name, norm = layer_name(index), partial(_layer_norm, config, weights, index)
        self._attention = _Attention(config, weights, index)
        self._before_attention = norm("input_layernorm")
        self._after_attention = norm("post_attention_layernorm")
        sizes = config.hidden_size, config.intermediate_size
        self._mlp = GatedMlp(weights, f"{name}.mlp", *sizes, _ACTIVATIONS[config.hidden_activation])
        self._before_mlp = norm("pre_feedforward_layernorm")
        self._after_mlp = norm("post_feedforward_layernorm")
        self._scalar = weights.vector(f"{name}.layer_scalar", 1)
        self.mixture = None
        if config.enable_moe_block:
            self.mixture = _Mixture(config, weights, index, self._mlp)

    def __call__(self, g: Graph, hidden: Tensor) -> Tensor:
        x = g.tap("nrm_attn", self._before_attention(g, hidden))
        attended = g.in_tiles(partial(self._attention, g), x)
        hidden = g.add(hidden, g.tap("att", self._after_attention(g, attended)))
        x = g.tap("nrm_mlp", self._before_mlp(g, hidden))
        mixed = self.mixture(g, hidden, x) if self.mixture else self._mlp(g, x)
        hidden = g.add(hidden, g.tap("mlp", self._after_mlp(g, mixed)))
        return g.tap("hidden", g.gate(self._scalar, hidden, PRODUCT))


class Gemma4:
    dense_limit: int | None = None

    def __init__(self, config: Gemma4Config, weights: Weights) -> None:
        self.vocabulary = Vocabulary(config, weights)
        self._layers = []
        for index in config.layer_indices:
            with weights.layer(index):
                self._layers.append(_Layer(config, weights, index))
        link(layer.mixture.routed for layer in self._layers if layer.mixture)
        self._norm = Norm(weights, "model.norm", config.hidden_size, config.rms_norm_eps)
        self._logit_cap = config.final_logit_softcapping

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        hidden = g.embed(self.vocabulary.embedding, ids)
        hidden = g.scale(hidden, hidden.cols**0.5)
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                hidden = layer(g, hidden)
        x = g.tap("final_norm", self._norm(g, g.outputs(hidden)))
        logits = g.matmul(x, self.vocabulary.head)
        return g.clamp(logits, self._logit_cap, soft=True) if self._logit_cap else logits


FAMILY = Family(Gemma4Config, Gemma4, ChatFacts("Gemma 4", syntax="gemma4"), eos_token_id=1)
