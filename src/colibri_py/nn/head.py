"""A prediction head (MTP): one more layer, which guesses the token after the next."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

from colibri_py.nn.decoder import DecoderConfig, Layer, Mlp
from colibri_py.nn.layers import Norm, Vocabulary
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.phase import Phase
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.matrices import Part, Precision

# The positions that its attention sees. This bounds its memory and time, whatever the context, and
# is as many as GLM's indexer would pick.
HEAD_WINDOW = 2048


class HeadAttention(Protocol):
    def __call__(self, g: Graph, x: Tensor) -> Tensor: ...

    def remember(self, g: Graph, x: Tensor) -> None: ...


class HeadNames(NamedTuple):
    layer: str
    projection: str
    embedding_norm: str
    hidden_norm: str
    output_norm: str


class Head:
    """A row pairs a hidden row, after the model's last norm, with the token that followed it.

    Its own normed output and its guess make the next such pair, as in vLLM and SGLang.

    Args:
        weights: Not the model's, so that the model's manifest and state are the same without it.
        sublayers: Gets the window for its attention.
    """

    dense_limit: int | None = None

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        vocabulary: Vocabulary,
        names: HeadNames,
        sublayers: Callable[[int], tuple[HeadAttention, Mlp]],
    ) -> None:
        self._width = width = config.hidden_size
        norm = partial(
            Norm, weights, width=width, epsilon=config.rms_norm_eps, offset=config.norm_offset
        )
        self.manifest = weights.manifest
        self.vocabulary = vocabulary
        self._embedding_norm = norm(names.embedding_norm)
        self._hidden_norm = norm(names.hidden_norm)
        self._projection = weights.matrix(
            Part(names.projection, width, 2 * width), precision=Precision.SENSITIVE
        )
        with weights.layer(config.num_hidden_layers):
            self._attention, mlp = sublayers(HEAD_WINDOW)
            self._layer = Layer(norm, names.layer, (self._attention, mlp), 1.0)
        self._output_norm = norm(names.output_norm)

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        """PREFILL only fills the cache, which takes no attention or expert. It has no logits."""
        width = self._width
        g.hidden_in = hidden = g.empty(ids.rows, width)
        pair = g.empty(ids.rows, 2 * width)
        embedded = g.embed(self.vocabulary.embedding, ids)
        g.copy(self._embedding_norm(g, embedded), pair.columns(0, width))
        g.copy(self._hidden_norm(g, hidden), pair.columns(width, width))
        x = g.matmul(pair, self._projection)
        if g.phase is Phase.PREFILL:
            self._attention.remember(g, self._layer.attention_norm(g, x))
            return x
        g.hidden_out = self._output_norm(g, self._layer(g, x))
        return g.matmul(g.hidden_out, self.vocabulary.head)
