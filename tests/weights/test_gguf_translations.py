"""GGUF files of the families whose tensors llama.cpp's converter folds, reorders or splits."""

import json
import os
import subprocess
import sys
import zlib
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.gguf.header import read_header
from tests.engine.running import assert_close, assert_same_bits, load, prefill_then_decode, prompt
from tests.support import gguf_families, llama_cpp_converter
from tests.support.gguf_files import Type
from tests.support.random_tensors import write_json
from tests.support.tiny_families import write_glm, write_k31, write_kimi_linear
from tests.support.tiny_gemma4 import write_gemma4
from tests.support.tiny_gpt_oss import write_gpt_oss
from tests.support.tiny_models import write_k3
from tests.support.tiny_qwen3_5 import write_qwen3_5, write_qwen3_5_moe

IDS = prompt(30)  # more than a window holds, or an indexer picks

# The converter takes none of transformers' defaults, and GGUF has no key for gpt-oss's limit.
qwen = {"rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4, "mtp_num_hidden_layers": 1}
gpt_oss = partial(write_gpt_oss, rms_norm_eps=1e-5, swiglu_limit=7.0)
gemma4 = partial(write_gemma4, rms_norm_eps=1e-6, num_kv_shared_layers=0)
dense_gemma4 = {"enable_moe_block": False, "num_experts": None, "attention_k_eq_v": False}
FAMILIES = {
    "qwen35": (partial(write_qwen3_5, **qwen), gguf_families.Qwen35),
    "qwen35moe": (partial(write_qwen3_5_moe, **qwen), gguf_families.Qwen35Moe),
    "gpt-oss": (partial(gpt_oss, packed=False), gguf_families.GptOss),
    "gemma4": (gemma4, gguf_families.Gemma4),
    "dense-gemma4": (
        partial(gemma4, num_global_key_value_heads=2, **dense_gemma4),
        gguf_families.Gemma4,
    ),
    "glm": (partial(write_glm, max_position_embeddings=4096), gguf_families.Glm),
    "kimi-linear": (partial(write_kimi_linear, model_max_length=4096), gguf_families.KimiLinear),
    "k3": (write_k3, gguf_families.KimiK3),
    "k31": (write_k31, gguf_families.KimiK31),
}


def mixed(name):
    kinds = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "IQ4_NL"
    return kinds[zlib.crc32(name.encode()) % len(kinds)]


def converted(family, folder, types="Q5_0", **options):
    write, converter = FAMILIES[family]
    return converter(write(folder / "release"), types, **options)


def logits(model, bits=None, **settings):
    return prefill_then_decode(load(model, bits=bits, **settings), IDS)


def assert_gives_its_twin(converter, folder):
    model = converter.write(folder / "model.gguf")
    actual = logits(model)
    assert_close(actual, logits(converter.write_twin(folder / "twin"), bits=32))
    return model, actual


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_file_gives_its_weights_logits_resident_and_streamed(tmp_path, family):
    converter = converted(family, tmp_path, mixed)
    model, resident = assert_gives_its_twin(converter, tmp_path)
    if any("_exps" in name for name in converter.tensors):
        engine = load(model, bits=None, expert_cache=0)
        assert_same_bits(prefill_then_decode(engine, IDS), resident)
        assert engine.counters()["disk_bytes"] > 0


@pytest.mark.parametrize("family", ["qwen35moe", "gpt-oss", "gemma4", "kimi-linear"])
def test_joined_tensors(tmp_path, family):
    converter = converted(family, tmp_path, fuse_qkv=True, fuse_experts=True)
    assert "blk.0.attn_qkv.weight" in converter.tensors
    assert_gives_its_twin(converter, tmp_path)


def test_mla_maps_are_not_rounded_again_at_any_bits(tmp_path):
    model = converted("glm", tmp_path).write(tmp_path / "model.gguf")
    assert_same_bits(logits(model, bits=4), logits(model, bits=32))


def test_an_old_file_has_mla_maps_together(tmp_path):
    converter = converted("kimi-linear", tmp_path, part_maps=False)
    assert "blk.2.attn_kv_b.weight" in converter.tensors
    assert_gives_its_twin(converter, tmp_path)


def test_mla_maps_that_lie_together_are_not_rounded_again_either(tmp_path):
    model = converted("glm", tmp_path, part_maps=False).write(tmp_path / "model.gguf")
    assert_same_bits(logits(model, bits=4), logits(model, bits=32))


def test_spare_copies_of_maps_and_indexers_are_passed_over(tmp_path):
    converter = converted("glm", tmp_path)
    converter.add("blk.0.attn_kv_b.weight", np.ones((192, 64)))
    converter.add("blk.1.indexer.attn_k.weight", np.ones((32, 96)))
    assert_gives_its_twin(converter, tmp_path)


@pytest.mark.parametrize(("context", "own"), [(202752, [0, 1, 2, 3]), (2**20, [0, 1, 2])])
def test_an_old_glm_is_told_by_its_context(tmp_path, context, own):
    converter = converted("glm", tmp_path)
    converter.metadata["glm-dsa.context_length"] = context
    for name, tensor in [*converter.tensors.items()]:
        if name.startswith("blk.0.indexer"):
            converter.tensors |= {name.replace("0", layer): tensor for layer in "13"}
    models = []
    for listed in None, [layer in own for layer in range(4)]:
        converter.metadata["glm-dsa.attention.indexer.types"] = listed
        models.append(converter.write(tmp_path / f"{len(models)}.gguf"))
    assert_same_bits(*map(logits, models))


def test_a_dense_qwen_with_joined_inputs_and_a_block_that_predicts_further(tmp_path):
    converter = converted("qwen35", tmp_path)
    converter.metadata |= {
        "qwen35.block_count": 5,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.attention.recurrent_layers": [True, True, True, False, False],
    }
    converter.add("blk.4.nextn.eh_proj.weight", np.ones((96, 192)))
    assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"} <= {*converter.tensors}
    assert_gives_its_twin(converter, tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen35", "qwen35.ssm.inner_size", 384),
        ("qwen35", "prism.hadamard.version", 1),
        ("gpt-oss", "gpt-oss.attention.sliding_window_pattern", 3),
        ("gemma4", "gemma4.embedding_length_per_layer_input", 256),
        ("gemma4", "gemma4.attention.shared_kv_layers", 2),
        ("gemma4", "gemma4.attention.sliding_window_pattern", [True] * 4),
        ("glm", "glm-dsa.expert_gating_func", 1),
        ("k31", "kimi-k31.attention.layer_norm_epsilon", 0.01),
    ],
)
def test_other_mathematics_is_refused_by_its_key(tmp_path, family, key, value):
    converter = converted(family, tmp_path, "F32")
    converter.metadata[key] = value
    with pytest.raises(CheckpointError, match=f"model.gguf.* {key}"):
        load(converter.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("blk.0.ssm_dt", "Ollama's own exports, since it has tensor blk.0.ssm_dt,"),
        ("blk.0.ssm_a", "tensor blk.0.ssm_a must have no positive values"),
    ],
)
def test_a_qwen_of_another_layout_is_refused(tmp_path, name, cause):
    converter = converted("qwen35", tmp_path, "F32")
    converter.tensors[name] = Type.F32, np.ones(6, np.float32)
    with pytest.raises(CheckpointError, match=cause):
        load(converter.write(tmp_path / "model.gguf"))


