"""Granite MoE: grouped-query attention and SwiGLU experts, with four fixed multipliers."""

from functools import partial

from colibri_py._native import Scoring
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.matrices import Part, Precision
from colibri_py.experts.source import ExpertParts
from colibri_py.models.gqa import Gqa
from colibri_py.models.layers import Norm, Vocabulary
from colibri_py.models.moe import RoutedExperts, link
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import SILU, Graph, Router
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor


class Moe:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        width, hidden = config.size("hidden_size"), config.size("intermediate_size")
        count = config.size("num_local_experts")
        top_k = config.size("num_experts_per_tok")
        if top_k > count:
            raise config.refuse("num_experts_per_tok", f"there are only {count} experts")
        gate = weights.matrix(Part(f"{name}.router.layer", count, width), precision=Precision.FULL)
        router = Router(gate, top_k, Scoring.TOPK_SOFTMAX)

        # Two tensors hold all experts. In the first, each has its gate rows and then its up rows.
        inputs = partial(Part, f"{name}.input_linear", hidden, width, (count, 2 * hidden, width))
        outputs = partial(Part, f"{name}.output_linear", width, hidden, (count, width, hidden))

        def parts(expert: int) -> ExpertParts:
            return ExpertParts(
                gate=inputs(first_row=2 * expert * hidden),
                up=inputs(first_row=(2 * expert + 1) * hidden),
                down=outputs(first_row=expert * width),
            )

        self.routed = RoutedExperts(router, weights.experts(count, parts), SILU)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.moe_block_end(self.routed.begin(g, x, x))


class Layer:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        norm = config.size("hidden_size"), config.number("rms_norm_eps")
        score_scale = config.number("attention_multiplier", 1.0)
        self._attention_norm = Norm(weights, f"{name}.input_layernorm", *norm)
        self._attention = Gqa(config, weights, f"{name}.self_attn", score_scale)
        self._moe_norm = Norm(weights, f"{name}.post_attention_layernorm", *norm)
        self.moe = Moe(config, weights, f"{name}.block_sparse_moe")
        self._residual_factor = config.number("residual_multiplier", 1.0)

    def __call__(self, g: Graph, state: State, hidden: Tensor) -> Tensor:
        x = g.tap("nrm_attn", self._attention_norm(g, hidden))
        attended = g.tap("att", g.in_tiles(partial(self._attention, g, state), x))
        hidden = g.add(hidden, attended, self._residual_factor)
        x = g.tap("nrm_mlp", self._moe_norm(g, hidden))
        mixed = g.tap("mlp", self.moe(g, x))
        return g.tap("hidden", g.add(hidden, mixed, self._residual_factor))


class GraniteMoe:
    def __init__(self, config: Config, weights: Weights) -> None:
        if config.text("hidden_act", "silu") != "silu":
            raise config.refuse("hidden_act", "only silu is supported")
        self._embedding_factor = config.number("embedding_multiplier", 1.0)
        self._logit_divisor = config.number("logits_scaling", 1.0)
        if self._logit_divisor <= 0:
            raise config.refuse("logits_scaling", "need a positive number")
        self.vocabulary = Vocabulary(config, weights)
        self._layers = [
            Layer(config, weights, f"model.layers.{index}")
            for index in range(config.size("num_hidden_layers"))
        ]
        link(layer.moe.routed for layer in self._layers)
        width, epsilon = config.size("hidden_size"), config.number("rms_norm_eps")
        self._norm = Norm(weights, "model.norm", width, epsilon)

    def forward(self, g: Graph, state: State, ids: Tensor, outputs: int) -> Tensor:
        hidden = g.scale(g.embed(self.vocabulary.embedding, ids), self._embedding_factor)
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                hidden = layer(g, state, hidden)
        x = g.tap("final_norm", self._norm(g, hidden.last_rows(outputs)))
        return g.scale(g.matmul(x, self.vocabulary.head), 1 / self._logit_divisor)
