"""Llama, and the many dense models in its layout, such as SmolLM2."""

from functools import partial

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, Sublayers, layer_name
from colibri_py.nn.dense import DenseConfig, dense_mlp
from colibri_py.nn.gqa import Gqa, GqaConfig, refuse_local_attention
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    LayerCount,
    Positions,
    Size,
)


class LlamaConfig(GqaConfig, DenseConfig):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: LayerCount = 32
    num_attention_heads: Size = 32
    rms_norm_eps: float = 1e-6
    max_position_embeddings: Positions = 2048


def _sublayers(config: LlamaConfig, weights: Weights, index: int) -> Sublayers:
    return Gqa(config, weights, f"{layer_name(index)}.self_attn"), dense_mlp(config, weights, index)


def _network(config: LlamaConfig, weights: Weights) -> Decoder:
    refuse_local_attention(config)
    return Decoder(config, weights, partial(_sublayers, config, weights))


_CHAT = ChatFacts("Llama", syntax="llama3", stop_tokens=("<|eot_id|>", "<|eom_id|>"))

FAMILY = Family(LlamaConfig, _network, _CHAT, eos_token_id=2)
