"""FP8 releases and upstream's containers: read, streamed, prepared, converted and checked."""

import json
import shutil

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import Format
from colibri_py.errors import CheckpointError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.options import Settings
from colibri_py.runtime.backend import cpu_backend
from colibri_py.tools.convert import Conversion
from colibri_py.weights.dequantize import decoded
from colibri_py.weights.matrices import Part
from colibri_py.weights.problems import tensor_problems
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import (
    assert_close,
    assert_same_bits,
    fixed_bytes,
    load,
    prefill_then_decode,
)
from tests.support.building import from_files
from tests.support.tiny_families import write_glm, write_olmoe
from tests.weights.repacking import repack, write_shard

IDS = [5, 200, 17, 93, 255, 41, 8, 130, 66]
GOLDEN = ["glm-tiny/fp8", "glm-tiny-container", "glm-tiny-container/e8"]
# Each stack mixes formats, one of them with floats, and so does each expert. Format 5 is kept
# off 96 columns, where its sizes are those of format 4.
MIXED = {"gate_proj": 2, "up_proj": 4, "down_proj": 5, "q_a_proj": 4, "q_b_proj": 5}
MIXED |= {"kv_b_proj": 3, "o_proj": 3, "embed_tokens": 2, "lm_head": 1}
K3_REPACKED = (
    *(f".{role}_proj." for role in ("q", "k", "v", "g", "o", "q_a", "q_b", "kv_b")),
    *("kv_a_proj", "gate_proj", "up_proj", "down_proj", "lm_head"),
)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    source, root = write_glm(tmp_path_factory.mktemp("glm")), tmp_path_factory.mktemp("mixed")
    return repack(source, root, lambda name: MIXED.get(name.split(".")[-2]))


@pytest.fixture(params=[*GOLDEN, "mixed"])
def folder(request):
    if request.param == "mixed":
        return request.getfixturevalue("mixed")[0]
    return request.getfixturevalue("golden") / request.param


def logits(folder, **settings):
    return prefill_then_decode(load(folder, **settings), IDS)


def problems(folder):
    model, source = from_files(folder)
    return tensor_problems(model.manifest, source)


def assert_runs_like(repacked, twin):
    assert problems(repacked) == []
    expected = logits(twin)
    for expert_cache in None, 0:
        assert_close(logits(repacked, expert_cache=expert_cache), expected)


def test_formats_may_differ_within_an_expert_and_within_a_stack(mixed):
    assert_runs_like(*mixed)


@pytest.mark.parametrize("bits", [4, 16])
def test_a_mixed_stack_is_held_as_it_is_stored_and_streams_with_its_layer(mixed, bits):
    matrices = Footprint(*from_files(mixed[0]), bits, context=512).layouts.matrices
    stacks = {entry: held for entry, held in matrices.items() if len(held.runs) > 1}
    assert stacks
    for entry, held in stacks.items():
        assert [run.format for run in held.runs] == [part.layout.format for part in held.stored]
        assert 0 <= held.size - sum(part.layout.end for part in held.stored) < 256
        assert held.streams_with == entry.layer


@pytest.mark.parametrize("number", [1, 4])
def test_the_k3_repack(tiny_k3, tmp_path, number):
    def choose(name):
        return number if any(part in name for part in K3_REPACKED) else None

    assert_runs_like(*repack(tiny_k3, tmp_path, choose, flat=False))


def test_olmoe_with_merged_experts(tmp_path):
    def choose(name):
        return 1 if ".experts." in name else None

    (tmp_path / "source").mkdir()
    assert_runs_like(
        *repack(write_olmoe(tmp_path / "source"), tmp_path, choose, merge_experts=True)
    )


def test_preparing_and_converting_change_no_bit(folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("colibri_py.weights.prepared._QUANTIZING_BITS", ())
        expected = logits(folder, bits=4)
    assert_same_bits(logits(folder, bits=4, cache_dir=tmp_path / "cache"), expected)
    assert list(tmp_path.glob("cache/prepared/*/*.safetensors"))
    Conversion(folder, Settings(bits=4)).write(tmp_path / "out", lambda done: None)
    assert problems(folder) == problems(tmp_path / "out") == []
    assert_same_bits(logits(tmp_path / "out", bits=4, expert_cache=0), expected)


def test_a_streamed_trunk_changes_no_bit(folder, monkeypatch):
    expected = logits(folder)
    needs = Footprint(*from_files(folder), 32, context=512, page_bits=32)
    room = Budget(fixed_bytes(needs, 512) + needs.slot_bytes - 1024)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: room)
    engine = load(folder)
    assert "layers (" in engine.summary
    assert_same_bits(prefill_then_decode(engine, IDS), expected)


