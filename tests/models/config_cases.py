"""Ways to write a tiny model's config.json, each beside the plain way that means the same."""

import json
import math
from typing import NamedTuple

from tests.support.tiny_families import ALL_WRITERS

ABSENT = object()
OLMOE, GRANITE, GLM, KIMI = "olmoe", "granitemoe", "glm_moe_dsa", "kimi_linear"
KDA, MLA = "linear_attention", "full_attention"
UNUSED = {"initializer_range": math.nan, "time_step_limit": [0, math.inf], "mlp_bias": False}


class Case(NamedTuple):
    family: str
    written: dict
    meant: dict
    transformers_reads_it: bool = True  # it refuses a float or null where it declares an integer

    def __str__(self):
        return f"{self.family}-{'+'.join(self.written)}"


def _absent(family, **defaults):
    return Case(family, dict.fromkeys(defaults, ABSENT), defaults)


def _rope(theta):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta}}


CASES = [
    _absent(OLMOE, rms_norm_eps=1e-5, rope_theta=1e4, num_experts_per_tok=8, norm_topk_prob=False),
    _absent(OLMOE, num_key_value_heads=3, hidden_act="silu", tie_word_embeddings=False),
    _absent(GRANITE, rms_norm_eps=1e-6, rope_theta=1e4, num_local_experts=8, num_experts_per_tok=2),
    _absent(GRANITE, attention_multiplier=1.0, residual_multiplier=1.0, logits_scaling=1.0),
    _absent(GLM, routed_scaling_factor=2.5, n_shared_experts=1, rms_norm_eps=1e-5, **_rope(1e4)),
    _absent(GLM, num_experts_per_tok=8, index_topk=2048, norm_topk_prob=True),
    _absent(KIMI, routed_scaling_factor=2.446, first_k_dense_replace=1, mla_use_nope=True),
    _absent(KIMI, num_experts_per_token=8, num_shared_experts=1, rms_norm_eps=1e-5),
    Case(OLMOE, {"num_experts": 64, "num_local_experts": 8}, {}),
    Case(OLMOE, {"hidden_act": "swish", "head_dim": 32, **UNUSED}, {}),
    Case(OLMOE, {"clip_qkv": math.inf}, {"clip_qkv": None}),
    Case(OLMOE, {"clip_qkv": {"__float__": "Infinity"}}, {"clip_qkv": None}),
    Case(OLMOE, {"rope_parameters": {"rope_type": "default"}}, {}),
    Case(OLMOE, {"rope_scaling": {}, "quantization_config": None}, {}),
    Case(OLMOE, {"rope_scaling": {"type": "default", "rope_theta": 50}}, {"rope_theta": 50}),
    Case(OLMOE, _rope(50), {"rope_theta": 50}),
    Case(OLMOE, {"rope_scaling": {"type": "default"}, **_rope(50)}, {}),
    Case(OLMOE, {"partial_rotary_factor": 0.5}, {}),
    Case(OLMOE, {"sliding_window": 4096}, {}),
    Case(OLMOE, {"sliding_window": 4, "layer_types": ["full_attention"] * 4}, {}),
    Case(OLMOE, {"tie_word_embeddings": True}, {}),  # with a head of its own in the file
    Case(OLMOE, {"hidden_size": 96.0, "num_experts": 8.0, "eos_token_id": 0.0}, {}, False),
    Case(OLMOE, {"rms_norm_eps": None, "head_dim": None, "attention_bias": None}, {}, False),
    Case(GRANITE, {"clip_qkv": 0.1, "norm_topk_prob": False, **UNUSED}, {}),
    Case(GLM, {"n_routed_experts": ABSENT, "num_experts": 8}, {}),
    Case(GLM, {"n_routed_experts": 256, "num_local_experts": 8}, {}),
    Case(GLM, {"first_k_dense_replace": 3, "mlp_layer_types": ["dense"] + ["sparse"] * 3}, {}),
    Case(GLM, {"indexer_types": None, "index_topk_pattern": ["full", "shared"] * 2}, {}),
    Case(GLM, {"rope_parameters": ABSENT, "rope_theta": 1000}, {}),
    Case(GLM, {"n_group": 2, "topk_group": 2, "mla_use_output_gate": True, "head_dim": 7}, {}),
    Case(GLM, {"layer_types": ["deepseek_sparse_attention"] * 4, **UNUSED}, {}),
    Case(
        KIMI,
        {"num_experts_per_token": ABSENT, "num_experts_per_tok": 2},
        {"num_experts_per_token": 2},
    ),
    Case(KIMI, {"moe_renormalize": ABSENT, "norm_topk_prob": False}, {"moe_renormalize": False}),
    Case(KIMI, {"norm_topk_prob": False, "num_experts_per_tok": 2, **UNUSED}, {}),
    Case(KIMI, {"first_k_dense_replace": 0, "mlp_layer_types": ["dense"] + ["sparse"] * 3}, {}),
    Case(
        KIMI,
        {
            "linear_attn_config": ABSENT,
            "layer_types": [KDA, KDA, MLA, KDA],
            "linear_num_heads": 2,
            "linear_head_dim": 32,
        },
        {},
    ),
    Case("kimi_k3", {"hidden_size": 96.0, "num_expert_group": 2, "topk_group": 2}, {}, False),
    Case("kimi_k31", {"attn_res_block_size": 2.0, **UNUSED}, {}, False),
]


def write_changed(family, folder, changes):
    path = ALL_WRITERS[family](folder) / "config.json"
    config = json.loads(path.read_text())
    level = config.get("text_config", config)
    for key, value in changes.items():
        level[key] = value
        if value is ABSENT:
            del level[key]
    path.write_text(json.dumps(config))
    return folder
