"""A GGUF file as a model's source: its parts, its memory, and what is refused."""

import shutil

import numpy as np
import pytest

from colibri_py.errors import CheckpointError
from colibri_py.generate.opening import model_stamps
from colibri_py.options import Settings
from colibri_py.weights.cache import prepared_files
from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.engine.running import assert_close, load, prefill_then_decode, prompt
from tests.support.gguf_files import GraniteMoe, Type
from tests.weights.running import logits, unprepared_logits
from tests.weights.test_gguf_families import mixed


@pytest.fixture
def converter(tiny_granite):
    return GraniteMoe(tiny_granite, mixed)


@pytest.fixture
def model(converter, tmp_path):
    return converter.write(tmp_path / "model.gguf")


@pytest.fixture
def parts(converter, tmp_path):
    converter.write(tmp_path / "split.gguf", tensors_per_part=11)
    return sorted(tmp_path.glob("split-*"))


def test_a_quantized_file_is_held_as_stored_and_never_copied(model, tmp_path):
    engine = load(model, bits=None, cache_dir=tmp_path / "cache")
    assert "Q8_0 + " in engine.summary
    assert " as stored" in engine.summary
    assert "bits" not in engine.summary
    assert engine.plan.trunk_bytes + engine.plan.expert_bytes < 1.02 * model.stat().st_size
    assert not [*prepared_files(tmp_path / "cache")]


def test_bits_round_only_what_is_stored_as_floats(tiny_granite, tmp_path):
    model = GraniteMoe(tiny_granite, "Q5_0").write(tmp_path / "model.gguf")
    assert np.array_equal(logits(model, bits=4, cache_dir=tmp_path / "cache"), logits(model))
    assert not [*prepared_files(tmp_path / "cache")]


@pytest.mark.parametrize("bits", [None, 4])
def test_a_file_of_floats_is_prepared_as_its_release_is(tiny_granite, tmp_path, bits):
    model = GraniteMoe(tiny_granite, "BF16").write(tmp_path / "model.gguf")
    actual = logits(model, bits=bits, cache_dir=tmp_path / "cache")
    assert [(f.bits, f.model) for f in prepared_files(tmp_path / "cache")] == [(bits or 8, model)]
    assert np.array_equal(actual, unprepared_logits(model, bits=bits))
    assert_close(actual, logits(tiny_granite, bits=bits))


def test_streamed_experts_give_the_same_bits(model):
    engine = load(model, bits=None, expert_cache=0)
    assert np.array_equal(prefill_then_decode(engine, prompt(9)), logits(model, bits=None))
    assert engine.counters()["disk_bytes"] > 0


def test_a_blob_goes_by_its_magic(model):
    expected = logits(model)
    assert np.array_equal(logits(model.rename(model.with_name("sha256-0123"))), expected)


def test_parts_and_copies_in_another_folder(model, parts, tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.move(parts[1], other)
    shutil.copy(parts[2], other)
    assert np.array_equal(logits(parts[0], dirs=[other], expert_cache=0), logits(model))
    settings = Settings(dirs=[other], reuse=True, state_dir=tmp_path / "state")
    assert [name for name, *_ in model_stamps(parts[0], settings)] == [part.name for part in parts]
    succeed("check", parts[0], "--dir", other, "--deep")

    with (other / parts[2].name).open("r+b") as copy:
        copy.seek(-100, 2)
        copy.write(b"different")
    assert "is not a copy of" in colibri("check", parts[0], "--dir", other, "--deep").stdout
    with pytest.raises(CheckpointError, match="is not a copy of"):
        load(parts[0], dirs=[other])


def test_each_missing_or_cut_part_is_named(parts):
    parts[1].unlink()
    parts[2].write_bytes(parts[2].read_bytes()[:-100])
    causes = f"{parts[1]} is missing\n  {parts[2]} is incomplete"
    with pytest.raises(CheckpointError, match=causes):
        load(parts[0])
    checked = colibri("check", parts[0])
    assert checked.returncode == 1
    assert causes in checked.stdout


def test_parts_that_are_out_of_place_are_named(converter, parts, tmp_path):
    with pytest.raises(CheckpointError, match="is part 2 of 3: give the first"):
        load(parts[1])
    with pytest.raises(CheckpointError, match=r"must be called NAME-00001-of-00003\.gguf"):
        load(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    del converter.tensors["output_norm.weight"]
    converter.write(tmp_path / "other.gguf", tensors_per_part=11)
    shutil.copy(tmp_path / "other-00003-of-00003.gguf", parts[2])
    with pytest.raises(CheckpointError, match=f"{parts[2]} is not part 3 .* split.tensors.count"):
        load(parts[0])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("blk.1.attn_v.bias", "has tensor blk.1.attn_v.bias, which colibri's granitemoe does not"),
        ("blk.0.ffn_down_exps.scale", "has tensor blk.0.ffn_down_exps.scale, which"),
        ("blk.3.attn_norm.weight", "has tensor blk.3.attn_norm.weight, which"),
        ("v.blk.0.attn_q.weight", "Ollama's own exports, since it has tensor v.blk.0"),
        ("blk.2.ffn_up_exps.weight", r"blk.2.ffn_up_exps.weight has shape \[16\], but"),
        ("rope_freqs.weight", "rope_freqs has a divisor that is not positive"),
    ],
)
def test_a_tensor_that_would_change_results_is_refused(converter, tmp_path, name, cause):
    converter.tensors[name] = Type.F32, np.zeros(16, np.float32)
    with pytest.raises(CheckpointError, match=cause):
        load(converter.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.head_count_kv", [2, 2, 4]),
        ("embedding_length", "wide"),
        ("rope.dimension_count", 16),
        ("rope.scaling.type", "longrope"),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("rope.scaling.finetuned", False),
        ("logit_scale", None),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(converter, tmp_path, key, value):
    converter.metadata[f"granitemoe.{key}"] = value
    with pytest.raises(CheckpointError, match=f"model.gguf: granitemoe.{key} is "):
        load(converter.write(tmp_path / "model.gguf"))


def test_a_head_does_not_stand_in_for_the_embedding(converter, tmp_path):
    converter.tensors["output.weight"] = converter.tensors.pop("token_embd.weight")
    with pytest.raises(CheckpointError, match="has no tensor token_embd"):
        load(converter.write(tmp_path / "model.gguf"))


def test_check_names_a_missing_tensor_as_the_file_would(converter, tmp_path):
    del converter.tensors["blk.1.ffn_gate_exps.weight"]
    checked = colibri("check", converter.write(tmp_path / "model.gguf"))
    assert checked.returncode == 1
    assert checked.stdout.count("has no tensor blk.1.ffn_gate_exps.weight") == 1


def test_the_tools_take_a_file(model, tmp_path, brief_measuring):
    report = as_json("plan", model, "--expert-cache", 0)
    assert report["disk"]["model_bytes"] == model.stat().st_size
    assert report["disk"]["prepared_bytes"] == report["disk"]["download_bytes"] == 0
    assert " as stored on " in succeed("plan", model).stdout
    assert "Q8_0" in as_json("bench", model, "-p", 4, "-n", 2, "-r", 1)["quantized_types"]
    assert "PASSED" in succeed("verify", model).stdout
    assert_fails(colibri("convert", model, tmp_path / "out"), "GGUF format, which runs as it is")
    assert [*tmp_path.iterdir()] == [model]