ARCHITECTURES = {
    "qwen35": "Qwen3_5ForConditionalGeneration",
    "qwen35moe": "Qwen3_5MoeForConditionalGeneration",
    "gpt-oss": "GptOssForCausalLM",
    "gemma4": "Gemma4ForConditionalGeneration",
    "dense-gemma4": "Gemma4ForConditionalGeneration",
    "glm": "GlmMoeDsaForCausalLM",
    "kimi-linear": "KimiLinearForCausalLM",
    "k3": "KimiK3ForConditionalGeneration",
    "k31": "KimiK31ForConditionalGeneration",
}


def write_release(family, folder):
    """As the converter needs it: with its class, and with Qwen's head for further tokens."""
    (gpt_oss if family == "gpt-oss" else FAMILIES[family][0])(folder)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"architectures": [ARCHITECTURES[family]]})
    if family.startswith("qwen"):
        save_file({"mtp.fc.weight": np.ones((96, 192), "f4")}, folder / "model-mtp.safetensors")
    return folder


@pytest.mark.skipif("COLIBRI_TEST_LLAMA_CPP" not in os.environ, reason="needs llama.cpp's source")
@pytest.mark.parametrize("fused", [False, True])
def test_llama_cpps_own_files_give_the_logits_of_their_releases(tmp_path, fused):
    """A mistake that our writer shares with our reader shows only here."""
    folders = [write_release(family, tmp_path / family) for family in FAMILIES]
    jobs = {
        str(folder): {"fuse_qkv": fused, "fuse_gate_up_exps": fused and "qwen" in folder.name}
        for folder in folders
    }
    script, source = llama_cpp_converter.__file__, os.environ["COLIBRI_TEST_LLAMA_CPP"]
    subprocess.run([sys.executable, "-P", script, source, json.dumps(jobs)], check=True)
    qwens = read_header(tmp_path / "qwen35moe.gguf").tensors
    assert "blk.4.nextn.eh_proj.weight" in qwens
    assert ("blk.3.attn_qkv.weight" in qwens) == fused
    for folder in folders:
        assert_close(logits(folder.with_suffix(".gguf"), 32), logits(folder, 32), folder.name)
