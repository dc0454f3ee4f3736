"""Kimi Delta Attention: a linear attention whose state is one matrix for each head."""

from typing import Annotated

import numpy as np
from pydantic import Field

from colibri_py.nn.config import ModelConfig
from colibri_py.runtime.graph import Graph, KdaWeights
from colibri_py.runtime.handles import Recurrent
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Integer,
    Items,
    LowerBound,
    Section,
    Size,
)
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part, Precision

Taps = Annotated[Size, Field(ge=2)]


class _LinearAttention(Section):
    kda_layers: Items[Integer] | None = None  # counted from 1
    num_heads: Size | None = None
    head_dim: Size | None = None
    short_conv_kernel_size: Taps | None = None
    use_full_rank_gate: bool = False
    gate_lower_bound: LowerBound = -np.inf


class KdaConfig(ModelConfig):
    linear_attn_config: _LinearAttention = _LinearAttention.model_construct()
    # transformers also keeps each size at the top level, which counts less.
    linear_num_heads: Size | None = None
    linear_head_dim: Size | None = None
    linear_conv_kernel_dim: Taps | None = None


class Kda:
    def __init__(self, config: KdaConfig, weights: Weights, name: str) -> None:
        linear, width = config.linear_attn_config, config.hidden_size

        def size(field: str, at_top_level: int | None) -> int:
            found: int | None = getattr(linear, field) or at_top_level
            if found is None:
                raise config.refuse(f"linear_attn_config.{field}", "the model needs it")
            return found

        self._heads = heads = size("num_heads", config.linear_num_heads)
        self._dim = dim = size("head_dim", config.linear_head_dim)
        taps = size("short_conv_kernel_size", config.linear_conv_kernel_dim)
        inner = heads * dim

        inputs = [Part(f"{name}.{p}_proj", inner, width) for p in "qkv"]
        self._gate_up = None
        if linear.use_full_rank_gate:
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
            log_floor=linear.gate_lower_bound,
            epsilon=config.rms_norm_eps,
        )
        self._window, self._matrices = Recurrent(taps - 1, 3 * inner), Recurrent(inner, dim)
        weights.state(self._window, self._matrices)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        inner = self._heads * self._dim
        # The small products come first, so that a GPU runs the second beside the large one.
        low_rank_decay, beta = g.matmul(x, self._decay_beta).split(self._dim, self._heads)
        decay = g.matmul(low_rank_decay, self._decay_up)
        qkv, gate = g.matmul(x, self._qkv_gate).split(3 * inner, self._gate_width)
        if self._gate_up:
            gate = g.matmul(gate, self._gate_up)
        recalled = g.kda_step(
            qkv,
            decay=decay,
            beta=beta,
            gate=gate,
            weights=self._step,
            window=self._window,
            state=self._matrices,
        )
        return g.matmul(recalled, self._output)
