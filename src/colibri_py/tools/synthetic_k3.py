"""Kimi K3 with random weights, at its real widths and at the smallest."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from colibri_py.errors import InputError
from colibri_py.weights.sources.synthetic import Synthetic

_LAYERS = 93
_MLA_PERIOD = 4  # every fourth layer is MLA, and so is the last of the 93


class KdaShape(NamedTuple):
    num_heads: int
    head_dim: int


@dataclass(frozen=True)
class Widths:
    """Named as in config.json. The defaults are Kimi K3's."""

    vocab_size: int = 163840
    hidden_size: int = 7168
    intermediate_size: int = 33792
    num_attention_heads: int = 96
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    routed_expert_hidden_size: int = 3584
    moe_intermediate_size: int = 3072
    num_experts_per_token: int = 16


def kimi_k3(layers: int = _LAYERS, experts: int = 896) -> Synthetic:
    """Kimi K3 at its real widths."""
    if layers > _LAYERS:
        raise InputError(f"layers must be at most {_LAYERS}, got {layers}")
    kda = KdaShape(num_heads=96, head_dim=128)
    return _model("synthetic kimi-k3", layers, experts, Widths(), kda, pool_groups=262_139)


def kimi_k3_miniature() -> Synthetic:
    """All 93 layers of Kimi K3, in a few megabytes."""
    widths = Widths(
        vocab_size=128,
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=2,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=32,
        qk_rope_head_dim=32,
        v_head_dim=32,
        routed_expert_hidden_size=32,
        moe_intermediate_size=32,
        num_experts_per_token=2,
    )
    kda = KdaShape(num_heads=2, head_dim=32)
    return _model("miniature kimi-k3", _LAYERS, 8, widths, kda, pool_groups=16_381)


def _model(
    name: str, layers: int, experts: int, widths: Widths, kda: KdaShape, pool_groups: int
) -> Synthetic:
    linear_attention = {
        **kda._asdict(),
        "kda_layers": [number for number in range(1, _LAYERS) if number % _MLA_PERIOD],
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    }
    values = {
        **asdict(widths),
        "model_type": "kimi_k3",
        "max_position_embeddings": 1 << 20,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 12,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "first_k_dense_replace": 1,
        "num_shared_experts": 2,
        "latent_moe_use_norm": True,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": linear_attention,
    }
    top_k = widths.num_experts_per_token
    expert_shape = widths.moe_intermediate_size, widths.routed_expert_hidden_size
    return Synthetic(name, layers, experts, top_k, expert_shape, values, pool_groups)
