"""Kimi K3: KDA and MLA layers, attention over residual blocks (AttnRes), and LatentMoE."""

from functools import partial

from colibri_py._native import Activation, Scoring
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.matrices import Part, Precision
from colibri_py.experts.source import ExpertParts
from colibri_py.models.kda import Kda
from colibri_py.models.layers import GatedMlp, Norm, Vocabulary
from colibri_py.models.mla import Mla
from colibri_py.models.moe import RoutedExperts, link
from colibri_py.models.weights import Weights
from colibri_py.runtime.graph import Graph, Router, situ
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Tensor


def _activation(config: Config) -> Activation:
    if config.text("hidden_act") != "situ":
        raise config.refuse("hidden_act", "only situ is supported")
    return situ(config.number("activation_situ_beta"), config.number("activation_situ_linear_beta"))


class LatentMoe:
    """Routed experts that work in a narrower space, beside a shared MLP at full width."""

    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        if config.size("num_expert_group", 1) != 1:
            raise config.refuse("num_expert_group", "grouped routing is not supported")
        if config.text("moe_router_activation_func", "sigmoid") != "sigmoid":
            raise config.refuse("moe_router_activation_func", "only sigmoid is supported")
        if not config.flag("latent_moe_use_norm", False):
            raise config.refuse("latent_moe_use_norm", "only a normed latent is supported")
        width, latent = config.size("hidden_size"), config.size("routed_expert_hidden_size")
        hidden = config.size("moe_intermediate_size")
        count = weights.rows_of(f"{name}.gate")  # pruning may leave each layer its own count
        top_k = config.size("num_experts_per_token")
        if top_k > count:
            raise config.refuse("num_experts_per_token", f"{name} has only {count} experts")
        normalize = config.flag("moe_renormalize", True) and top_k > 1
        scale = config.number("routed_scaling_factor", 1.0)
        activation = _activation(config)

        gate = weights.matrix(Part(f"{name}.gate", count, width), precision=Precision.FULL)
        bias = weights.vector(f"{name}.gate.e_score_correction_bias", count)
        router = Router(gate, top_k, Scoring.SIGMOID, bias)
        self._down = weights.matrix(Part(f"{name}.routed_expert_down_proj", latent, width))
        self._up = weights.matrix(Part(f"{name}.routed_expert_up_proj", width, latent))
        self._norm = Norm(
            weights, f"{name}.routed_expert_norm", latent, config.number("rms_norm_eps")
        )
        shared_hidden = hidden * config.size("num_shared_experts")
        self._shared = GatedMlp(weights, f"{name}.shared_experts", width, shared_hidden, activation)

        def parts(expert: int) -> ExpertParts:
            return ExpertParts(
                gate=Part(f"{name}.experts.{expert}.w1", hidden, latent),
                down=Part(f"{name}.experts.{expert}.w2", latent, hidden),
                up=Part(f"{name}.experts.{expert}.w3", hidden, latent),
            )

        experts = weights.experts(count, parts)
        self.routed = RoutedExperts(router, experts, activation, normalize, scale)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        block = self.routed.begin(g, x, g.matmul(x, self._down))
        shared = self._shared(g, x)  # while missing experts load
        routed = g.matmul(self._norm(g, g.moe_block_end(block)), self._up)
        return g.add(routed, shared)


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

    def mix(self, scorer: Tensor, epsilon: float, rows: int | None = None) -> Tensor:
        """The blend that a sublayer reads, for all rows or the last ones."""
        assert self.running is not None
        rows = rows or self.running.rows
        running = self.running.last_rows(rows)
        if not self._finished:
            return running
        blocks = self._blocks.columns(0, self._finished * self.width).last_rows(rows)
        return self._g.attn_res_mix(blocks, running, scorer, epsilon)


class ResidualReader:
    """A sublayer's input: its own blend of the residuals, normed."""

    def __init__(self, config: Config, weights: Weights, mix_name: str, norm_name: str) -> None:
        width, self._epsilon = config.size("hidden_size"), config.number("rms_norm_eps")
        key_norm = weights.floats(f"{mix_name}_norm.weight", width)
        query = weights.floats(f"{mix_name}_proj.weight", 1, width)
        self._scorer = weights.tensor(1, width, lambda: key_norm() * query())
        self._norm = Norm(weights, norm_name, width, self._epsilon)

    def __call__(self, g: Graph, residuals: Residuals, rows: int | None = None) -> Tensor:
        return self._norm(g, residuals.mix(self._scorer, self._epsilon, rows))


class Layer:
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.starts_block = index % config.size("attn_res_block_size") == 0
        reader = partial(ResidualReader, config, weights)
        self._attention_input = reader(f"{name}.self_attention_res", f"{name}.input_layernorm")
        self._mlp_input = reader(f"{name}.mlp_res", f"{name}.post_attention_layernorm")

        kda_layers = config.section("linear_attn_config").integers("kda_layers")  # counted from 1
        attention: type[Kda | Mla] = Kda if index + 1 in kda_layers else Mla
        self._attention = attention(config, weights, f"{name}.self_attn")

        self.mlp: LatentMoe | GatedMlp
        first_moe = config.size("first_k_dense_replace", 0, minimum=0)
        if index >= first_moe and index % config.size("moe_layer_freq", 1) == 0:
            self.mlp = LatentMoe(config, weights, f"{name}.block_sparse_moe")
        else:
            sizes = config.size("hidden_size"), config.size("intermediate_size")
            self.mlp = GatedMlp(weights, f"{name}.mlp", *sizes, _activation(config))

    def __call__(self, g: Graph, state: State, residuals: Residuals) -> None:
        x = g.tap("nrm_attn", self._attention_input(g, residuals))
        if self.starts_block:
            residuals.finish_block()
        residuals.add(g.tap("att", g.in_tiles(partial(self._attention, g, state), x)))
        x = g.tap("nrm_mlp", self._mlp_input(g, residuals))
        g.tap("hidden", residuals.add(g.tap("mlp", self.mlp(g, x))))


class KimiK3:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.vocabulary = Vocabulary(config, weights)
        count = config.size("num_hidden_layers")
        self._layers = [Layer(config, weights, index) for index in range(count)]
        link(layer.mlp.routed for layer in self._layers if isinstance(layer.mlp, LatentMoe))
        self._head_input = ResidualReader(config, weights, "model.output_attn_res", "model.norm")

    def forward(self, g: Graph, state: State, ids: Tensor, outputs: int) -> Tensor:
        blocks = sum(layer.starts_block for layer in self._layers)
        residuals = Residuals(g, g.embed(self.vocabulary.embedding, ids), blocks)
        for index, layer in enumerate(self._layers):
            with g.layer(index):
                layer(g, state, residuals)
        x = g.tap("final_norm", self._head_input(g, residuals, outputs))
        return g.matmul(x, self.vocabulary.head)
