import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors
from filelock import FileLock

from colibri_py import ops
from colibri_py._native import Format
from colibri_py.errors import CheckpointError, InputError
from colibri_py.options import Settings
from colibri_py.tools import convert as conversion
from colibri_py.weights.matrices import Part
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.shards import Checkpoint
from tests.cli.command import assert_fails, colibri, succeed
from tests.engine.running import assert_same_bits, load
from tests.support.tiny_models import write_granite
from tests.weights.running import (
    SMALL_SHARD_BYTES,
    join_file,
    kill_at_shard,
    logits,
    split_file,
    unprepared_logits,
)

RUN = "--ids", "1 2 3", "-n", 3, "--temp", 0, "--backend", "cpu", "--exact"


@pytest.fixture(autouse=True)
def _several_shards(monkeypatch):
    monkeypatch.setattr(conversion, "SHARD_BYTES", SMALL_SHARD_BYTES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def convert(model, out, expert_format=None, **settings):
    conversion.Conversion(model, Settings(**settings), expert_format).write(out, lambda done: None)
    return out


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bytes_at(extent):
    return extent.path.read_bytes()[extent.offset :][: extent.size]


@pytest.mark.parametrize("model", ["tiny_k3", "tiny_granite"])
@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_a_container_gives_the_bits_of_its_source(request, out, model, bits):
    folder = request.getfixturevalue(model)
    expected = unprepared_logits(folder, bits=bits)
    convert(folder, out, bits=bits)
    assert_same_bits(logits(out, bits=None), expected)
    assert_same_bits(logits(out, bits=bits, expert_cache=0), expected)


def test_the_commands_convert_and_run_a_standalone_folder(tiny_granite, tmp_path, out):
    source = shutil.copytree(tiny_granite, tmp_path / "source")
    (tmp_path / "drive").mkdir()
    shutil.move(source / "model.safetensors", tmp_path / "drive")
    succeed("convert", source, out, "--bits", 4, "--dir", tmp_path / "drive")
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "drive")
    process = succeed("run", out, "Hello", *RUN[2:])
    assert "4 bits (as converted)" in process.stderr
    assert process.stdout == succeed("run", tiny_granite, "Hello", *RUN[2:], "--bits", 4).stdout


def test_other_bits_are_refused(tiny_k3, tmp_path, out):
    convert(tiny_k3, out, bits=4)
    with pytest.raises(InputError, match="converted at 4 bits and cannot give --bits 8"):
        load(out, bits=8)
    with pytest.raises(InputError, match="converted at 4 bits"):
        convert(out, tmp_path / "again", bits=16)


def test_experts_are_aligned_runs_of_the_source_bytes(tiny_k3, out):
    source, container = Checkpoint(tiny_k3), Checkpoint(convert(tiny_k3, out, bits=4))
    for expert in range(12):
        name = f"model.layers.2.block_sparse_moe.experts.{expert}"
        parts = Part(f"{name}.w1", 32, 64), Part(f"{name}.w2", 64, 32), Part(f"{name}.w3", 32, 64)
        planes, originals = (
            [plane for part in parts for plane in find_matrix(tensors, part)[2:4]]
            for tensors in (container, source)
        )
        run = planes[0]._replace(size=sum(plane.size for plane in planes))
        assert run.offset % 4096 == 0
        assert bytes_at(run) == b"".join(map(bytes_at, originals))


def test_the_safetensors_library_reads_every_shard(tiny_k3, out):
    names = []
    for path in convert(tiny_k3, out, bits=4).glob("*.safetensors"):
        names += [name for name, _ in safetensors.deserialize(path.read_bytes())]
    assert "lm_head.weight" in names and len(names) == len(set(names))
    assert not [name for name in names if "vision" in name or "projector" in name]


