"""What each family's config.json means by a key that it leaves out, or spells in another way.

These are transformers' readings. Kimi K3 is not in transformers, and must give its sizes.
"""

from collections.abc import Mapping
from typing import NamedTuple


class FamilyKeys(NamedTuple):
    defaults: Mapping[str, object]
    spellings: Mapping[str, tuple[str, ...]]  # a key's names, of which the first present counts


_OLMOE = FamilyKeys(
    defaults={
        "vocab_size": 50304,
        "hidden_size": 2048,
        "intermediate_size": 2048,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_experts": 64,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 4096,
        "eos_token_id": 50279,
    },
    spellings={"num_experts": ("num_local_experts", "num_experts")},
)

_GRANITE_MOE = FamilyKeys(
    defaults={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 1.0,
        "attention_multiplier": 1.0,
        "residual_multiplier": 1.0,
        "logits_scaling": 1.0,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    },
    spellings={},
)

_GLM = FamilyKeys(
    defaults={
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "index_topk": 2048,
        "index_topk_freq": 1,
        "index_skip_topk_offset": 2,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 202752,
        "eos_token_id": 1,
    },
    spellings={"n_routed_experts": ("num_local_experts", "num_experts", "n_routed_experts")},
)

_KIMI_LINEAR = FamilyKeys(
    defaults={
        "vocab_size": 163840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 27,
        "num_attention_heads": 32,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "linear_attn_config": {},
        "linear_num_heads": 32,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1024,
        "num_experts": 256,
        "num_shared_experts": 1,
        "num_experts_per_token": 8,
        "routed_scaling_factor": 2.446,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1048576,
        "eos_token_id": 163586,
    },
    spellings={
        "num_experts": ("num_experts", "num_local_experts"),
        "num_shared_experts": ("num_shared_experts", "n_shared_experts"),
        "num_experts_per_token": ("num_experts_per_token", "num_experts_per_tok"),
        "num_expert_group": ("num_expert_group", "n_group"),
        "moe_renormalize": ("moe_renormalize", "norm_topk_prob"),
        "max_position_embeddings": ("model_max_length", "max_position_embeddings"),
    },
)

NO_KEYS = FamilyKeys(defaults={}, spellings={})
FAMILY_KEYS = {
    "glm_moe_dsa": _GLM,
    "granitemoe": _GRANITE_MOE,
    "kimi_linear": _KIMI_LINEAR,
    "olmoe": _OLMOE,
}
