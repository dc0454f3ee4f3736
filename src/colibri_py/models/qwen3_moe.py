"""Qwen3 MoE: Qwen3's attention, with a softmax over experts in place of most dense blocks."""

from functools import partial
from typing import Annotated

from pydantic import Field

from colibri_py.models.family import Family
from colibri_py.models.qwen3 import CHAT, Qwen3Config, qwen3_attention
from colibri_py.nn.decoder import Decoder, Sublayers, layer_name
from colibri_py.nn.dense import dense_mlp
from colibri_py.nn.moe import Moe, MoeConfig, RoutedExperts, qwen_experts, softmax_router
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Count,
    ExpertCount,
    Items,
    LayerCount,
    Size,
    spelled,
)


class Qwen3MoeConfig(Qwen3Config, MoeConfig):
    hidden_size: Size = 2048
    intermediate_size: Size = 6144
    num_hidden_layers: LayerCount = 24
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = None
    moe_intermediate_size: Size = 768
    num_experts: Annotated[ExpertCount, spelled("num_experts", "num_local_experts")] = 128
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: Items[Count] = Field(default_factory=list)

    def window_of(self, index: int) -> int | None:
        """Here a window applies to every layer, whatever layer_types says."""
        return self.window if self.has_window else None


def _sublayers(config: Qwen3MoeConfig, weights: Weights, index: int) -> Sublayers:
    attention = qwen3_attention(config, weights, index)
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return attention, dense_mlp(config, weights, index)
    name, count = f"{layer_name(index)}.mlp", config.num_experts
    router = softmax_router(config, weights, f"{name}.gate", count)
    parts = qwen_experts(weights, name, count, config.hidden_size, config.moe_intermediate_size)
    experts = weights.experts(count, router.top_k, parts)
    return attention, Moe(RoutedExperts(router, experts, SILU, config.norm_topk_prob))


def _network(config: Qwen3MoeConfig, weights: Weights) -> Decoder:
    return Decoder(config, weights, partial(_sublayers, config, weights))


FAMILY = Family(Qwen3MoeConfig, _network, CHAT)
