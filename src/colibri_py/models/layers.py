"""Small layers that several families share."""

from colibri_py._native import Activation
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.matrices import Part, Precision
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Tensor


class Norm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float) -> None:
        self._weight = weights.vector(f"{name}.weight", width)
        self._epsilon = epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.rms_norm(x, self._weight, self._epsilon)


class GatedMlp:
    def __init__(
        self, weights: Weights, name: str, width: int, hidden: int, activation: Activation
    ) -> None:
        self._gate_up = weights.matrix(
            Part(f"{name}.gate_proj", hidden, width), Part(f"{name}.up_proj", hidden, width)
        )
        self._down = weights.matrix(Part(f"{name}.down_proj", width, hidden))
        self._hidden = hidden
        self._activation = activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        def tile(x: Tensor) -> Tensor:
            gate, up = g.matmul(x, self._gate_up).split(self._hidden, self._hidden)
            return g.matmul(g.gate(gate, up, self._activation), self._down)

        return g.in_tiles(tile, x)


class Vocabulary:
    """The embedding and the head, which may be one matrix."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self.size = config.size("vocab_size")
        shape = self.size, config.size("hidden_size")
        precision = Precision.SENSITIVE
        self.embedding = weights.matrix(Part("model.embed_tokens", *shape), precision=precision)
        self.head = self.embedding
        if not config.flag("tie_word_embeddings", False):
            self.head = weights.matrix(Part("lm_head", *shape), precision=precision)
