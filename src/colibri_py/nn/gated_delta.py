"""Gated DeltaNet: KDA with one decay for each head, and with value heads that share their keys."""

import numpy as np

from colibri_py.nn.config import ModelConfig
from colibri_py.nn.kda import Taps
from colibri_py.nn.layers import Spread
from colibri_py.runtime.graph import SILU, Graph, KdaWeights
from colibri_py.runtime.handles import Recurrent
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import Size
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, Precision

_MOST_SHARING = 16  # value heads to a key head, each of which costs an operation


class GatedDeltaConfig(ModelConfig):
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32


class GatedDelta:
    def __init__(self, config: GatedDeltaConfig, weights: Weights, name: str) -> None:
        width, taps = config.hidden_size, config.linear_conv_kernel_dim
        self._heads = heads = config.linear_num_value_heads
        self._dim = dim = config.linear_value_head_dim
        self._sharing, left_over = divmod(heads, config.linear_num_key_heads)
        if left_over or self._sharing > _MOST_SHARING:
            reason = f"each must serve 1 to {_MOST_SHARING} of the {heads} value heads, all alike"
            raise config.refuse("linear_num_key_heads", reason)
        if config.linear_key_head_dim != dim:
            raise config.refuse("linear_key_head_dim", "it must equal linear_value_head_dim")
        inner = heads * dim
        self._qk_width = qk_width = 2 * config.linear_num_key_heads * dim

        self._qkv_gate = weights.matrix(
            Part(f"{name}.in_proj_qkv", qk_width + inner, width),
            Part(f"{name}.in_proj_z", inner, width),
        )
        self._decay_beta = weights.matrix(
            *(Part(f"{name}.in_proj_{part}", heads, width) for part in "ab"),
            precision=Precision.FULL,
        )
        self._spread = Spread(weights, f"{name}.decay_spread", heads, dim)
        self._output = weights.matrix(Part(f"{name}.out_proj", width, inner))

        def shared_taps(filters: Floats) -> Floats:
            qk, values = np.split(filters.reshape(-1, dim, taps), [qk_width // dim])
            return np.concatenate([qk.repeat(self._sharing, axis=0), values]).reshape(-1, taps).T

        filters = Array(f"{name}.conv1d.weight", (qk_width + inner, 1, taps))
        self._step = KdaWeights(
            taps=weights.tensor(taps, 3 * inner, shared_taps, filters),
            decay_bias=weights.tensor(
                1, inner, lambda bias: bias.repeat(dim), Array(f"{name}.dt_bias", (heads,))
            ),
            log_rate=weights.vector(f"{name}.A_log", heads),
            # KDA's own gate is a sigmoid. It gets zeros, and so halves the output.
            norm_weight=weights.tensor(
                1, dim, lambda weight: 2 * weight, Array(f"{name}.norm.weight", (dim,))
            ),
            log_floor=-np.inf,
            epsilon=config.rms_norm_eps,
        )
        self._window, self._matrices = Recurrent(taps - 1, 3 * inner), Recurrent(inner, dim)
        weights.state(self._window, self._matrices)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        inner = self._heads * self._dim
        decay, beta = g.matmul(x, self._decay_beta).split(self._heads, self._heads)
        qkv, gate = g.matmul(x, self._qkv_gate).split(self._qk_width + inner, inner)
        recalled = g.kda_step(
            self._for_each_value_head(g, qkv),
            decay=self._spread(g, decay),
            beta=beta,
            gate=g.scale(gate, 0),
            weights=self._step,
            window=self._window,
            state=self._matrices,
        )
        return g.matmul(g.gate(gate, recalled, SILU), self._output)

    def _for_each_value_head(self, g: Graph, qkv: Tensor) -> Tensor:
        """Neighbouring value heads get copies of one query and key."""
        if self._sharing == 1:
            return qkv
        inner, dim = self._heads * self._dim, self._dim
        qk, values = qkv.split(self._qk_width, inner)
        heads = g.contiguous(qk).with_cols(dim)
        repeated = g.empty(heads.rows, self._sharing * dim)
        for copy in repeated.split(*[dim] * self._sharing):
            g.copy(heads, copy)
        out = g.empty(qkv.rows, 3 * inner)
        g.copy(repeated.with_cols(2 * inner), out.columns(0, 2 * inner))
        g.copy(values, out.columns(2 * inner, inner))
        return out
