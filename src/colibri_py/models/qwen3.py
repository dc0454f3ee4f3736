"""Qwen3: a dense model that norms each head of its queries and keys."""

from functools import partial

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, Sublayers, layer_name
from colibri_py.nn.dense import DenseConfig, dense_mlp
from colibri_py.nn.gqa import Gqa, GqaConfig
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Count,
    LayerCount,
    Positions,
    Size,
)


class Qwen3Config(GqaConfig, DenseConfig):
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

    @property
    def has_window(self) -> bool:
        """A null turns the window off, and so differs from no key at all."""
        nulled = any(level.get("sliding_window", 0) is None for level in self._file.levels)
        return self.use_sliding_window and not nulled

    def window_of(self, index: int) -> int | None:
        if self.layer_types is None:
            return self.window if self.has_window and index >= self.max_window_layers else None
        if (window := super().window_of(index)) and not self.use_sliding_window:
            raise self.refuse("use_sliding_window", "layer_types has layers with a window")
        return window


def qwen3_attention(config: GqaConfig, weights: Weights, index: int) -> Gqa:
    name = f"{layer_name(index)}.self_attn"
    return Gqa(config, weights, name, normed="each", window=config.window_of(index))


def _sublayers(config: Qwen3Config, weights: Weights, index: int) -> Sublayers:
    return qwen3_attention(config, weights, index), dense_mlp(config, weights, index)


def _network(config: Qwen3Config, weights: Weights) -> Decoder:
    return Decoder(config, weights, partial(_sublayers, config, weights))


CHAT = ChatFacts("Qwen3", stop_tokens=("<|im_end|>", "<|endoftext|>"))

FAMILY = Family(Qwen3Config, _network, CHAT)
