"""The generated checkpoints must be faithful, and sensitive enough for other tests to rest on."""

import itertools
import json

import numpy as np
import pytest

from colibri_py.weights.sources.shards import Checkpoint
from tests.reference import granite, kimi_k3
from tests.reference.weights import read_config, read_safetensors
from tests.support.k3_layout import moe_layers, write_k3_weights
from tests.support.tiny_models import write_granite, write_k3

IDS = list(range(5, 250, 20))
VISIBLE = 1e-2  # a hundred times the error that float32 paths are allowed


def distance(logits, baseline):
    return np.linalg.norm(logits - baseline) / np.linalg.norm(baseline)


def test_k3_is_laid_out_as_the_golden_checkpoint(golden, tmp_path):
    def layout(folder):
        tensors = {}
        for number, path in enumerate(sorted(folder.glob("*.safetensors"))):
            for name, tensor in read_safetensors(path)[0].items():
                if name.startswith("language_model."):
                    tensors[name] = (number, tensor.dtype, tensor.shape)
        return tensors

    settings = read_config(golden / "kimi-k3-tiny")
    experts = dict.fromkeys(moe_layers(settings), settings["num_experts"])
    write_k3_weights(tmp_path, settings, experts)
    assert layout(tmp_path) == layout(golden / "kimi-k3-tiny")


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"activation_situ_beta": 1e6},
        {"activation_situ_linear_beta": 1e6},
        {"attn_res_block_size": 3},
        {"latent_moe_use_norm": False},
        {"num_experts_per_token": 3},
        {"linear_attn_config": {"gate_lower_bound": -4.0}},
    ],
    ids=json.dumps,
)
def test_k3_settings_move_the_logits(tiny_k3, tmp_path, change):
    changed = kimi_k3.forward(write_k3(tmp_path, **change), IDS)["logits"]
    assert distance(changed, kimi_k3.forward(tiny_k3, IDS)["logits"]) > VISIBLE


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": 1e5},
        {"attention_multiplier": 32**-0.5},
        {"embedding_multiplier": 1.0},
        {"num_experts_per_tok": 2},
        {"tie_word_embeddings": False},
    ],
    ids=json.dumps,
)
def test_granite_settings_move_the_logits(tiny_granite, tmp_path, change):
    changed = granite.forward(write_granite(tmp_path, **change), IDS)["logits"]
    assert distance(changed, granite.forward(tiny_granite, IDS)["logits"]) > VISIBLE


def test_k3_stays_well_scaled_at_the_real_depth(tmp_path):
    results = kimi_k3.forward(write_k3(tmp_path, layers=93, experts=4, attn_res_block_size=12), IDS)
    for name in ("layer.92.att", "layer.92.mlp", "layer.92.hidden", "logits"):
        assert 0.1 < results[name].std() < 10, name


def test_scattering_moves_an_experts_tensors_and_keeps_their_values(tiny_k3, tmp_path):
    def expert_is_one_run(folder):
        checkpoint = Checkpoint(folder)
        tensors = [
            checkpoint.tensor(f"model.layers.1.block_sparse_moe.experts.1.{matrix}.weight_{part}")
            for matrix in ("w1", "w2", "w3")
            for part in ("packed", "scale")
        ]
        return all(a.offset + a.nbytes == b.offset for a, b in itertools.pairwise(tensors))

    scattered = write_k3(tmp_path, scatter_experts=True)
    assert expert_is_one_run(tiny_k3)
    assert not expert_is_one_run(scattered)
    logits = [kimi_k3.forward(folder, IDS)["logits"] for folder in (tiny_k3, scattered)]
    np.testing.assert_array_equal(*logits)


def test_pruned_layers_keep_their_own_expert_counts(tmp_path):
    checkpoint = Checkpoint(write_k3(tmp_path, layers=3, experts=[5, 9]))
    routers = [checkpoint.tensor(f"model.layers.{i}.block_sparse_moe.gate.weight") for i in (1, 2)]
    assert [router.shape[0] for router in routers] == [5, 9]
