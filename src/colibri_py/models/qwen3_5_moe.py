"""Qwen3.5 and 3.6 with experts, beside a shared one that has a gate of its own."""

from functools import partial
from typing import Annotated

from colibri_py.models.family import Family
from colibri_py.models.qwen3 import CHAT
from colibri_py.models.qwen3_5 import HybridConfig, hybrid
from colibri_py.nn.decoder import Decoder
from colibri_py.nn.layers import GatedMlp
from colibri_py.nn.moe import Moe, MoeConfig, RoutedExperts, qwen_experts, softmax_router
from colibri_py.runtime.graph import SIGMOID, SILU, Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import ExpertCount, LayerCount, Size, spelled
from colibri_py.weights.matrices import Part, Precision


class MoeHybridConfig(HybridConfig, MoeConfig):
    hidden_size: Size = 2048
    num_hidden_layers: LayerCount = 40
    num_key_value_heads: Size | None = 2
    intermediate_size: Annotated[Size, spelled("moe_intermediate_size")] = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: ExpertCount = 256
    num_experts_per_tok: Size = 8


class _SharedExpert:
    def __init__(self, config: MoeHybridConfig, weights: Weights, name: str) -> None:
        width = config.hidden_size
        self._mlp = GatedMlp(weights, name, width, config.shared_expert_intermediate_size, SILU)
        weights.manifest.shared_experts += self._mlp.matrices
        self._gate = weights.matrix(Part(f"{name}_gate", 1, width), precision=Precision.FULL)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.gate(g.matmul(x, self._gate), self._mlp(g, x), SIGMOID)


def _moe(config: MoeHybridConfig, weights: Weights, name: str) -> Moe:
    count = config.num_experts
    router = softmax_router(config, weights, f"{name}.gate", count)
    parts = qwen_experts(weights, name, count, config.hidden_size, config.intermediate_size)
    routed = RoutedExperts(router, weights.experts(count, router.top_k, parts), SILU)
    return Moe(routed, _SharedExpert(config, weights, f"{name}.shared_expert"))


def _network(config: MoeHybridConfig, weights: Weights) -> Decoder:
    return hybrid(config, weights, partial(_moe, config))


FAMILY = Family(MoeHybridConfig, _network, CHAT)
