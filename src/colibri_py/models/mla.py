"""Gated multi-head latent attention without positions, in its absorbed form.

Each head's key map is folded into its query and its value map applied after the softmax, so the
cache holds one latent and one shared key for a token, whatever the number of heads.
"""

import numpy as np
from numpy.typing import NDArray

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.matrices import Part, Precision
from colibri_py.models.layers import Norm
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import SIGMOID, Graph
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor

_LATENT_EPSILON = 1e-6  # fixed in the models' code, whatever rms_norm_eps is


class Mla:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        for key in ("mla_use_nope", "mla_use_output_gate"):
            if not config.flag(key, False):
                raise config.refuse(key, "only gated MLA without positions is supported")
        width = config.size("hidden_size")
        self._heads = heads = config.size("num_attention_heads")
        self._own_dim = own = config.size("qk_nope_head_dim")
        self._shared_dim = shared = config.size("qk_rope_head_dim")  # used, but never rotated
        self._rank = rank = config.size("kv_lora_rank")
        q_rank = config.size("q_lora_rank")
        value_dim = config.size("v_head_dim")

        self._input_widths = q_rank, rank, shared, heads * value_dim
        self._inputs = weights.matrix(
            Part(f"{name}.q_a_proj", q_rank, width),
            Part(f"{name}.kv_a_proj_with_mqa", rank + shared, width),
            Part(f"{name}.g_proj", heads * value_dim, width),
        )
        self._q_norm = Norm(weights, f"{name}.q_a_layernorm", q_rank, _LATENT_EPSILON)
        self._kv_norm = Norm(weights, f"{name}.kv_a_layernorm", rank, _LATENT_EPSILON)
        self._q_up = weights.matrix(Part(f"{name}.q_b_proj", heads * (own + shared), q_rank))
        self._output = weights.matrix(Part(f"{name}.o_proj", width, heads * value_dim))

        kv_up = weights.floats(f"{name}.kv_b_proj.weight", heads * (own + value_dim), rank)

        def by_head() -> NDArray[np.float32]:
            return kv_up().reshape(heads, own + value_dim, rank)

        self._key_maps_transposed = weights.derived_matrix(
            Part(f"{name}.key_maps_transposed", heads * rank, own),
            lambda: by_head()[:, :own].swapaxes(1, 2),
            Precision.SENSITIVE,
        )
        self._value_maps = weights.derived_matrix(
            Part(f"{name}.value_maps", heads * value_dim, rank),
            lambda: by_head()[:, own:],
            Precision.SENSITIVE,
        )

    def __call__(self, g: Graph, state: State, x: Tensor) -> Tensor:
        heads, rank, entry = self._heads, self._rank, self._rank + self._shared_dim
        q_latent, latent, shared_key, gate = g.matmul(x, self._inputs).split(*self._input_widths)
        cache = state.cache(self, 1, entry)
        g.kv_write(self._kv_norm(g, latent), shared_key, cache, kv_heads=1)

        q = g.matmul(self._q_norm(g, q_latent), self._q_up)
        head_dim = self._own_dim + self._shared_dim
        q_own, q_shared = q.with_cols(head_dim).split(self._own_dim, self._shared_dim)
        query = g.empty(x.rows * heads, entry)
        g.matmul(q_own, self._key_maps_transposed, heads=heads, out=query.columns(0, rank))
        g.copy(q_shared, query.columns(rank, self._shared_dim))

        latents = g.attention(
            query.with_cols(heads * entry),
            cache,
            heads=heads,
            kv_heads=1,
            values=range(rank),
            scale=head_dim**-0.5,
        )
        values = g.matmul(latents.with_cols(rank), self._value_maps, heads=heads)
        return g.matmul(g.gate(gate, values.with_cols(gate.cols), SIGMOID), self._output)
