"""OLMoE: attention with normed queries and keys, and a softmax over all experts."""

import math
from functools import partial
from typing import Annotated

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, DecoderConfig, Sublayers, layer_name
from colibri_py.nn.gqa import Gqa, GqaConfig, refuse_local_attention
from colibri_py.nn.moe import (
    Moe,
    MoeConfig,
    RoutedExperts,
    separate_experts,
    softmax_router,
)
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    ExpertCount,
    LayerCount,
    Positions,
    Size,
    UpperBound,
    spelled,
)


class OlmoeConfig(GqaConfig, MoeConfig, DecoderConfig):
    vocab_size: Size = 50304
    hidden_size: Size = 2048
    intermediate_size: Size = 2048
    num_hidden_layers: LayerCount = 16
    num_attention_heads: Size = 16
    clip_qkv: UpperBound = math.inf
    num_experts: Annotated[ExpertCount, spelled("num_local_experts", "num_experts")] = 64
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Positions = 4096


def _sublayers(config: OlmoeConfig, weights: Weights, index: int) -> Sublayers:
    name = layer_name(index)
    attention = Gqa(config, weights, f"{name}.self_attn", normed="together", limit=config.clip_qkv)
    width, hidden = config.hidden_size, config.intermediate_size
    count = config.num_experts
    router = softmax_router(config, weights, f"{name}.mlp.gate", count)
    experts = weights.experts(count, router.top_k, separate_experts(f"{name}.mlp", width, hidden))
    return attention, Moe(RoutedExperts(router, experts, SILU, config.norm_topk_prob))


class Olmoe(Decoder):
    def __init__(self, config: OlmoeConfig, weights: Weights) -> None:
        refuse_local_attention(config)
        super().__init__(config, weights, partial(_sublayers, config, weights))


# Its role headers are ordinary text. The spelling of its BOS and EOS is no mistake.
_END = "|||IP_ADDRESS|||"
_TEMPLATE = r"""|||IP_ADDRESS|||
{%- for message in messages %}
    {{- '<|' + message.role + '|>\n' + message.content }}
    {{- '|||IP_ADDRESS|||\n' if message.role == 'assistant' else '\n' }}
{%- endfor %}
{{- '<|assistant|>\n' }}"""

# Where a folder names another EOS, the odd spelling is only a stand-in for an address.
_CHAT = ChatFacts(
    "OLMoE", built_in_template=_TEMPLATE, stop_tokens=(_END,), eos_token=_END, has_tools=False
)

FAMILY = Family(OlmoeConfig, Olmoe, _CHAT, eos_token_id=50279)
