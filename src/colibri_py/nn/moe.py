"""A router and its experts, as every family has them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from colibri_py._native import Activation, Scoring
from colibri_py.nn.layers import GatedMlp
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.moe_block import MoeBlock, Router
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertParts
from colibri_py.weights.matrices import Part, Precision


def softmax_router(
    config: Config, weights: Weights, name: str, count: int, top_k_key: str = "num_experts_per_tok"
) -> Router:
    top_k = config.size(top_k_key)
    if top_k > count:
        raise config.refuse(top_k_key, f"{name} has only {count} experts")
    matrix = weights.matrix(Part(name, count, config.size("hidden_size")), precision=Precision.FULL)
    return Router(matrix, top_k, Scoring.SOFTMAX)


def sigmoid_router(
    config: Config, weights: Weights, name: str, count: int, top_k_key: str = "num_experts_per_tok"
) -> Router:
    """With a bias that sways the choice, but not the weights."""
    matrix, top_k, _, _ = softmax_router(config, weights, name, count, top_k_key)
    bias = weights.vector(f"{name}.e_score_correction_bias", count)
    return Router(matrix, top_k, Scoring.SIGMOID, bias)


def refuse_grouped_routing(config: Config, groups_key: str) -> None:
    """A router that keeps all of its groups chooses as one without groups does."""
    if config.size(groups_key, 1) > config.size("topk_group", 1, minimum=0):
        raise config.refuse(groups_key, "grouped routing is not supported")


def shared_experts(
    config: Config, weights: Weights, name: str, count_key: str, activation: Activation
) -> GatedMlp | None:
    """They are stored as one MLP."""
    hidden = config.size("moe_intermediate_size") * config.size(count_key, minimum=0)
    if not hidden:
        return None
    width = config.size("hidden_size")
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


@dataclass
class RoutedExperts:
    router: Router
    experts: Weight
    activation: Activation
    normalize: bool = True
    scale: float = 1.0
    next_router: Router | None = None  # set by `link`

    def begin(self, g: Graph, x: Tensor, expert_input: Tensor) -> MoeBlock:
        """Route by `x` and start on the experts. `Graph.moe_block_end` gives their sum."""
        matrix, top_k, scoring, bias = self.router
        logits = g.matmul(x, matrix)
        routing = g.route(
            logits, top_k, scoring, bias=bias, normalize=self.normalize, scale=self.scale
        )
        early_router = None
        if self.next_router and g.is_streamed(self.experts) and g.phase is Phase.DECODE:
            # A layer changes its input only a little, so the next router can already guess.
            early_router = g.early_router(x, self.next_router)
        return g.moe_block_begin(expert_input, routing, self.experts, self.activation, early_router)


@dataclass
class Moe:
    routed: RoutedExperts
    shared: GatedMlp | None = None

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
