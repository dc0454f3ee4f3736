"""Granite MoE: grouped-query attention and SwiGLU experts, with four fixed multipliers."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, DecoderConfig, Mlp, Sublayers, layer_name
from colibri_py.nn.gqa import Gqa, GqaConfig, refuse_local_attention
from colibri_py.nn.moe import Moe, MoeConfig, RoutedExperts, softmax_router, stacked_experts
from colibri_py.runtime.graph import SILU, Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    ExpertCount,
    LayerCount,
    Positions,
    Positive,
    Size,
    spelled,
)


class GraniteBaseConfig(GqaConfig, DecoderConfig):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Positions = 2048


class GraniteConfig(GraniteBaseConfig, MoeConfig):
    num_experts: Annotated[ExpertCount, spelled("num_local_experts")] = 8
    num_experts_per_tok: Size = 2


def _moe(config: GraniteConfig, weights: Weights, index: int) -> Moe:
    name = f"{layer_name(index)}.block_sparse_moe"
    width, hidden = config.hidden_size, config.intermediate_size
    count = config.num_experts
    router = softmax_router(config, weights, f"{name}.router.layer", count)
    parts = stacked_experts(f"{name}.input_linear", f"{name}.output_linear", count, width, hidden)
    return Moe(RoutedExperts(router, weights.experts(count, router.top_k, parts), SILU))


class Granite(Decoder):
    """`mlp` makes each layer's feed-forward block."""

    def __init__(
        self, config: GraniteBaseConfig, weights: Weights, mlp: Callable[[int], Mlp]
    ) -> None:
        def sublayers(index: int) -> Sublayers:
            name = f"{layer_name(index)}.self_attn"
            return Gqa(config, weights, name, config.attention_multiplier), mlp(index)

        refuse_local_attention(config)
        self._embedding_factor = config.embedding_multiplier
        self._logit_divisor = config.logits_scaling
        super().__init__(config, weights, sublayers, config.residual_multiplier)

    def embed(self, g: Graph, ids: Tensor) -> Tensor:
        return g.scale(super().embed(g, ids), self._embedding_factor)

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        return g.scale(super().forward(g, ids), 1 / self._logit_divisor)


def _network(config: GraniteConfig, weights: Weights) -> Granite:
    return Granite(config, weights, partial(_moe, config, weights))


FAMILY = Family(GraniteConfig, _network, ChatFacts("Granite"), eos_token_id=2)
