"""Qwen3.5 and 3.6 without experts: Gated DeltaNet, and gated attention in every fourth layer."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from colibri_py.models.family import Family
from colibri_py.models.qwen3 import CHAT
from colibri_py.nn.decoder import Decoder, DecoderConfig, Mlp, Sublayers, layer_name
from colibri_py.nn.dense import DenseConfig, dense_mlp
from colibri_py.nn.gated_delta import GatedDelta, GatedDeltaConfig
from colibri_py.nn.gqa import Gqa, GqaConfig
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import LayerCount, Positions, Size


class HybridConfig(GqaConfig, GatedDeltaConfig, DecoderConfig):
    norm_offset: ClassVar[float] = 1
    turns_part: ClassVar[bool] = True

    vocab_size: Size = 248320
    num_attention_heads: Size = 16
    head_dim: Size | None = 256
    partial_rotary_factor: float = 0.25
    full_attention_interval: Size = 4
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Positions = 32768

    def is_linear(self, index: int) -> bool:
        if self.layer_types is None:
            return bool((index + 1) % self.full_attention_interval)
        kinds = self.layer_kinds("layer_types", ("linear_attention", "full_attention"))
        return kinds[index] == "linear_attention"


class DenseHybridConfig(HybridConfig, DenseConfig):
    hidden_size: Size = 4096
    intermediate_size: Size = 12288
    num_hidden_layers: LayerCount = 32
    num_key_value_heads: Size | None = 4


def hybrid(config: HybridConfig, weights: Weights, mlp: Callable[[int], Mlp]) -> Decoder:
    def sublayers(index: int) -> Sublayers:
        name = layer_name(index)
        if config.is_linear(index):
            return GatedDelta(config, weights, f"{name}.linear_attn"), mlp(index)
        return Gqa(config, weights, f"{name}.self_attn", normed="each", gated=True), mlp(index)

    return Decoder(config, weights, sublayers)


def _network(config: DenseHybridConfig, weights: Weights) -> Decoder:
    return hybrid(config, weights, partial(dense_mlp, config, weights))


FAMILY = Family(DenseHybridConfig, _network, CHAT)
