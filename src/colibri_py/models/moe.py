"""A router and its experts, as every family has them."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from colibri_py._native import Activation
from colibri_py.runtime.graph import Experts, Graph, MoeBlock, Router
from colibri_py.runtime.tensor import Tensor


@dataclass
class RoutedExperts:
    router: Router
    experts: Experts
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
        forecast = None
        if self.next_router and self.experts.supply and x.rows == 1:
            # A layer changes its input only a little, so the next router can already guess.
            forecast = g.forecast(x, self.next_router)
        return g.moe_block_begin(expert_input, routing, self.experts, self.activation, forecast)


def link(layers: Iterable[RoutedExperts]) -> None:
    """Let each of a model's MoE layers, given in order, prefetch for the next one."""
    for layer, following in pairwise(layers):
        layer.next_router = following.router
