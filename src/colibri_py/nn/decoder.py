"""The plain stack that most families have: each sublayer reads the normed sum and adds to it."""

from collections.abc import Callable, Collection
from functools import partial

from colibri_py.nn.layers import Norm, Vocabulary
from colibri_py.nn.moe import Moe, link
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config

Attention = Callable[[Graph, Tensor], Tensor]
Mlp = Callable[[Graph, Tensor], Tensor]
Sublayers = tuple[Attention, Mlp]


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


def layer_indices(config: Config) -> range:
    return range(config.size("num_hidden_layers"))


def require_silu(config: Config) -> None:
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.refuse("hidden_act", "only silu is supported")


def layer_kinds(config: Config, key: str, known: Collection[str]) -> list[str]:
    """A list in the config that says what each layer is."""
    kinds, count = config.texts(key), len(layer_indices(config))
    if len(kinds) < count or not set(kinds[:count]) <= set(known):
        raise config.refuse(key, f"need each of the {count} layers as {' or '.join(known)}")
    return kinds[:count]


def is_moe_layer(config: Config, index: int) -> bool:
    """For the families that begin with dense layers."""
    if config.has("mlp_layer_types"):
        return layer_kinds(config, "mlp_layer_types", ("dense", "sparse"))[index] == "sparse"
    first = config.size("first_k_dense_replace", 0, minimum=0)
    return index >= first and index % config.size("moe_layer_freq", 1) == 0


class Layer:
    def __init__(
        self, norm: Callable[[str], Norm], index: int, sublayers: Sublayers, residual_factor: float
    ) -> None:
        self._attention, self.mlp = sublayers
        self._attention_norm = norm(f"{layer_name(index)}.input_layernorm")
        self._mlp_norm = norm(f"{layer_name(index)}.post_attention_layernorm")
        self._residual_factor = residual_factor

    def __call__(self, g: Graph, hidden: Tensor) -> Tensor:
        x = g.tap("nrm_attn", self._attention_norm(g, hidden))
        attended = g.tap("att", g.in_tiles(partial(self._attention, g), x))
        hidden = g.add(hidden, attended, self._residual_factor)
        x = g.tap("nrm_mlp", self._mlp_norm(g, hidden))
        mixed = g.tap("mlp", self.mlp(g, x))
        return g.tap("hidden", g.add(hidden, mixed, self._residual_factor))


class Decoder:
    dense_limit: int | None = None

    def __init__(
        self,
        config: Config,
        weights: Weights,
        sublayers: Callable[[int], Sublayers],
        residual_factor: float = 1.0,
    ) -> None:
        width, epsilon = config.size("hidden_size"), config.number("rms_norm_eps")
        norm = partial(Norm, weights, width=width, epsilon=epsilon)
        self.vocabulary = Vocabulary(config, weights)
        self._layers = []
        for index in layer_indices(config):
            with weights.layer(index):
                self._layers.append(Layer(norm, index, sublayers(index), residual_factor))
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
        return g.matmul(x, self.vocabulary.head)
