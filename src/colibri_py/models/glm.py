"""GLM-5.2: MLA with rotary positions and a sparse indexer, and experts beside a shared one."""

from typing import Annotated

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.models.family import Family
from colibri_py.nn.decoder import (
    Decoder,
    DecoderConfig,
    Mlp,
    Sublayers,
    layer_name,
)
from colibri_py.nn.head import Head, HeadNames
from colibri_py.nn.indexer import (
    Indexer,
    IndexerShape,
    Selection,
    SharedSelection,
    has_indexers,
    indexer_name,
)
from colibri_py.nn.layers import GatedMlp, Vocabulary
from colibri_py.nn.mla import Mla, MlaConfig
from colibri_py.nn.moe import (
    Moe,
    RoutedExperts,
    SharedMoeConfig,
    separate_experts,
    shared_experts,
    sigmoid_router,
)
from colibri_py.nn.rope import Rope, RopeConfig
from colibri_py.runtime.graph import SILU
from colibri_py.weights.builder import Weights
from colibri_py.weights.config_schema import (
    Count,
    ExpertCount,
    Kinds,
    LayerCount,
    Positions,
    Size,
    only,
    spelled,
)

_KEY_EPSILON = 1e-6  # fixed in the model's code, whatever rms_norm_eps is
_SELECTS = {"full": True, "shared": False, "F": True, "S": False}
_Interleaved = Annotated[bool, only(True, reason="only RoPE on neighbouring pairs is supported")]


class GlmConfig(MlaConfig, RopeConfig, SharedMoeConfig, DecoderConfig):
    vocab_size: Size = 154880
    hidden_size: Size = 6144
    intermediate_size: Size = 12288
    num_hidden_layers: LayerCount = 78
    num_nextn_predict_layers: Count = 0
    rms_norm_eps: float = 1e-5
    max_position_embeddings: Positions = 202752

    num_attention_heads: Size = 64
    q_lora_rank: Size = 2048
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 192
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 256
    rope_interleave: _Interleaved = True

    index_n_heads: Size = 32
    index_head_dim: Size = 128
    index_topk: Size = 2048
    indexer_rope_interleave: _Interleaved = True
    indexer_types: Annotated[Kinds | None, spelled("indexer_types", "index_topk_pattern")] = None
    index_topk_freq: Count = 1
    index_skip_topk_offset: Count = 2

    first_k_dense_replace: Count = 3
    moe_intermediate_size: Size = 2048
    num_experts: Annotated[
        ExpertCount, spelled("num_local_experts", "num_experts", "n_routed_experts")
    ] = 256
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 8
    scoring_func: Annotated[str, only("sigmoid")] = "sigmoid"
    routed_scaling_factor: float = 2.5


def _selecting_layers(config: GlmConfig) -> list[bool]:
    """For each layer, whether it has its own indexer. A config lists them, or gives a period."""
    if config.indexer_types is not None:
        key = "indexer_types"
        selects = [_SELECTS[kind] for kind in config.layer_kinds(key, _SELECTS)]
    else:
        key = "index_skip_topk_offset"
        offset, period = config.index_skip_topk_offset, config.index_topk_freq or 1
        selects = [max(index - offset + 1, 0) % period == 0 for index in config.layer_indices]
    if not selects[0]:
        raise config.refuse(key, "the first layer needs an indexer of its own")
    return selects


def _mlp(config: GlmConfig, weights: Weights, index: int) -> Mlp:
    name = f"{layer_name(index)}.mlp"
    if config.is_moe_layer(index):
        return _moe(config, weights, name)
    return GatedMlp(weights, name, config.hidden_size, config.intermediate_size, SILU)


def _moe(config: GlmConfig, weights: Weights, name: str) -> Moe:
    width, count, hidden = config.hidden_size, config.num_experts, config.moe_intermediate_size
    router = sigmoid_router(config, weights, f"{name}.gate", count)
    experts = weights.experts(count, router.top_k, separate_experts(name, width, hidden))
    weighting = config.norm_topk_prob, config.routed_scaling_factor
    shared = shared_experts(config, weights, name, SILU)
    return Moe(RoutedExperts(router, experts, SILU, *weighting), shared)


def _head(config: GlmConfig, weights: Weights, vocabulary: Vocabulary) -> Head:
    """The layer after the last. Its window takes the place of its indexer."""
    name = layer_name(config.num_hidden_layers)
    own = (f"{name}.{part}" for part in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))

    def sublayers(window: int) -> tuple[Mla, Moe]:
        rope = Rope(config, weights, config.qk_rope_head_dim, interleaved=True)
        attention = Mla(config, weights, f"{name}.self_attn", rope, window=window)
        return attention, _moe(config, weights, f"{name}.mlp")

    return Head(config, weights, vocabulary, HeadNames(name, *own), sublayers)


def _refuse_other_mathematics(config: GlmConfig) -> None:
    if config.mlp_layer_types is None and config.moe_layer_freq != 1:
        raise config.refuse("moe_layer_freq", "only 1 is supported")
    if config.layer_types is not None:
        config.layer_kinds("layer_types", ("indexed_attention", "deepseek_sparse_attention"))


class Glm(Decoder):
    def __init__(self, config: GlmConfig, weights: Weights) -> None:
        _refuse_other_mathematics(config)
        rope = Rope(config, weights, config.qk_rope_head_dim, interleaved=True)
        heads, dim, top_k = config.index_n_heads, config.index_head_dim, config.index_topk
        shape = IndexerShape(config.q_lora_rank, heads, dim, top_k, _KEY_EPSILON)
        selecting = _selecting_layers(config)
        if not has_indexers(config, weights.has):
            self.dense_limit = top_k

        def sublayers(index: int) -> Sublayers:
            selection: Selection | None = None
            if self.dense_limit is None:
                selection = SharedSelection(shape)
                if selecting[index]:
                    selection = Indexer(config, weights, indexer_name(index), shape, rope)
            attention = Mla(config, weights, f"{layer_name(index)}.self_attn", rope, selection)
            return attention, _mlp(config, weights, index)

        super().__init__(config, weights, sublayers)

        if count := config.num_nextn_predict_layers:
            self.head = _head(config, weights.apart(count), self.vocabulary)
            unread, index = weights.apart(count), config.num_hidden_layers
            with unread.layer(index):
                Indexer(config, unread, indexer_name(index), shape, rope)


_TEMPLATE = """\
[gMASK]<sop>
{%- set thinks = enable_thinking is not false %}
{%- if thinks %}
<|system|>Reasoning Effort: {{ 'High' if reasoning_effort == 'high' else 'Max' }}
{%- endif %}
{%- set latest = namespace(question=0) %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{% set latest.question = loop.index %}{% endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {%- set is_past = loop.index < latest.question and clear_thinking is not false %}
        {%- set reasoning = '' if is_past else message.reasoning_content | trim %}
        {{- '<|assistant|><think>' + reasoning + '</think>' + message.content | trim }}
    {%- else %}
        {{- ('<|user|>' if message.role == 'user' else '<|system|>') + message.content }}
    {%- endif %}
{%- endfor %}
<|assistant|><think>{{ '' if thinks else '</think>' }}"""

_CHAT = ChatFacts(
    "GLM",
    built_in_template=_TEMPLATE,
    stop_tokens=("<|endoftext|>", "<|user|>", "<|observation|>"),
    other_tokens=("[gMASK]", "<sop>", "<|system|>", "<|assistant|>", "<think>", "</think>"),
    tools_template_from="zai-org/GLM-5.2-FP8",
)

FAMILY = Family(GlmConfig, Glm, _CHAT, eos_token_id=1)
