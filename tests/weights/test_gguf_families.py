"""A GGUF file gives the logits of a checkpoint that holds its dequantized weights."""

import zlib

import numpy as np
import pytest

from colibri_py.weights.sources.gguf.types import TYPES
from tests.engine.running import assert_close
from tests.support import gguf_files, tiny_families
from tests.support.tiny_families import ALL_WRITERS
from tests.support.tiny_models import write_granite
from tests.weights.running import logits

CONVERTERS = {
    "llama": gguf_files.Llama,
    "granite": gguf_files.Granite,
    "granitemoe": gguf_files.GraniteMoe,
    "olmoe": gguf_files.Olmoe,
    "qwen3": gguf_files.Qwen3,
    "qwen3_moe": gguf_files.Qwen3Moe,
}


def mixed(name):
    kinds = "Q4_K", "Q6_K", "Q5_K", "Q4_0", "Q5_0", "Q8_0", "BF16"
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


def assert_gives_its_twin(converter, folder, bits=None, **options):
    actual = logits(converter.write(folder / "model.gguf", **options), bits=bits)
    assert_close(actual, logits(converter.write_twin(folder / "twin")))


@pytest.mark.parametrize("family", CONVERTERS)
def test_each_family_in_a_mix_of_types(tmp_path, monkeypatch, family):
    sizes = {"hidden_size": 256, "num_hidden_layers": 2}
    if family == "olmoe":
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    monkeypatch.setattr(tiny_families, "HIDDEN", 256)
    converter = CONVERTERS[family](ALL_WRITERS[family](tmp_path / "release", **sizes), mixed)
    assert any(kind.name.endswith("_K") for kind, _ in converter.tensors.values())
    assert_gives_its_twin(converter, tmp_path)


def test_every_type_in_one_model_whose_experts_differ_by_layer_and_matrix(tmp_path):
    kinds = iter([kind.name for kind in TYPES.values()] * 2)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
    release = write_granite(tmp_path / "release", num_local_experts=3, **sizes)
    converter = gguf_files.GraniteMoe(release, lambda name: next(kinds))
    assert {kind.value for kind, _ in converter.tensors.values()} == set(TYPES)
    assert_gives_its_twin(converter, tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe"])
def test_fused_gate_and_up(tmp_path, family):
    release = ALL_WRITERS[family](tmp_path / "release")
    converter = CONVERTERS[family](release, "Q5_0", fuse_experts=True)
    assert "blk.0.ffn_gate_up_exps.weight" in converter.tensors
    assert_gives_its_twin(converter, tmp_path)


def test_fused_queries_keys_and_values(tmp_path):
    converter = gguf_files.Llama(ALL_WRITERS["llama"](tmp_path / "release"), "Q4_0")
    kinds, parts = zip(
        *(converter.tensors.pop(f"blk.1.attn_{x}.weight") for x in "qkv"), strict=True
    )
    converter.tensors["blk.1.attn_qkv.weight"] = kinds[0], np.concatenate(parts)
    assert_gives_its_twin(converter, tmp_path)


def test_permuted_biases_and_linear_scaling(tmp_path):
    scaling = {"rope_type": "linear", "factor": 3.0}
    release = ALL_WRITERS["llama"](tmp_path / "release", attention_bias=True, rope_scaling=scaling)
    assert_gives_its_twin(gguf_files.Llama(release, "F16"), tmp_path, bits=16)


def test_counts_by_layer_and_a_layer_that_predicts_further_tokens(tmp_path):
    converter = gguf_files.Qwen3(ALL_WRITERS["qwen3"](tmp_path / "release"), "Q8_0")
    converter.metadata |= {
        "qwen3.attention.head_count_kv": [2] * 5,
        "qwen3.feed_forward_length": [128] * 5,
        "qwen3.block_count": 5,
        "qwen3.nextn_predict_layers": 1,
    }
    converter.add("blk.4.nextn.eh_proj.weight", np.ones((96, 192)))
    assert_gives_its_twin(converter, tmp_path)


def test_a_split_set(tmp_path, tiny_granite):
    assert_gives_its_twin(gguf_files.GraniteMoe(tiny_granite, mixed), tmp_path, tensors_per_part=7)
    assert len([*tmp_path.glob("model-0000?-of-00005.gguf")]) == 5
