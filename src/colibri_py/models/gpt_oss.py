"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from functools import partial
from typing import Annotated, Any

import numpy as np

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import Decoder, DecoderConfig, Sublayers, layer_name
from colibri_py.nn.gqa import Gqa, GqaConfig
from colibri_py.nn.moe import Moe, MoeConfig, RoutedExperts, softmax_router
from colibri_py.runtime.graph import limited_silu
from colibri_py.runtime.tensor import Floats
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    ExpertCount,
    LayerCount,
    Positions,
    Positive,
    Size,
    only,
    spelled,
)
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(GqaConfig, MoeConfig, DecoderConfig):
    vocab_size: Size = 201088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_hidden_layers: LayerCount = 36
    num_attention_heads: Size = 64
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    attention_bias: bool = True
    sliding_window: float | None = 128
    num_experts: Annotated[ExpertCount, spelled("num_experts", "num_local_experts")] = 128
    num_experts_per_tok: Size = 4
    hidden_act: str = "silu"  # transformers never reads it
    swiglu_alpha: Annotated[float, only(1.702)] = 1.702
    swiglu_limit: Positive = 7.0
    rms_norm_eps: float = 1e-5
    rope_theta: Positive = 150000.0
    max_position_embeddings: Positions = 131072

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"rope_parameters": _YARN} | values

    def window_of(self, index: int) -> int | None:
        if self.layer_types is None:
            return None if index % 2 else self.window
        return super().window_of(index)


def _expert(config: GptOssConfig, name: str, expert: int) -> ExpertParts:
    """Gate and up are alternate rows."""
    count, width, hidden = config.num_experts, config.hidden_size, config.intermediate_size
    part = partial(Part, transposed=True)
    inputs = partial(part, f"{name}.gate_up_proj", hidden, width, (count, 2 * hidden, width))
    return ExpertParts(
        gate=inputs(first_row=2 * expert * hidden, row_step=2),
        up=inputs(first_row=2 * expert * hidden + 1, row_step=2),
        down=part(f"{name}.down_proj", width, hidden, (count, width, hidden), expert * width),
    )


def _gate_up_down(gate_up: Floats, down: Floats) -> Floats:
    return np.hstack([gate_up[:, ::2], gate_up[:, 1::2], down])


def _moe(config: GptOssConfig, weights: Weights, name: str) -> Moe:
    count, width, hidden = config.num_experts, config.hidden_size, config.intermediate_size
    # A softmax over all experts, normalized over the chosen, is one over the chosen alone.
    router = softmax_router(config, weights, f"{name}.router", count)
    router = router._replace(logit_bias=weights.vector(f"{name}.router.bias", count))
    experts = weights.experts(count, router.top_k, partial(_expert, config, f"{name}.experts"))
    biases = weights.tensor(
        count,
        2 * hidden + width,
        _gate_up_down,
        Array(f"{name}.experts.gate_up_proj_bias", (count, 2 * hidden)),
        Array(f"{name}.experts.down_proj_bias", (count, width)),
    )
    return Moe(RoutedExperts(router, experts, limited_silu(config.swiglu_limit), biases=biases))


def _sublayers(config: GptOssConfig, weights: Weights, index: int) -> Sublayers:
    name, window = layer_name(index), config.window_of(index)
    attention = Gqa(config, weights, f"{name}.self_attn", window=window, sinks=True)
    return attention, _moe(config, weights, f"{name}.mlp")


def _network(config: GptOssConfig, weights: Weights) -> Decoder:
    return Decoder(config, weights, partial(_sublayers, config, weights))


CHAT = ChatFacts("gpt-oss", syntax="harmony", stop_tokens=("<|return|>", "<|call|>"))

FAMILY = Family(GptOssConfig, _network, CHAT)
