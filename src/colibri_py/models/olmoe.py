"""OLMoE: attention with normed queries and keys, and a softmax over all experts."""

import math
from functools import partial

from colibri_py.nn.decoder import Decoder, Sublayers, layer_name, require_silu
from colibri_py.nn.gqa import Gqa, refuse_local_attention
from colibri_py.nn.moe import Moe, RoutedExperts, separate_experts, softmax_router
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config


def _sublayers(config: Config, weights: Weights, index: int) -> Sublayers:
    name = layer_name(index)
    limit = config.bound("clip_qkv", math.inf)
    attention = Gqa(config, weights, f"{name}.self_attn", normed=True, limit=limit)
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    count = config.size("num_experts")
    router = softmax_router(config, weights, f"{name}.mlp.gate", count)
    experts = weights.experts(count, router.top_k, separate_experts(f"{name}.mlp", width, hidden))
    normalize = config.flag("norm_topk_prob")
    return attention, Moe(RoutedExperts(router, experts, SILU, normalize))


class Olmoe(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        require_silu(config)
        refuse_local_attention(config)
        super().__init__(config, weights, partial(_sublayers, config, weights))
