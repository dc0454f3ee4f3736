"""DeepSeek Sparse Attention's indexer, which picks the positions that each query attends to."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from colibri_py.nn.config import ModelConfig
from colibri_py.nn.decoder import layer_name
from colibri_py.nn.rope import Rope
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.handles import Cache, Weight
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.matrices import Part, Precision


class IndexerShape(NamedTuple):
    q_rank: int  # of the latent that queries are made from
    heads: int
    dim: int
    top_k: int
    epsilon: float  # of the keys' norm


def indexer_name(index: int) -> str:
    return f"{layer_name(index)}.self_attn.indexer"


def has_indexers(config: ModelConfig, has_tensor: Callable[[str], bool]) -> bool:
    """Some conversions leave them all out. Up to `top_k` tokens they would select everything."""
    return any(has_tensor(f"{indexer_name(index)}.wk.weight") for index in config.layer_indices)


class Selection(Protocol):
    caches: tuple[Cache, ...]  # for its attention to declare, after its own

    def __call__(self, g: Graph, x: Tensor, q_latent: Tensor) -> Tensor | None:
        """`[rows, top_k]` positions, or None if no row sees more than that."""


class SharedSelection:
    """The choice of the nearest indexer below."""

    caches: tuple[Cache, ...] = ()

    def __init__(self, shape: IndexerShape) -> None:
        self._top_k = shape.top_k

    def __call__(self, g: Graph, x: Tensor, q_latent: Tensor) -> Tensor | None:
        if not g.may_see_more_than(self._top_k):
            return None
        return g.across_layers("selection", self._top_k)


class Indexer:
    """`rope` turns the first part of each key and query."""

    def __init__(
        self,
        config: ModelConfig,
        weights: Weights,
        name: str,
        shape: IndexerShape,
        rope: Rope | None = None,
    ) -> None:
        q_rank, heads, dim, _, _ = self._shape = shape
        width = config.hidden_size

        def matrix(suffix: str, rows: int, cols: int, precision: Precision) -> Weight:
            return weights.matrix(Part(f"{name}.{suffix}", rows, cols), precision=precision)

        self._query = matrix("wq_b", heads * dim, q_rank, Precision.SENSITIVE)
        self._key = matrix("wk", dim, width, Precision.SENSITIVE)
        self._head_weights = matrix("weights_proj", heads, width, Precision.FULL)
        self._key_norm = [weights.vector(f"{name}.k_norm.{p}", dim) for p in ("weight", "bias")]
        self._keys = Cache(1, dim, least_bits=16)  # a small error can change the choice
        self.caches: tuple[Cache, ...] = (self._keys,)
        self._rope = rope
        self._selection = SharedSelection(shape)

    def __call__(self, g: Graph, x: Tensor, q_latent: Tensor) -> Tensor | None:
        """The models divide the scores by a constant, which changes no choice."""
        _, heads, dim, _, epsilon = self._shape
        norm_weight, norm_bias = self._key_norm
        key = g.layer_norm(g.matmul(x, self._key), norm_weight, norm_bias, epsilon)
        front, back = self._turned(g, key, 1).split(dim // 2, dim - dim // 2)
        g.kv_write(front, back, self._keys, kv_heads=1)
        selected = self._selection(g, x, q_latent)
        if selected is not None:
            q = self._turned(g, g.matmul(q_latent, self._query).with_cols(dim), heads)
            head_weights = g.matmul(x, self._head_weights)
            g.index_select(q.with_cols(heads * dim), head_weights, self._keys, out=selected)
        return selected

    def _turned(self, g: Graph, by_head: Tensor, heads: int) -> Tensor:
        if self._rope is None:
            return by_head
        widths = self._rope.dim, by_head.cols - self._rope.dim
        out = g.like(by_head)
        self._rope(g, by_head.columns(0, widths[0]), heads, out=out.columns(0, widths[0]))
        if widths[1]:
            g.copy(by_head.columns(*widths), out.columns(*widths))
        return out
