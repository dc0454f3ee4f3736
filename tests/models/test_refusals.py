"""A config that asks for mathematics that we do not run is refused by its key."""

import json
import shutil

import pytest

from colibri_py.errors import CheckpointError
from tests.engine.running import load

K3_CHANGES = [
    ("hidden_act", "silu"),
    ("num_expert_group", 2),
    ("moe_router_activation_func", "softmax"),
    ("latent_moe_use_norm", False),
    ("num_experts_per_token", 13),
    ("mla_use_nope", False),
    ("dsa_config", {"index_topk": 8}),
]
GRANITE_CHANGES = [
    ("hidden_act", "gelu"),
    ("rope_scaling", {"rope_type": "dynamic", "factor": 4.0}),
    ("rope_parameters", {"rope_type": "dynamic", "rope_theta": 1e4}),
    ("rope_theta", 0),
    ("logits_scaling", 0),
    ("num_experts_per_tok", 9),
]


def changed(source, folder, key, value):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    section = config.get("text_config", config)
    *parents, last = key.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("key", "value"), K3_CHANGES)
def test_k3_feature(tiny_k3, tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{key}"):
        load(changed(tiny_k3, tmp_path, key, value))


def test_biases_that_a_config_promises_must_be_there(tiny_granite, tmp_path):
    with pytest.raises(CheckpointError, match=r"has no tensor .*self_attn\.q_proj\.bias"):
        load(changed(tiny_granite, tmp_path, "attention_bias", True))


@pytest.mark.parametrize(("key", "value"), GRANITE_CHANGES)
def test_granite_feature(tiny_granite, tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{key}"):
        load(changed(tiny_granite, tmp_path, key, value))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model_type", "mamba", "unknown model type 'mamba'"),
        ("intermediate_size", 64, r"model\.safetensors.*input_linear.*shape"),
        ("num_hidden_layers", 4, r"model\.safetensors has no tensor model\.layers\.3"),
    ],
)
def test_a_config_of_another_model(tiny_granite, tmp_path, key, value, message):
    with pytest.raises(CheckpointError, match=message):
        load(changed(tiny_granite, tmp_path, key, value))