def test_a_missing_indexer_stays_missing_and_a_damaged_head_is_ignored(golden, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    ignored = shutil.ignore_patterns("out-idx-*", "out-mtp-*", "e8")
    shutil.copytree(golden / "glm-tiny-container", model, ignore=ignored, copy_function=shutil.copy)
    model.chmod(0o700)
    (model / "out-mtp-00000.safetensors").write_bytes(b"cut short")
    Conversion(model, Settings(bits=8)).write(out, lambda done: None)
    assert "model.layers.0.self_attn.indexer.wk.weight" not in Checkpoint(out)
    converted, original = (load(folder, bits=8, ctx=None) for folder in (out, model))
    ids = IDS[: original.context]
    assert_same_bits(converted.forward(ids), original.forward(ids))


def stored(folder, shape, code_bytes, scale_count, stamp=None):
    codes = np.random.default_rng(0).integers(0, 40, code_bytes, np.uint8)
    write_shard(folder / "out-00000.safetensors", {"w.weight": codes})
    scales = {"w.weight.qs": np.ones(scale_count, np.float32)}
    write_shard(folder / "out-00001.safetensors", scales, stamp and {"w.weight": stamp})
    return find_matrix(Checkpoint(folder), Part("w", *shape))


@pytest.mark.parametrize(
    ("sizes", "held", "group"),
    [
        (((2, 256), 512, 2), Format.INT8_ROW, 256),
        (((2, 256), 512, 2, "fp8-e4m3-b128"), Format.FP8, 128),
        (((3, 256), 768, 2), Format.FP8, 128),
        (((3, 80), 120, 3), Format.INT4_GROUPED, 96),
        (((3, 80), 120, 6), Format.INT4_GROUPED, 48),
        (((3, 256), 294, 1), Format.LATTICE, 0),
        (((1, 98), 98, 1, "int8-row"), Format.INT8_ROW, 98),
    ],
)
def test_sizes_and_stamps_give_the_format(tmp_path, sizes, held, group):
    layout = stored(tmp_path, *sizes).layout
    assert (layout.format, layout.group) == (held, group)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (((1, 98), 98, 1), "no stamp says which"),
        (((3, 256), 768, 5), "fit no format"),
        (((3, 256), 700, 3), "fit no format"),
        (((3, 1024), 3072, 2), "one-byte scales"),
        (((3, 200), 294, 1), "no multiple of 256"),
        (((3, 256), 768, 3, "int4-row"), "stamped int4-row, but its sizes say int8-row"),
        (((3, 256), 768, 3, "mxfp4"), "unknown format mxfp4"),
        (((3, 256), 768, 3, "int4-rans256-g0"), "entropy-coded"),
    ],
)
def test_sizes_and_stamps_that_are_refused(tmp_path, sizes, message):
    with pytest.raises(CheckpointError, match=rf"out-0000\d\.safetensors.*{message}"):
        stored(tmp_path, *sizes)


def test_format_6_decodes_to_unrotated_values(tmp_path):
    values = np.random.default_rng(0).standard_normal((4, 256), np.float32)
    stored(tmp_path, (4, 256), 392, 1)
    matrix = find_matrix(Checkpoint(tmp_path), Part("w", 4, 256))
    codes = np.fromfile(matrix.codes.path, np.uint8, offset=matrix.codes.offset)
    weights = ops.Weights(Format.LATTICE, codes.reshape(4, 98), None, cols=256)
    assert_close(
        values @ decoded(matrix).T, ops.matmul(values, weights, backend=cpu_backend(exact=True))
    )


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        ("NVFP4", {"config.json": {"quantization_config": {"format": "nvfp4-pack-quantized"}}}),
        ("NVFP4", {"config.json": {}, "hf_quant_config.json": {"quant_algo": "NVFP4"}}),
    ],
)
def test_other_engines_conversions_are_refused_by_name(tmp_path, kind, files):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content), encoding="utf-8")
    with pytest.raises(CheckpointError, match=f"{kind} format.*download the original"):
        load(tmp_path)
