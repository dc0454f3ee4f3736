"""Qwen3.5 and 3.6 without experts: Gated DeltaNet, and gated attention in every fourth layer."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from colibri_py.models.family import Family
from colibri_py.models.qwen3 import CHAT
from colibri_py.nn.decoder import Decoder, DecoderConfig, Mlp, Sublayers, layer_name
from colibri_py.nn.dense import DenseConfig
from colibri_py.nn.gated_delta import GatedDelta, GatedDeltaConfig
from colibri_py.nn.gqa import Gqa, GqaConfig
from colibri_py.nn.head import Head, HeadNames
from colibri_py.nn.layers import GatedMlp
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import Count, LayerCount, Positions, Size

_HEAD = HeadNames(
    "mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
)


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
    mtp_num_hidden_layers: Count = 0
    mtp_use_dedicated_embeddings: bool = False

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


def hybrid(config: HybridConfig, weights: Weights, mlp: Callable[[Weights, str], Mlp]) -> Decoder:
    def full(weights: Weights, name: str, window: int | None = None) -> tuple[Gqa, Mlp]:
        own = f"{name}.self_attn"
        attention = Gqa(config, weights, own, normed="each", gated=True, window=window)
        return attention, mlp(weights, f"{name}.mlp")

    def sublayers(index: int) -> Sublayers:
        name = layer_name(index)
        if config.is_linear(index):
            return GatedDelta(config, weights, f"{name}.linear_attn"), mlp(weights, f"{name}.mlp")
        return full(weights, name)

    decoder = Decoder(config, weights, sublayers)
    if config.mtp_num_hidden_layers and not config.mtp_use_dedicated_embeddings:
        apart = weights.apart(config.mtp_num_hidden_layers)
        layer = partial(full, apart, _HEAD.layer)
        decoder.head = Head(config, apart, decoder.vocabulary, _HEAD, layer)
    return decoder


def _network(config: DenseHybridConfig, weights: Weights) -> Decoder:
    def mlp(weights: Weights, name: str) -> GatedMlp:
        return GatedMlp(weights, name, config.hidden_size, config.intermediate_size, SILU)

    return hybrid(config, weights, mlp)


FAMILY = Family(DenseHybridConfig, _network, CHAT)