def test_version_1_is_written_as_documented(tiny_granite, out):
    """If this fails, containers that users have kept may no longer open."""
    config = json.loads((convert(tiny_granite, out, bits=4) / "config.json").read_text())
    assert config["colibri_container"].items() >= {"version": 1, "bits": 4}.items()
    name = "model.layers.2.block_sparse_moe.output_linear.from_row_896.weight"
    header, data = split_file(max(out.glob("*.safetensors")))
    assert header["__metadata__"]["colibri.version"] == "1"
    records = json.loads(header["__metadata__"]["colibri.matrices"])
    [record] = [record for record in records if name in record.pop("tensors")]
    assert record == {"format": "Q4", "group": 32, "shape": [128, 96]}

    stored = np.frombuffer(data[slice(*header[name]["data_offsets"])], np.uint8)
    codes, scales = stored[: 128 * 48], stored[128 * 48 :].view("<f2")
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(-1, 32)
    values = (nibbles.astype(np.float32) - 8) * scales[:, None]
    floats = Checkpoint(tiny_granite).floats("model.layers.2.block_sparse_moe.output_linear.weight")
    expected = ops.dequantize(ops.quantize(floats[7], Format.Q4))
    np.testing.assert_array_equal(values.reshape(128, 96), expected)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"colibri.version": "1"', '"colibri.version": "2"', "version 2, but .* reads version 1"),
        ("Q4", "Q5", "unknown format Q5"),
        ("Q4", "Q8", "is recorded as Q8"),
        ('group\\": 32', 'group\\": 64', "groups of 64"),
        ('shape\\"', 'size\\"', "colibri.matrices cannot be read"),
    ],
)
def test_a_shard_that_cannot_be_understood_is_named(tiny_granite, out, old, new, message):
    shard = max(convert(tiny_granite, out, bits=4).glob("*.safetensors"))
    header, data = split_file(shard)
    join_file(shard, json.loads(json.dumps(header).replace(old, new)), data)
    with pytest.raises(CheckpointError, match=f"{shard.name}.*{message}"):
        load(out, bits=None)


def test_a_newer_container_is_refused(tiny_granite, out):
    config = convert(tiny_granite, out) / "config.json"
    config.write_text(config.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(CheckpointError, match=r"config\.json .* version 2.*upgrade"):
        load(out, bits=None)


def test_a_killed_conversion_is_refused_and_then_resumed(tiny_k3, tmp_path, out):
    arguments = "convert", str(tiny_k3), str(out), "--bits", "4"
    kill_at_shard(3, *arguments)
    done = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert len(done) == 2
    assert_fails(colibri("run", out, *RUN), f"finish it with `colibri {shlex.join(arguments)}`")

    convert(tiny_k3, out, bits=4)
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert contents(out) == contents(convert(tiny_k3, tmp_path / "at-once", bits=4))


def test_settings_and_sources_are_not_mixed(tiny_granite, tmp_path, out):
    before = contents(convert(tiny_granite, out, bits=4))
    with pytest.raises(InputError, match="with bits 4, not 8"):
        convert(tiny_granite, out, bits=8)
    with pytest.raises(InputError, match="from another model"):
        convert(write_granite(tmp_path / "other", seed=1), out, bits=4)
    assert contents(out) == before


def test_other_files_are_never_written_over(tmp_path, out):
    model = write_granite(tmp_path / "model")
    before = contents(model)
    (tmp_path / "link").symlink_to(model)
    for target in model, model / "inner", tmp_path / "link":
        with pytest.raises(InputError, match="is in the model's folder"):
            convert(model, target)
    shutil.copytree(model, out)
    with pytest.raises(InputError, match="holds other files"):
        convert(model, out)
    assert contents(model) == contents(out) == before


def test_free_space_is_checked_first(tiny_granite, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(InputError, match=r"only 0\.1 MB are free"):
        convert(tiny_granite, out)
    assert not out.exists()


def test_one_conversion_at_a_time(tiny_granite, out):
    with FileLock(out / ".colibri.lock"), pytest.raises(InputError, match="another conversion"):
        convert(tiny_granite, out)


def test_format_6_holds_float_experts(tmp_path, out):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 3}
    model = write_granite(tmp_path / "model", num_hidden_layers=1, **sizes)
    convert(model, out, expert_format=6, bits=16)
    assert "16 bits (as converted, experts in format 6)" in load(out, bits=None).summary

    name = "model.layers.0.block_sparse_moe.output_linear"
    stored = find_matrix(Checkpoint(out), Part(name, 256, 256, (3, 256, 256), first_row=512))
    expected = ops.quantize(Checkpoint(model).floats(f"{name}.weight")[2], Format.LATTICE)
    assert bytes_at(stored.codes) == expected.codes.tobytes()

    lossy, original = logits(out, bits=None), logits(model, bits=16)
    assert_same_bits(logits(out, bits=None, expert_cache=0), lossy)
    # Each of an expert's three matrices errs by about 0.2, independently of the others.
    assert 0 < np.linalg.norm(lossy - original) / np.linalg.norm(original) < 0.2 * 3**0.5
    with pytest.raises(InputError, match="with expert_format 6, not unset"):
        convert(model, out, bits=16)


@pytest.mark.parametrize(
    ("model", "reason"), [("tiny_k3", "it is MXFP4"), ("tiny_granite", "no multiple of 256")]
)
def test_format_6_is_refused_where_it_cannot_apply(request, out, model, reason):
    with pytest.raises(InputError, match=reason):
        convert(request.getfixturevalue(model), out, expert_format=6)
    assert not out.exists()
