"""A router and its experts, as every family has them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from colibri_py._native import Activation, Scoring
from colibri_py.nn.config import ModelConfig
from colibri_py.nn.layers import GatedMlp
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.moe_block import MoeBlock, Router, SentBlock
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Count,
    ExpertCount,
    Kinds,
    Size,
)
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.matrices import Part, Precision


class MoeConfig(ModelConfig):
    intermediate_size: Size
    num_experts: ExpertCount
    num_experts_per_tok: Size


class SharedMoeConfig(MoeConfig):
    """For the families that begin with dense layers, and have experts beside a shared one."""

    moe_intermediate_size: Size
    n_shared_experts: Count
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Size = 1
    topk_group: Count = 1
    mlp_layer_types: Kinds | None = None
    first_k_dense_replace: Count = 0
    moe_layer_freq: Size = 1

    def is_moe_layer(self, index: int) -> bool:
        if self.mlp_layer_types is not None:
            return self.layer_kinds("mlp_layer_types", ("dense", "sparse"))[index] == "sparse"
        return index >= self.first_k_dense_replace and index % self.moe_layer_freq == 0


def softmax_router(config: MoeConfig, weights: Weights, name: str, count: int) -> Router:
    if config.num_experts_per_tok > count:
        raise config.refuse("num_experts_per_tok", f"{name} has only {count} experts")
    matrix = weights.matrix(Part(name, count, config.hidden_size), precision=Precision.FULL)
    return Router(matrix, config.num_experts_per_tok, Scoring.SOFTMAX)


def sigmoid_router(config: SharedMoeConfig, weights: Weights, name: str, count: int) -> Router:
    """With a bias that sways the choice, but not the weights."""
    # A router that keeps all of its groups chooses as one without groups does.
    if config.n_group > config.topk_group:
        raise config.refuse("n_group", "grouped routing is not supported")
    router = softmax_router(config, weights, name, count)
    bias = weights.vector(f"{name}.e_score_correction_bias", count)
    return router._replace(scoring=Scoring.SIGMOID, bias=bias)


def shared_experts(
    config: SharedMoeConfig, weights: Weights, name: str, activation: Activation
) -> GatedMlp | None:
    """They are stored as one MLP."""
    hidden = config.moe_intermediate_size * config.n_shared_experts
    if not hidden:
        return None
    width = config.hidden_size
    shared = GatedMlp(weights, f"{name}.shared_experts", width, hidden, activation)
    weights.manifest.shared_experts += shared.matrices
    return shared


def separate_experts(
    name: str,
    width: int,
    hidden: int,
    suffixes: tuple[str, str, str] = ("gate_proj", "down_proj", "up_proj"),
) -> Callable[[int], ExpertParts]:
    """For checkpoints in which each expert has three tensors of its own."""

    def parts(expert: int) -> ExpertParts:
        gate, down, up = (f"{name}.experts.{expert}.{suffix}" for suffix in suffixes)
        return ExpertParts(
            Part(gate, hidden, width), Part(down, width, hidden), Part(up, hidden, width)
        )

    return parts


def stacked_experts(
    inputs: str, outputs: str, count: int, width: int, hidden: int
) -> Callable[[int], ExpertParts]:
    """Two tensors hold all experts. In the first, each has its gate rows and then its up rows."""
    gate_or_up = partial(Part, inputs, hidden, width, (count, 2 * hidden, width))
    down = partial(Part, outputs, width, hidden, (count, width, hidden))
    return lambda expert: ExpertParts(
        gate=gate_or_up(first_row=2 * expert * hidden),
        up=gate_or_up(first_row=(2 * expert + 1) * hidden),
        down=down(first_row=expert * width),
    )


def qwen_experts(
    weights: Weights, name: str, count: int, width: int, hidden: int
) -> Callable[[int], ExpertParts]:
    """Qwen's releases have come in both layouts."""
    if weights.has(f"{name}.experts.0.gate_proj.weight"):
        return separate_experts(name, width, hidden)
    return stacked_experts(
        f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj", count, width, hidden
    )


@dataclass
class RoutedExperts:
    router: Router
    experts: Weight
    activation: Activation
    normalize: bool = True
    scale: float = 1.0
    expert_scales: Weight | None = None  # on the router's weights
    biases: Weight | None = None  # [experts, 2 * hidden + out]: for gate, up and down
    next_router: Router | None = None  # set by `link`

    def begin(self, g: Graph, x: Tensor, expert_input: Tensor) -> MoeBlock | SentBlock:
        """Route by `x` and start on the experts. `Graph.moe_block_end` gives their sum."""
        router = self.router
        logits = g.matmul(x, router.matrix)
        routing = g.route(
            g.add(logits, router.logit_bias) if router.logit_bias else logits,
            router.top_k,
            router.scoring,
            bias=router.bias,
            normalize=self.normalize,
            scale=self.scale,
            expert_scales=self.expert_scales,
            shared=router.shared,
        )
        early_router = None
        if self.next_router and g.is_streamed(self.experts) and g.phase is not Phase.PREFILL:
            # A layer changes its input only a little, so the next router can already guess.
            early_router = g.early_router(x, self.next_router)
        return g.moe_block_begin(
            expert_input, routing, self.experts, self.activation, early_router, self.biases
        )


@dataclass
class Moe:
    routed: RoutedExperts
    shared: Callable[[Graph, Tensor], Tensor] | None = None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        block = self.routed.begin(g, x, x)
        if self.shared is None:
            return g.moe_block_end(block)
        shared = self.shared(g, x)  # while missing experts load
        return g.add(g.moe_block_end(block), shared)


def link(layers: Iterable[RoutedExperts]) -> None:
    """Let each of a model's MoE layers, given in order, prefetch for the next one."""
    for layer, following in pairwise(layers):
        layer.next_router = following.router
