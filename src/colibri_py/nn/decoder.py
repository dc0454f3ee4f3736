"""The plain stack that most families have: each sublayer reads the normed sum and adds to it."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

from colibri_py.nn.config import ModelConfig
from colibri_py.nn.layers import Norm, Vocabulary
from colibri_py.nn.moe import Moe, link
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import only

if TYPE_CHECKING:
    from colibri_py.nn.head import Head

Attention = Callable[[Graph, Tensor], Tensor]
Mlp = Callable[[Graph, Tensor], Tensor]
Sublayers = tuple[Attention, Mlp]


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


class DecoderConfig(ModelConfig):
    hidden_act: Annotated[str, only("silu", "swish")] = "silu"


class Layer:
    def __init__(
        self, norm: Callable[[str], Norm], name: str, sublayers: Sublayers, residual_factor: float
    ) -> None:
        self._attention, self.mlp = sublayers
        self.attention_norm = norm(f"{name}.input_layernorm")
        self._mlp_norm = norm(f"{name}.post_attention_layernorm")
        self._residual_factor = residual_factor

    def __call__(self, g: Graph, hidden: Tensor) -> Tensor:
        x = g.tap("nrm_attn", self.attention_norm(g, hidden))
        attended = g.tap("att", g.in_tiles(partial(self._attention, g), x))
        hidden = g.add(hidden, attended, self._residual_factor)
        x = g.tap("nrm_mlp", self._mlp_norm(g, hidden))
        mixed = g.tap("mlp", self.mlp(g, x))
        return g.tap("hidden", g.add(hidden, mixed, self._residual_factor))


class Decoder:
    dense_limit: int | None = None
    head: "Head | None" = None  # if the config has one, whether or not the files do

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        sublayers: Callable[[int], Sublayers],
        residual_factor: float = 1.0,
    ) -> None:
        width, epsilon = config.hidden_size, config.rms_norm_eps
        norm = partial(Norm, weights, width=width, epsilon=epsilon, offset=config.norm_offset)
        self.vocabulary = Vocabulary(config, weights)
        self._layers = []
        for index in config.layer_indices:
            with weights.layer(index):
                name = layer_name(index)
                self._layers.append(Layer(norm, name, sublayers(index), residual_factor))
        link(layer.mlp.routed for layer in self._layers if isinstance(layer.mlp, Moe))
        self._norm = norm("model.norm")

    def embed(self, g: Graph, ids: Tensor) -> Tensor:
        return g.embed(self.vocabulary.embedding, ids)

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        hidden = self.embed(g, ids)
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                hidden = layer(g, hidden)
        x = g.tap("final_norm", self._norm(g, g.outputs(hidden)))
        logits = g.matmul(x, self.vocabulary.head)
        if g.wants_hidden:
            g.hidden_out = x if x.rows == hidden.rows else self._norm(g, hidden)
        return logits
