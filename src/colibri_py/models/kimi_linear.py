"""Kimi Linear: KDA and MLA layers with plain residuals. Kimi K3 builds on these parts."""

from functools import partial
from typing import Annotated, Any

from colibri_py._native import Activation
from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import (
    Decoder,
    DecoderConfig,
    Sublayers,
    layer_name,
)
from colibri_py.nn.indexer import Indexer
from colibri_py.nn.kda import Kda, KdaConfig, Taps
from colibri_py.nn.layers import GatedMlp
from colibri_py.nn.mla import Mla, MlaConfig
from colibri_py.nn.moe import (
    Moe,
    RoutedExperts,
    SharedMoeConfig,
    separate_experts,
    shared_experts,
    sigmoid_router,
)
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config import Config
from colibri_py.weights.config_schema import (
    Count,
    ExpertCount,
    LayerCount,
    Positions,
    Size,
    only,
    spelled,
)

_IS_KDA = {"linear_attention": True, "full_attention": False, "mamba": True, "attention": False}
_MLA_PERIOD = 4  # where a config does not list its layers
_NoPositions = Annotated[bool, only(True, reason="only MLA without positions is supported")]


class KimiConfig(KdaConfig, MlaConfig, SharedMoeConfig):
    """What Kimi Linear and its descendants have in common."""

    mla_use_nope: _NoPositions
    mla_use_output_gate: bool = False
    num_experts_per_tok: Annotated[Size, spelled("num_experts_per_token")]
    n_shared_experts: Annotated[Count, spelled("num_shared_experts")]
    n_group: Annotated[Size, spelled("num_expert_group")] = 1
    norm_topk_prob: Annotated[bool, spelled("moe_renormalize")] = True
    moe_router_activation_func: Annotated[str, only("sigmoid")] = "sigmoid"

    @property
    def normalizes_scores(self) -> bool:
        return self.norm_topk_prob

    def is_kda_layer(self, index: int) -> bool:
        if self.layer_types is not None:
            return _IS_KDA[self.layer_kinds("layer_types", _IS_KDA)[index]]
        if (listed := self.linear_attn_config.kda_layers) is None:
            raise self.refuse("linear_attn_config.kda_layers", "need a list of integers")
        return index + 1 in listed


class KimiLinearConfig(KimiConfig, DecoderConfig):
    vocab_size: Size = 163840
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_hidden_layers: LayerCount = 27
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Annotated[
        Positions, spelled("model_max_length", "max_position_embeddings")
    ] = 1048576

    num_attention_heads: Size = 32
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    mla_use_nope: _NoPositions = True
    linear_num_heads: Size = 32
    linear_head_dim: Size = 128
    linear_conv_kernel_dim: Taps = 4

    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1024
    num_experts: Annotated[ExpertCount, spelled("num_experts", "num_local_experts")] = 256
    n_shared_experts: Annotated[Count, spelled("num_shared_experts", "n_shared_experts")] = 1
    num_experts_per_tok: Annotated[
        Size, spelled("num_experts_per_token", "num_experts_per_tok")
    ] = 8
    n_group: Annotated[Size, spelled("num_expert_group", "n_group")] = 1
    norm_topk_prob: Annotated[bool, spelled("moe_renormalize", "norm_topk_prob")] = True
    routed_scaling_factor: float = 2.446
    routed_expert_hidden_size: Annotated[
        Any, only(None, reason="latent experts belong to Kimi K3")
    ] = None

    def is_kda_layer(self, index: int) -> bool:
        if self.layer_types is None and self.linear_attn_config.kda_layers is None:
            return index == 0 or index % _MLA_PERIOD != 0
        return super().is_kda_layer(index)


def attention(
    config: KimiConfig, weights: Weights, index: int, indexer: Indexer | None = None
) -> Kda | Mla:
    name = f"{layer_name(index)}.self_attn"
    if config.is_kda_layer(index):
        return Kda(config, weights, name)
    return Mla(config, weights, name, selection=indexer, gated=config.mla_use_output_gate)


def dense_mlp(config: KimiConfig, weights: Weights, index: int, activation: Activation) -> GatedMlp:
    sizes = config.hidden_size, config.intermediate_size
    name = f"{layer_name(index)}.mlp"
    renamed = f"{layer_name(index)}.block_sparse_moe"  # as transformers saves it
    if not weights.has(f"{name}.up_proj.weight") and weights.has(f"{renamed}.up_proj.weight"):
        name = renamed
    return GatedMlp(weights, name, *sizes, activation)


def moe_parts(
    config: KimiConfig, weights: Weights, name: str, expert_width: int, activation: Activation
) -> tuple[RoutedExperts, GatedMlp | None]:
    """The routed experts, whose inputs are `expert_width` wide, and the shared one."""
    hidden = config.moe_intermediate_size
    count = weights.rows_of(f"{name}.gate")  # pruning may leave each layer its own count
    if count is None:
        count = config.num_experts
    router = sigmoid_router(config, weights, f"{name}.gate", count)
    shared = shared_experts(config, weights, name, activation)
    parts = separate_experts(name, expert_width, hidden, ("w1", "w2", "w3"))
    experts = weights.experts(count, router.top_k, parts)
    weighting = config.normalizes_scores, config.routed_scaling_factor
    return RoutedExperts(router, experts, activation, *weighting), shared


def _sublayers(config: KimiConfig, weights: Weights, index: int) -> Sublayers:
    mixer = attention(config, weights, index)
    if not config.is_moe_layer(index):
        return mixer, dense_mlp(config, weights, index, SILU)
    name = f"{layer_name(index)}.block_sparse_moe"
    return mixer, Moe(*moe_parts(config, weights, name, config.hidden_size, SILU))


class KimiLinear(Decoder):
    def __init__(self, config: KimiLinearConfig, weights: Weights) -> None:
        super().__init__(config, weights, partial(_sublayers, config, weights))


def _descendant(config: Config) -> str | None:
    """Kimi K3's `text_config` bears this family's name, and some conversions keep only that."""
    if not config.has("attn_res_block_size"):
        return None
    return "kimi_k31" if config.has("dsa_config") else "kimi_k3"


_TEMPLATE = """\
{%- for message in messages %}
    {{- '<|im_' + message.role + '|>' + (message.name or message.role) }}
    {{- '<|im_middle|>' + message.content + '<|im_end|>' }}
{%- endfor %}
<|im_assistant|>assistant<|im_middle|>"""

_CHAT = ChatFacts(
    "Kimi Linear",
    built_in_template=_TEMPLATE,
    stop_tokens=("<|im_end|>",),
    other_tokens=("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>"),
    has_tools=False,
)

FAMILY = Family(KimiLinearConfig, KimiLinear, _CHAT, eos_token_id=163586, descendant=_descendant)
