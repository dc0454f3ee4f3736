"""Small layers that several families share."""

from colibri_py._native import Activation
from colibri_py.runtime.graph import Graph, rope_frequencies
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.matrices import Part, Precision


class Norm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float) -> None:
        self._weight = weights.vector(f"{name}.weight", width)
        self._epsilon = epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.rms_norm(x, self._weight, self._epsilon)


class Rope:
    """Rotary positions for heads of `dim` columns."""

    def __init__(
        self, config: Config, weights: Weights, dim: int, *, interleaved: bool = False
    ) -> None:
        theta = _rope_theta(config)
        self.dim = dim
        self._frequencies = weights.tensor(1, dim, lambda: rope_frequencies(dim, theta))
        self._interleaved = interleaved

    def __call__(
        self, g: Graph, x: Tensor, rows_per_position: int = 1, out: Tensor | None = None
    ) -> Tensor:
        return g.rope(
            x,
            self._frequencies,
            rows_per_position=rows_per_position,
            interleaved=self._interleaved,
            out=out,
        )


def _rope_theta(config: Config) -> float:
    """rope_scaling is the older name of rope_parameters, and replaces it if both are given.

    Unscaled RoPE turns the whole head in these families, whatever partial_rotary_factor is.
    """
    holder = config
    key = "rope_scaling" if config.is_filled("rope_scaling") else "rope_parameters"
    if config.is_filled(key):
        rope = config.section(key)
        if rope.section_keys():
            raise config.refuse(key, "RoPE by the kind of layer is not supported")
        type_key = "rope_type" if rope.has("rope_type") else "type"
        if rope.text(type_key, "default") != "default":
            raise rope.refuse(type_key, "scaled RoPE is not supported")
        if rope.has("rope_theta"):
            holder = rope
    if holder.number("rope_theta") <= 0:
        raise holder.refuse("rope_theta", "need a positive number")
    return holder.number("rope_theta")


class GatedMlp:
    def __init__(
        self, weights: Weights, name: str, width: int, hidden: int, activation: Activation
    ) -> None:
        self._gate_up = weights.matrix(
            Part(f"{name}.gate_proj", hidden, width), Part(f"{name}.up_proj", hidden, width)
        )
        self._down = weights.matrix(Part(f"{name}.down_proj", width, hidden))
        self.matrices = self._gate_up, self._down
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
        names = ["model.embed_tokens", "lm_head"]
        if config.flag("tie_word_embeddings", False):
            # Either may be the one that was saved. If both were, training may have parted them.
            names = [name for name in names if weights.has(f"{name}.weight")] or names[:1]
        held = [weights.matrix(Part(name, *shape), precision=Precision.SENSITIVE) for name in names]
        self.embedding, self.head = held[0], held[-1]
