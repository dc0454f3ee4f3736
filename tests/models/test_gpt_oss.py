"""gpt-oss against transformers, in both layouts of its experts, and at its published sizes."""

import json

import pytest

from colibri_py._native import Format
from colibri_py.errors import CheckpointError
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from colibri_py.weights.problems import tensor_problems
from tests.engine.running import assert_same_bits, load
from tests.models.float64 import assert_moves_logits, assert_near_float64
from tests.support.building import from_config, from_files
from tests.support.tiny_gpt_oss import CONFIG, YARN, write_gpt_oss
from tests.weights.running import join_file, logits, split_file, unprepared_logits

WITHOUT_A_FEATURE = [
    {"zeroed": ("sinks",)},
    {"zeroed": ("router.bias",)},
    {"zeroed": ("gate_up_proj_bias",)},
    {"zeroed": ("down_proj_bias",)},
    *({"zeroed": (f"{role}_proj.bias",)} for role in "qkvo"),
    {"sliding_window": CONFIG["sliding_window"] + 1},
    {"layer_types": ["full_attention", "sliding_attention"] * 2},
    {"swiglu_limit": 1e9},
    {"rope_scaling": YARN | {"truncate": True}},
    {"rope_scaling": YARN | {"attention_factor": 1.0}},
]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="module")
def transposed(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("transposed"), packed=False)


def test_it_is_near_transformers_and_needs_every_feature(transposed, tmp_path):
    expected, bound = assert_near_float64(transposed)
    for change in WITHOUT_A_FEATURE:
        assert_moves_logits(write_gpt_oss(tmp_path, **change), expected, bound)


def test_other_options_are_read_as_transformers_reads_them(tmp_path):
    options = {"attention_bias": False, "tie_word_embeddings": True, "rope_scaling": None}
    options |= {"layer_types": ["full_attention", "sliding_attention"], "num_hidden_layers": 2}
    options |= {"hidden_size": 72, "intermediate_size": 44, "num_key_value_heads": 1}
    assert_near_float64(write_gpt_oss(tmp_path, packed=False, **options))


def test_transformers_unpacks_the_blocks_to_the_transposed_layout(packed, transposed):
    tensors = pytest.importorskip("safetensors.torch")
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    stored, plain = (tensors.load_file(path / "model.safetensors") for path in (packed, transposed))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    unpacked = mxfp4.convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])
    assert unpacked.cpu().equal(plain[name])


@pytest.mark.parametrize("expert_cache", [None, 0])
def test_both_layouts_give_the_same_bits(packed, transposed, expert_cache):
    expected = unprepared_logits(transposed)
    assert_same_bits(logits(packed, expert_cache=expert_cache), expected)
    assert_same_bits(logits(transposed, expert_cache=expert_cache), expected)


def test_published_experts_are_neither_rounded_nor_copied(packed, tmp_path):
    load(packed, bits=4, cache_dir=tmp_path)
    (prepared,) = tmp_path.glob("prepared/*/*.safetensors")
    assert not any("experts" in name for name in split_file(prepared)[0])
    model, source = from_files(packed)
    layout = source.experts(model.manifest.experts[0], 4).layout
    assert {matrix.format for matrix in (layout.gate, layout.up, layout.down)} == {Format.MXFP4}


@pytest.mark.parametrize(("layout", "bits"), [("packed", 8), ("transposed", 4), ("transposed", 16)])
def test_streaming_and_converting_change_no_bit(request, tmp_path, layout, bits):
    folder, fast = request.getfixturevalue(layout), {"bits": bits, "exact": False}
    expected = unprepared_logits(folder, **fast)
    assert_same_bits(logits(folder, expert_cache=0, **fast), expected)
    Conversion(folder, Settings(bits=bits)).write(tmp_path, lambda done: None)
    assert_same_bits(logits(tmp_path, expert_cache=0, **fast), expected)


def test_transposed_experts_are_not_streamed_without_the_cache(transposed):
    with pytest.raises(CheckpointError, match=r"gate_up_proj.* is transposed.*--cache-dir"):
        unprepared_logits(transposed, expert_cache=0)


@pytest.mark.parametrize("suffix", ["blocks", "scales", "bias"])
def test_a_missing_tensor_is_named(tmp_path, suffix):
    path = write_gpt_oss(tmp_path, num_hidden_layers=1) / "model.safetensors"
    header, data = split_file(path)
    name = f"model.layers.0.mlp.experts.down_proj_{suffix}"
    header["unused"] = header.pop(name)
    join_file(path, header, data)
    model, source = from_files(tmp_path)
    assert tensor_problems(model.manifest, source) == [f"{path} has no tensor {name}"]


def test_another_gain_of_the_sigmoid_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"swiglu_alpha is 1.0: only 1.702"):
        load(write_gpt_oss(tmp_path, swiglu_alpha=1.0))


# The counts of OpenAI's model card, and the sizes of its checkpoints in GiB.
@pytest.mark.parametrize(
    ("layers", "experts", "billions", "gibibytes"), [(24, 32, 20.91, 12.8), (36, 128, 116.83, 60.8)]
)
def test_the_published_sizes(tmp_path, layers, experts, billions, gibibytes):
    def release_bytes(**storage):
        config = {
            "model_type": "gpt_oss",
            "num_hidden_layers": layers,
            "num_local_experts": experts,
        }
        (tmp_path / "config.json").write_text(json.dumps(config | storage), encoding="utf-8")
        model, source = from_config(tmp_path)
        return source.release_bytes(model.manifest)

    assert round(release_bytes() / 2e9, 2) == billions
    published = release_bytes(quantization_config={"quant_method": "mxfp4"})
    assert round(published / 2**30, 1) == gibibytes
