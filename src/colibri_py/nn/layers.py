"""Small layers that several families share."""

from typing import Annotated, Any

from colibri_py._native import Activation
from colibri_py.nn.config import ModelConfig
from colibri_py.runtime.graph import Graph, rope_frequencies
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Positive,
    Section,
    only,
    spelled,
)
from colibri_py.weights.matrices import Part, Precision


class Norm:
    def __init__(self, weights: Weights, name: str, width: int, epsilon: float) -> None:
        self._weight = weights.vector(f"{name}.weight", width)
        self._epsilon = epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.rms_norm(x, self._weight, self._epsilon)


class _RopeParameters(Section):
    """Unscaled RoPE turns the whole head in these families, whatever partial_rotary_factor is."""

    rope_type: Annotated[
        str, spelled("rope_type", "type"), only("default", reason="scaled RoPE is not supported")
    ] = "default"
    rope_theta: Positive | None = None

    @classmethod
    def prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        if any(isinstance(value, dict) for value in values.values()):
            raise ValueError("RoPE by the kind of layer is not supported")
        return values


class RopeConfig(ModelConfig):
    rope_theta: Positive = 10000.0
    rope_parameters: Annotated[_RopeParameters | None, EMPTY_IS_ABSENT] = None
    # The older name of rope_parameters, which replaces it if both are given.
    rope_scaling: Annotated[_RopeParameters | None, EMPTY_IS_ABSENT] = None


class Rope:
    """Rotary positions for heads of `dim` columns."""

    def __init__(
        self, config: RopeConfig, weights: Weights, dim: int, *, interleaved: bool = False
    ) -> None:
        section = config.rope_scaling or config.rope_parameters
        theta = section.rope_theta if section and section.rope_theta else config.rope_theta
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

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.size = config.vocab_size
        shape = self.size, config.hidden_size
        names = ["model.embed_tokens", "lm_head"]
        if config.tie_word_embeddings:
            # Either may be the one that was saved. If both were, training may have parted them.
            names = [name for name in names if weights.has(f"{name}.weight")] or names[:1]
        held = [weights.matrix(Part(name, *shape), precision=Precision.SENSITIVE) for name in names]
        self.embedding, self.head = held[0], held[-1]
