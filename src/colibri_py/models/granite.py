"""Granite MoE: grouped-query attention and SwiGLU experts, with four fixed multipliers."""

from functools import partial

from colibri_py.nn.decoder import Decoder, Sublayers, layer_name, require_silu
from colibri_py.nn.gqa import Gqa, refuse_local_attention
from colibri_py.nn.moe import Moe, RoutedExperts, softmax_router
from colibri_py.runtime.graph import SILU, Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.matrices import Part


def _moe(config: Config, weights: Weights, name: str) -> Moe:
    width, hidden = config.size("hidden_size"), config.size("intermediate_size")
    count = config.size("num_local_experts")
    router = softmax_router(config, weights, f"{name}.router.layer", count)

    # Two tensors hold all experts. In the first, each has its gate rows and then its up rows.
    inputs = partial(Part, f"{name}.input_linear", hidden, width, (count, 2 * hidden, width))
    outputs = partial(Part, f"{name}.output_linear", width, hidden, (count, width, hidden))

    def parts(expert: int) -> ExpertParts:
        return ExpertParts(
            gate=inputs(first_row=2 * expert * hidden),
            up=inputs(first_row=(2 * expert + 1) * hidden),
            down=outputs(first_row=expert * width),
        )

    return Moe(RoutedExperts(router, weights.experts(count, router.top_k, parts), SILU))


def _sublayers(config: Config, weights: Weights, index: int) -> Sublayers:
    name = layer_name(index)
    score_scale = config.number("attention_multiplier")
    attention = Gqa(config, weights, f"{name}.self_attn", score_scale)
    return attention, _moe(config, weights, f"{name}.block_sparse_moe")


class GraniteMoe(Decoder):
    def __init__(self, config: Config, weights: Weights) -> None:
        require_silu(config)
        refuse_local_attention(config)
        self._embedding_factor = config.number("embedding_multiplier")
        self._logit_divisor = config.number("logits_scaling")
        if self._logit_divisor <= 0:
            raise config.refuse("logits_scaling", "need a positive number")
        super().__init__(
            config,
            weights,
            partial(_sublayers, config, weights),
            config.number("residual_multiplier"),
        )

    def embed(self, g: Graph, ids: Tensor) -> Tensor:
        return g.scale(super().embed(g, ids), self._embedding_factor)

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        return g.scale(super().forward(g, ids), 1 / self._logit_divisor)
