"""Gated DeltaNet: KDA with one decay for each head, and with value heads that share their keys."""

import numpy as np

from colibri_py.nn.config import ModelConfig
from colibri_py.nn.kda import Taps
from colibri_py.runtime.graph import Graph, KdaWeights
from colibri_py.runtime.handles import Recurrent
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import Size
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, Precision


class GatedDeltaConfig(ModelConfig):
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    gguf_cyclic_keys: bool = False  # value head i has key head i mod n, not that of its neighbours


class GatedDelta:
    def __init__(self, config: GatedDeltaConfig, weights: Weights, name: str) -> None:
        width, taps = config.hidden_size, config.linear_conv_kernel_dim
        self._heads = heads = config.linear_num_value_heads
        self._dim = dim = config.linear_value_head_dim
        key_heads, cyclic = config.linear_num_key_heads, config.gguf_cyclic_keys
        sharing, left_over = divmod(heads, key_heads)
        if left_over:
            raise config.refuse("linear_num_key_heads", f"it must divide the {heads} value heads")
        if config.linear_key_head_dim != dim:
            raise config.refuse("linear_key_head_dim", "it must equal linear_value_head_dim")
        inner = heads * dim
        self._qk_width = qk_width = 2 * key_heads * dim

        self._qkv_gate = weights.matrix(
            Part(f"{name}.in_proj_qkv", qk_width + inner, width),
            Part(f"{name}.in_proj_z", inner, width),
        )
        self._decay_beta = weights.matrix(
            *(Part(f"{name}.in_proj_{part}", heads, width) for part in "ab"),
            precision=Precision.FULL,
        )
        self._output = weights.matrix(Part(f"{name}.out_proj", width, inner))

        def shared_taps(filters: Floats) -> Floats:
            q, k, v = np.split(filters.reshape(-1, dim, taps), [key_heads, 2 * key_heads])
            shared = np.arange(heads) % key_heads if cyclic else np.arange(heads) // sharing
            return np.concatenate([q[shared], k[shared], v]).reshape(-1, taps).T

        filters = Array(f"{name}.conv1d.weight", (qk_width + inner, 1, taps))
        self._step = KdaWeights(
            taps=weights.tensor(taps, 3 * inner, shared_taps, filters),
            decay_bias=weights.vector(f"{name}.dt_bias", heads),
            log_rate=weights.vector(f"{name}.A_log", heads),
            norm_weight=weights.vector(f"{name}.norm.weight", dim),
            log_floor=-np.inf,
            epsilon=config.rms_norm_eps,
            silu_gate=True,
            cyclic_keys=cyclic,
        )
        self._window, self._matrices = Recurrent(taps - 1, 3 * inner), Recurrent(inner, dim)
        weights.state(self._window, self._matrices)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        inner = self._heads * self._dim
        decay, beta = g.matmul(x, self._decay_beta).split(self._heads, self._heads)
        qkv, gate = g.matmul(x, self._qkv_gate).split(self._qk_width + inner, inner)
        state = {"window": self._window, "state": self._matrices}
        recalled = g.kda_step(qkv, decay=decay, beta=beta, gate=gate, weights=self._step, **state)
        return g.matmul(recalled, self._output)
