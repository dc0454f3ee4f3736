"""Qwen3: a dense model that norms each head of its queries and keys."""

from functools import partial
from typing import Annotated, Any

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, Sublayers, layer_name
from colibri_py.nn.dense import DenseConfig, dense_mlp
from colibri_py.nn.gqa import Gqa, GqaConfig, refuse_local_attention
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Count,
    LayerCount,
    Positions,
    Size,
    only,
)

# The FP8 releases have scales of 16 bits, which only their shards would show.
Unquantized = Annotated[
    Any, only(None, reason="use the BF16 release, with --bits"), EMPTY_IS_ABSENT
]


class Qwen3Config(GqaConfig, DenseConfig):
    quantization_config: Unquantized = None
    vocab_size: Size = 151936
    hidden_size: Size = 4096
    intermediate_size: Size = 22016
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 32
    head_dim: Size | None = 128
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Positions = 32768
    use_sliding_window: bool = False
    sliding_window: float | None = 4096
    max_window_layers: Count = 28  # the first that has a window


def qwen3_attention(config: GqaConfig, weights: Weights, index: int) -> Gqa:
    return Gqa(config, weights, f"{layer_name(index)}.self_attn", normed="each")


def _sublayers(config: Qwen3Config, weights: Weights, index: int) -> Sublayers:
    return qwen3_attention(config, weights, index), dense_mlp(config, weights, index)


class Qwen3(Decoder):
    def __init__(self, config: Qwen3Config, weights: Weights) -> None:
        if config.layer_types or config.max_window_layers < config.num_hidden_layers:
            refuse_local_attention(config)
        super().__init__(config, weights, partial(_sublayers, config, weights))


CHAT = ChatFacts("Qwen3", stop_tokens=("<|im_end|>", "<|endoftext|>"))

FAMILY = Family(Qwen3Config, Qwen3, CHAT)
