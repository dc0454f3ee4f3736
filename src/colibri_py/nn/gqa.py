"""Grouped-query attention with rotary positions."""

import math
from functools import partial
from typing import Annotated, Literal

from colibri_py.nn.layers import Linear, Norm
from colibri_py.nn.rope import Rope, ScaledRopeConfig
from colibri_py.runtime.graph import SIGMOID, Graph
from colibri_py.runtime.handles import Cache
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    Size,
)
from colibri_py.weights.matrices import Part, Precision

_DIVISORS = "model.rope_divisors"


class GqaConfig(ScaledRopeConfig):
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False
    gguf_rope_interleaved: bool = False  # the rows of q and k are so ordered that neighbours pair
    gguf_rope_divisors: bool = False  # Llama 3's scaling comes as a tensor
    use_sliding_window: bool = True
    sliding_window: Annotated[float | None, EMPTY_IS_ABSENT] = None
    attention_chunk_size: Annotated[float | None, EMPTY_IS_ABSENT] = None

    def window_of(self, index: int) -> int | None:
        """For a family whose `layer_types` say which layers have a window."""
        kinds = self.layer_kinds("layer_types", ("sliding_attention", "full_attention"))
        return self.window if kinds[index] == "sliding_attention" else None

    @property
    def window(self) -> int:
        size = self.sliding_window
        if not size or not 1 <= size < 2**30 or size % 1:
            raise self.refuse("sliding_window", "need a whole number of positions, below 2^30")
        return int(size)


def refuse_local_attention(config: GqaConfig) -> None:
    """A window that holds the longest sequence, or that no layer uses, changes nothing."""
    if config.layer_types is not None:
        config.layer_kinds("layer_types", ("full_attention", "attention"))
    elif config.use_sliding_window:
        longest = config.max_position_embeddings or math.inf
        for field in ("sliding_window", "attention_chunk_size"):
            if (getattr(config, field) or longest) < longest:
                raise config.refuse(field, "only attention to the whole context is supported")


class Gqa:
    """The scores' `scale` is one over the root of a head's width, unless it is given.

    Args:
        normed: Queries and keys pass through an RMSNorm, over all their heads or over each.
        limit: Queries, keys and values are then clamped to this magnitude.
        gated: Each head's query is followed by a gate, whose sigmoid scales the head's output.
        window: How many positions a token sees, its own included.
        sinks: Each head has one more score in its softmax, which has no value.
    """

    def __init__(
        self,
        config: GqaConfig,
        weights: Weights,
        name: str,
        scale: float | None = None,
        *,
        normed: Literal["together", "each"] | None = None,
        limit: float = math.inf,
        gated: bool = False,
        window: int | None = None,
        sinks: bool = False,
    ) -> None:
        width = config.hidden_size
        self._heads = heads = config.num_attention_heads
        self._kv_heads = kv_heads = config.num_key_value_heads or heads
        self._dim = dim = config.head_dim or width // heads
        if heads % kv_heads:
            raise config.refuse("num_key_value_heads", f"it must divide the {heads} query heads")
        if dim == 0:
            raise config.refuse("num_attention_heads", f"hidden_size is only {width}")
        self._scale = dim**-0.5 if scale is None else scale
        self._lengthening = config.lengthening
        if (rotary_dim := config.rotary_dim(dim)) == dim:
            self._scale *= self._lengthening**2
        self._gated = gated
        self._limit = limit
        linear = partial(Linear, weights, biased=config.attention_bias)
        self._query = linear(Part(f"{name}.q_proj", heads * dim * (1 + gated), width))
        # These are small, and every query head of a group and every later token reads their errors.
        self._key_value = linear(
            Part(f"{name}.k_proj", kv_heads * dim, width),
            Part(f"{name}.v_proj", kv_heads * dim, width),
            precision=Precision.SENSITIVE,
        )
        self._output = linear(Part(f"{name}.o_proj", width, heads * dim))
        self._rope = Rope(
            config,
            weights,
            rotary_dim,
            interleaved=config.gguf_rope_interleaved,
            divisors=_DIVISORS if config.gguf_rope_divisors else None,
        )
        self._cache = Cache(kv_heads, 2 * dim, window)
        self._sinks = weights.vector(f"{name}.sinks", heads) if sinks else None
        weights.state(self._cache)
        self._query_norm = self._key_norm = None
        if normed:
            widths = (dim, dim) if normed == "each" else (heads * dim, kv_heads * dim)
            norm = partial(Norm, weights, epsilon=config.rms_norm_eps, offset=config.norm_offset)
            self._query_norm = norm(f"{name}.q_norm", widths[0])
            self._key_norm = norm(f"{name}.k_norm", widths[1])

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads, kv_heads, dim = self._heads, self._kv_heads, self._dim
        q = self._query(g, x)
        if self._gated:
            q, gate = q.with_cols(2 * dim).split(dim, dim)
            q = g.contiguous(q).with_cols(heads * dim)
        k, v = self._key_value(g, x).split(kv_heads * dim, kv_heads * dim)
        q, v = self._turned(g, q, self._query_norm), self._clamped(g, v)
        g.kv_write(self._turned(g, k, self._key_norm), v, self._cache, kv_heads=kv_heads)
        attended = g.attention(
            q,
            self._cache,
            heads=heads,
            kv_heads=kv_heads,
            values=range(dim, 2 * dim),
            scale=self._scale,
            sinks=self._sinks,
        )
        if self._gated:
            attended = g.gate(gate, attended.with_cols(dim), SIGMOID).with_cols(heads * dim)
        return self._output(g, attended)

    def remember(self, g: Graph, x: Tensor) -> None:
        """Only write the cache."""
        k, v = self._key_value(g, x).split(*[self._kv_heads * self._dim] * 2)
        k, v = self._turned(g, k, self._key_norm), self._clamped(g, v)
        g.kv_write(k, v, self._cache, kv_heads=self._kv_heads)

    def _turned(self, g: Graph, x: Tensor, norm: Norm | None) -> Tensor:
        x = self._clamped(g, norm(g, x) if norm else x)
        if self._rope.dim == self._dim:
            return self._rope(g, x)
        heads = g.contiguous(x).with_cols(self._dim)
        part = heads.columns(0, self._rope.dim)
        self._rope(g, g.scale(part, self._lengthening), x.cols // self._dim, out=part)
        return heads.with_cols(x.cols)

    def _clamped(self, g: Graph, x: Tensor) -> Tensor:
        return g.clamp(x, self._limit) if self._limit < math.inf else x
