"""Kimi K3: KDA and MLA layers, attention over residual blocks (AttnRes), and LatentMoE."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np

from colibri_py._native import Activation
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.models.kimi_linear import KimiConfig, attention, dense_mlp, moe_parts
from colibri_py.nn.decoder import layer_name
from colibri_py.nn.indexer import Indexer
from colibri_py.nn.layers import GatedMlp, Norm, Vocabulary
from colibri_py.nn.moe import link
from colibri_py.runtime.graph import Graph, situ
from colibri_py.runtime.handles import Weight
from colibri_py.runtime.tensor import Tensor
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Size,
    only,
)
from colibri_py.weights.manifest import Array
from colibri_py.weights.matrices import Part


class KimiK3Config(KimiConfig):
    """transformers lacks this family, so no size has a default."""

    attn_res_block_size: Size
    routed_expert_hidden_size: Size
    latent_moe_use_norm: Annotated[bool, only(True, reason="only a normed latent is supported")]
    hidden_act: Annotated[str, only("situ")]
    activation_situ_beta: float
    activation_situ_linear_beta: float
    dsa_config: Annotated[
        Any, only(None, reason="a model with an indexer has the type kimi_k31")
    ] = None

    @property
    def activation(self) -> Activation:
        return situ(self.activation_situ_beta, self.activation_situ_linear_beta)

    @property
    def normalizes_scores(self) -> bool:
        """The model's code leaves a single expert its score."""
        return self.norm_topk_prob and self.num_experts_per_tok > 1


class LatentMoe:
    """Routed experts that work in a narrower space, beside a shared MLP at full width."""

    def __init__(self, config: KimiK3Config, weights: Weights, name: str) -> None:
        width, latent = config.hidden_size, config.routed_expert_hidden_size
        self.routed, self._shared = moe_parts(config, weights, name, latent, config.activation)
        self._down = weights.matrix(Part(f"{name}.routed_expert_down_proj", latent, width))
        self._up = weights.matrix(Part(f"{name}.routed_expert_up_proj", width, latent))
        self._norm = Norm(weights, f"{name}.routed_expert_norm", latent, config.rms_norm_eps)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        block = self.routed.begin(g, x, g.matmul(x, self._down))
        shared = self._shared(g, x) if self._shared else None  # while missing experts load
        mixed = g.moe_block_end(block)
        del block  # These results are a long prompt's largest, and their memory is needed.
        routed = g.matmul(self._norm(g, mixed), self._up)
        return routed if shared is None else g.add(routed, shared, out=routed)


class Residuals:
    """What a token carries up the stack: the sums of finished blocks, and of the current one."""

    def __init__(self, g: Graph, embedding: Tensor, most_blocks: int) -> None:
        self.running: Tensor | None = embedding
        self.width = embedding.cols
        self._g = g
        self._blocks = g.empty(embedding.rows, most_blocks * self.width)
        self._finished = 0

    def finish_block(self) -> None:
        assert self.running is not None
        self._g.copy(self.running, self._blocks.columns(self._finished * self.width, self.width))
        self._finished += 1
        self.running = None

    def add(self, update: Tensor) -> Tensor:
        self.running = update if self.running is None else self._g.add(self.running, update)
        return self.running

    def keep_outputs(self) -> None:
        """Drop the rows that want no logits."""
        assert self.running is not None
        self.running, self._blocks = self._g.outputs(self.running), self._g.outputs(self._blocks)

    def mix(self, scorer: Weight, epsilon: float) -> Tensor:
        """The blend that a sublayer reads."""
        assert self.running is not None
        if not self._finished:
            return self.running
        blocks = self._blocks.columns(0, self._finished * self.width)
        return self._g.attn_res_mix(blocks, self.running, scorer, epsilon)


class ResidualReader:
    """A sublayer's input: its own blend of the residuals, normed."""

    def __init__(
        self, config: KimiK3Config, weights: Weights, mix_name: str, norm_name: str
    ) -> None:
        width, self._epsilon = config.hidden_size, config.rms_norm_eps
        key_norm = Array(f"{mix_name}_norm.weight", (width,))
        query = Array(f"{mix_name}_proj.weight", (1, width))
        self._scorer = weights.tensor(1, width, np.multiply, key_norm, query)
        self._norm = Norm(weights, norm_name, width, self._epsilon)

    def __call__(self, g: Graph, residuals: Residuals) -> Tensor:
        return self._norm(g, residuals.mix(self._scorer, self._epsilon))


class Layer:
    def __init__(
        self, config: KimiK3Config, weights: Weights, index: int, indexer: Indexer | None
    ) -> None:
        name = layer_name(index)
        self.starts_block = index % config.attn_res_block_size == 0
        reader = partial(ResidualReader, config, weights)
        self._attention_input = reader(f"{name}.self_attention_res", f"{name}.input_layernorm")
        self._mlp_input = reader(f"{name}.mlp_res", f"{name}.post_attention_layernorm")

        self._attention = attention(config, weights, index, indexer)
        self.mlp: LatentMoe | GatedMlp
        if config.is_moe_layer(index):
            self.mlp = LatentMoe(config, weights, f"{name}.block_sparse_moe")
        else:
            self.mlp = dense_mlp(config, weights, index, config.activation)

    def __call__(self, g: Graph, residuals: Residuals) -> None:
        x = g.tap("nrm_attn", self._attention_input(g, residuals))
        if self.starts_block:
            residuals.finish_block()
        residuals.add(g.tap("att", g.in_tiles(partial(self._attention, g), x)))
        del x  # so that its memory serves the next
        x = g.tap("nrm_mlp", self._mlp_input(g, residuals))
        g.tap("hidden", residuals.add(g.tap("mlp", self.mlp(g, x))))


class KimiK3:
    dense_limit: int | None = None

    def __init__(
        self, config: KimiK3Config, weights: Weights, indexers: Mapping[int, Indexer] | None = None
    ) -> None:
        indexers = indexers or {}
        self.vocabulary = Vocabulary(config, weights)
        self._layers = []
        for index in config.layer_indices:
            with weights.layer(index):
                self._layers.append(Layer(config, weights, index, indexers.get(index)))
        link(layer.mlp.routed for layer in self._layers if isinstance(layer.mlp, LatentMoe))
        self._head_input = ResidualReader(config, weights, "model.output_attn_res", "model.norm")

    def forward(self, g: Graph, ids: Tensor) -> Tensor:
        blocks = sum(layer.starts_block for layer in self._layers)
        residuals = Residuals(g, g.embed(self.vocabulary.embedding, ids), blocks)
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                layer(g, residuals)
        residuals.keep_outputs()
        x = g.tap("final_norm", self._head_input(g, residuals))
        return g.matmul(x, self.vocabulary.head)


FAMILY = Family(KimiK3Config, KimiK3, ChatFacts("Kimi K3", syntax="xtml"))
