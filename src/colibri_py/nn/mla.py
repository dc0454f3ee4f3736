"""Multi-head latent attention, in its absorbed form.

Each head's key map is folded into its query and its value map applied after the softmax, so the
cache holds one latent and one shared key for a token, whatever the number of heads.
"""

from colibri_py.nn.config import ModelConfig, NoBias
from colibri_py.nn.indexer import Selection
from colibri_py.nn.layers import Norm
from colibri_py.nn.rope import Rope
from colibri_py.runtime.graph import SIGMOID, Graph
from colibri_py.runtime.handles import Cache, Weight
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Size,
)
from colibri_py.weights.manifest import Array, Formula
from colibri_py.weights.matrices import Part, Precision

_LATENT_EPSILON = 1e-6  # fixed in the models' code, whatever rms_norm_eps is


class MlaConfig(ModelConfig):
    num_attention_heads: Size
    q_lora_rank: Size | None = None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    attention_bias: NoBias = False


def _maps(config: MlaConfig, weights: Weights, name: str) -> list[Weight]:
    """Each head's key map, transposed, and its value map. A release has them in one matrix."""
    heads, rank = config.num_attention_heads, config.kv_lora_rank
    own, value_dim = config.qk_nope_head_dim, config.v_head_dim
    keys = Part(f"{name}.key_maps_transposed", heads * rank, own)
    values = Part(f"{name}.value_maps", heads * value_dim, rank)
    both = Array(f"{name}.kv_b_proj.weight", (heads * (own + value_dim), rank))
    if not weights.has(both.name) and weights.has(keys.own_tensor):
        # They were parted before they were quantized, so they are used as they are.
        return [weights.matrix(part, precision=Precision.SENSITIVE) for part in (keys, values)]

    def by_head(maps: Floats) -> Floats:
        return maps.reshape(heads, own + value_dim, rank)

    formulas = {
        keys: Formula((both,), lambda maps: by_head(maps)[:, :own].swapaxes(1, 2)),
        values: Formula((both,), lambda maps: by_head(maps)[:, own:]),
    }
    return [weights.derived_matrix(*each, Precision.SENSITIVE) for each in formulas.items()]


class Mla:
    """The config says whether queries have a latent too.

    Args:
        rope: Turns the shared key and its part of each query. Without it there are no positions.
        selection: Limits what each row attends to.
        gated: The output passes a sigmoid gate.
        window: How many positions a token sees, its own included.
    """

    def __init__(
        self,
        config: MlaConfig,
        weights: Weights,
        name: str,
        rope: Rope | None = None,
        selection: Selection | None = None,
        *,
        gated: bool = False,
        window: int | None = None,
    ) -> None:
        self._rope, self._selection = rope, selection
        width = config.hidden_size
        self._heads = heads = config.num_attention_heads
        self._own_dim = own = config.qk_nope_head_dim
        self._shared_dim = shared = config.qk_rope_head_dim
        self._rank = rank = config.kv_lora_rank
        value_dim = config.v_head_dim

        self._kv_norm = Norm(weights, f"{name}.kv_a_layernorm", rank, _LATENT_EPSILON)
        q_width = heads * (own + shared)
        query = Part(f"{name}.q_proj", q_width, width)
        self._q_latent: tuple[Norm, Weight] | None = None
        if config.q_lora_rank:
            query = Part(f"{name}.q_a_proj", config.q_lora_rank, width)
            self._q_latent = (
                Norm(weights, f"{name}.q_a_layernorm", query.rows, _LATENT_EPSILON),
                weights.matrix(Part(f"{name}.q_b_proj", q_width, query.rows)),
            )
        inputs = [query, Part(f"{name}.kv_a_proj_with_mqa", rank + shared, width)]
        if gated:
            inputs.append(Part(f"{name}.g_proj", heads * value_dim, width))
        self._inputs = weights.matrix(*inputs)
        self._input_widths = [part.rows for part in inputs]
        self._output = weights.matrix(Part(f"{name}.o_proj", width, heads * value_dim))

        self._key_maps_transposed, self._value_maps = _maps(config, weights, name)
        self._cache = Cache(1, rank + shared, window)
        weights.state(self._cache, *(selection.caches if selection else ()))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        heads, rank, cache = self._heads, self._rank, self._cache
        q, kv, *gate = g.matmul(x, self._inputs).split(*self._input_widths)
        self._write(g, kv)

        selected = None
        if self._q_latent:
            norm, up = self._q_latent
            q_latent = norm(g, q)
            q = g.matmul(q_latent, up)
            selected = self._selection(g, x, q_latent) if self._selection else None
        latents = g.attention(
            self._absorbed(g, q),
            cache,
            heads=heads,
            kv_heads=1,
            values=range(rank),
            scale=(self._own_dim + self._shared_dim) ** -0.5,
            selected=selected,
        )
        values = g.matmul(latents.with_cols(rank), self._value_maps, heads=heads)
        values = values.with_cols(heads * values.cols)
        return g.matmul(g.gate(gate[0], values, SIGMOID) if gate else values, self._output)

    def remember(self, g: Graph, x: Tensor) -> None:
        """Only write the cache. It must have no selection."""
        self._write(g, g.matmul(x, self._inputs).split(*self._input_widths)[1])

    def _write(self, g: Graph, kv: Tensor) -> None:
        latent, shared_key = kv.split(self._rank, self._shared_dim)
        if self._rope:
            shared_key = self._rope(g, shared_key)
        g.kv_write(self._kv_norm(g, latent), shared_key, self._cache, kv_heads=1)

    def _absorbed(self, g: Graph, q: Tensor) -> Tensor:
        """Each head's query as it meets a cache entry."""
        heads, rank, shared = self._heads, self._rank, self._shared_dim
        if not q.contiguous:
            q = g.scale(q, 1.0)
        q_own, q_shared = q.with_cols(self._own_dim + shared).split(self._own_dim, shared)
        query = g.empty(q.rows * heads, rank + shared)
        g.matmul(q_own, self._key_maps_transposed, heads=heads, out=query.columns(0, rank))
        if self._rope:
            self._rope(g, q_shared, heads, out=query.columns(rank, shared))
        else:
            g.copy(q_shared, query.columns(rank, shared))
        return query.with_cols(heads * query.cols)
