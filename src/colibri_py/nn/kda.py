"""Kimi Delta Attention: a linear attention whose state is one matrix for each head."""

import numpy as np

from colibri_py.runtime.graph import Graph, KdaWeights
from colibri_py.runtime.handles import Recurrent
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, Precision


class Kda:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        linear = config.section("linear_attn_config")
        width = config.size("hidden_size")

        def size(key: str, flat_key: str, minimum: int = 1) -> int:
            """transformers also keeps each size at the top level, which counts less."""
            if config.has(flat_key) and not linear.has(key):
                return config.size(flat_key, minimum=minimum)
            return linear.size(key, minimum=minimum)

        self._heads = heads = size("num_heads", "linear_num_heads")
        self._dim = dim = size("head_dim", "linear_head_dim")
        taps = size("short_conv_kernel_size", "linear_conv_kernel_dim", minimum=2)
        inner = heads * dim

        inputs = [Part(f"{name}.{p}_proj", inner, width) for p in "qkv"]
        self._gate_up = None
        if linear.flag("use_full_rank_gate", False):
            inputs.append(Part(f"{name}.g_proj", inner, width))
        else:
            inputs.append(Part(f"{name}.g_a_proj", dim, width))
            self._gate_up = weights.matrix(
                Part(f"{name}.g_b_proj", inner, dim), precision=Precision.FULL
            )
        self._qkv_gate = weights.matrix(*inputs)
        self._gate_width = inputs[-1].rows
        self._decay_beta = weights.matrix(
            Part(f"{name}.f_a_proj", dim, width),
            Part(f"{name}.b_proj", heads, width),
            precision=Precision.FULL,
        )
        self._decay_up = weights.matrix(
            Part(f"{name}.f_b_proj", inner, dim), precision=Precision.FULL
        )
        self._output = weights.matrix(Part(f"{name}.o_proj", width, inner))

        filters = [Array(f"{name}.{p}_conv1d.weight", (inner, 1, taps)) for p in "qkv"]
        self._step = KdaWeights(
            taps=weights.tensor(taps, 3 * inner, lambda *qkv: np.vstack(qkv).T, *filters),
            decay_bias=weights.vector(f"{name}.dt_bias", inner),
            # One rate for each head, though the release pads the tensor to the head's width.
            log_rate=weights.vector(f"{name}.A_log", heads, leading=True),
            norm_weight=weights.vector(f"{name}.o_norm.weight", dim),
            log_floor=linear.bound("gate_lower_bound", -np.inf),
            epsilon=config.number("rms_norm_eps"),
        )
        self._window, self._matrices = Recurrent(taps - 1, 3 * inner), Recurrent(inner, dim)
        weights.state(self._window, self._matrices)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        inner = self._heads * self._dim
        qkv, gate = g.matmul(x, self._qkv_gate).split(3 * inner, self._gate_width)
        if self._gate_up:
            gate = g.matmul(gate, self._gate_up)
        low_rank_decay, beta = g.matmul(x, self._decay_beta).split(self._dim, self._heads)
        recalled = g.kda_step(
            qkv,
            decay=g.matmul(low_rank_decay, self._decay_up),
            beta=beta,
            gate=gate,
            weights=self._step,
            window=self._window,
            state=self._matrices,
        )
        return g.matmul(recalled, self._output)
