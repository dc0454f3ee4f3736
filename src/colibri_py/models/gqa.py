"""Grouped-query attention with rotary positions."""

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.matrices import Part, Precision
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import Graph, rope_frequencies
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor


class Gqa:
    def __init__(self, config: Config, weights: Weights, name: str, scale: float) -> None:
        if config.flag("attention_bias", False):
            raise config.refuse("attention_bias", "biases are not supported")
        width = config.size("hidden_size")
        self._heads = heads = config.size("num_attention_heads")
        self._kv_heads = kv_heads = config.size("num_key_value_heads", heads)
        self._dim = dim = config.size("head_dim", width // heads)
        self._scale = scale
        self._query = weights.matrix(Part(f"{name}.q_proj", heads * dim, width))
        # These are small, and every query head of a group and every later token reads their errors.
        self._key_value = weights.matrix(
            Part(f"{name}.k_proj", kv_heads * dim, width),
            Part(f"{name}.v_proj", kv_heads * dim, width),
            precision=Precision.SENSITIVE,
        )
        self._output = weights.matrix(Part(f"{name}.o_proj", width, heads * dim))
        theta = _rope_theta(config)
        self._frequencies = weights.tensor(1, dim, lambda: rope_frequencies(dim, theta))

    def __call__(self, g: Graph, state: State, x: Tensor) -> Tensor:
        heads, kv_heads, dim = self._heads, self._kv_heads, self._dim
        q = g.rope(g.matmul(x, self._query), self._frequencies)
        k, v = g.matmul(x, self._key_value).split(kv_heads * dim, kv_heads * dim)
        k = g.rope(k, self._frequencies)
        cache = state.cache(self, kv_heads, 2 * dim)
        g.kv_write(k, v, cache, kv_heads=kv_heads)
        attended = g.attention(
            q, cache, heads=heads, kv_heads=kv_heads, values=range(dim, 2 * dim), scale=self._scale
        )
        return g.matmul(attended, self._output)


def _rope_theta(config: Config) -> float:
    """Newer configs keep it under rope_parameters."""
    if config.has("rope_scaling"):
        raise config.refuse("rope_scaling", "scaled RoPE is not supported")
    rope = config.section("rope_parameters") if config.has("rope_parameters") else config
    if rope.text("rope_type", "default") != "default":
        raise rope.refuse("rope_type", "scaled RoPE is not supported")
    if rope.number("rope_theta") <= 0:
        raise rope.refuse("rope_theta", "need a positive number")
    return rope.number("rope_theta")
