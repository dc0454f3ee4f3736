"""Small layers that several families share."""

from functools import partial

import numpy as np

from colibri_py._native import Activation
from colibri_py.nn.config import ModelConfig
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, Precision


class Norm:
    """A wider row is normed in parts of `width`, such as its heads."""

    def __init__(
        self, weights: Weights, name: str, width: int, epsilon: float, offset: float = 0
    ) -> None:
        stored = Array(f"{name}.weight", (width,))
        self._weight = weights.tensor(
            1, width, partial(np.add, offset) if offset else np.asarray, stored
        )
        self._width = width
        self._epsilon = epsilon

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        if x.cols == self._width:
            return g.rms_norm(x, self._weight, self._epsilon)
        parts = g.contiguous(x).with_cols(self._width)
        return g.rms_norm(parts, self._weight, self._epsilon).with_cols(x.cols)


class Linear:
    """The parts' rows are stacked. Each may have a bias beside its weights."""

    def __init__(
        self,
        weights: Weights,
        *parts: Part,
        biased: bool,
        precision: Precision = Precision.ORDINARY,
    ) -> None:
        self._matrix = weights.matrix(*parts, precision=precision)
        stored = [Array(f"{part.name}.bias", (part.rows,)) for part in parts]
        self._bias = weights.tensor(1, self._matrix.rows, _joined, *stored) if biased else None

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        product = g.matmul(x, self._matrix)
        return g.add(product, self._bias) if self._bias else product


def _joined(*vectors: Floats) -> Floats:
    return np.concatenate(vectors)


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
        if config.is_tied:
            # Either may be the one that was saved. If both were, training may have parted them.
            names = [name for name in names if weights.has(f"{name}.weight")] or names[:1]
        held = [weights.matrix(Part(name, *shape), precision=Precision.SENSITIVE) for name in names]
        self.embedding, self.head = held[0], held[-1]
