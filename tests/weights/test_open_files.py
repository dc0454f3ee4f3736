"""A loaded model keeps reading the bytes that it checked, or names the file that changed."""

import gc
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import colibri_py
from colibri_py import CheckpointError
from colibri_py._native import File
from colibri_py.engine.selection import trust
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from colibri_py.weights.sources.open_files import read_bytes
from tests.engine.pretend_gpu import PretendGpu
from tests.faults.asking import CONTEXT, PROMPT, stream_the_trunk
from tests.support.random_tensors import normal, write_safetensors
from tests.support.tiny_models import write_granite, write_k3
from tests.weights.defaults import STREAMED, answer, converted, flip, fresh_answer, replace, shards


@pytest.fixture(scope="module")
def other_k3(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def expected(tiny_k3):
    return fresh_answer(tiny_k3)


@pytest.fixture
def folder(tiny_k3, tmp_path):
    return shutil.copytree(tiny_k3, tmp_path / "model")


def rename_and_back(path):
    path.rename(path.with_name("away")).rename(path)


HARMLESS = {
    "remove": Path.unlink,
    "rename": lambda path: path.rename(path.with_suffix(".old")),
    "rename and back": rename_and_back,
    "link": lambda path: path.with_suffix(".link").hardlink_to(path),
    "chmod": lambda path: path.chmod(0o400),
    "chmod to the same": lambda path: path.chmod(path.stat().st_mode),
}


@pytest.mark.parametrize("change", [*HARMLESS, "replace"])
def test_what_becomes_of_a_name_does_no_harm(folder, other_k3, expected, change):
    with colibri_py.load(folder, **STREAMED) as model:
        for shard in shards(folder):
            HARMLESS.get(change, lambda path: replace(path, other_k3 / path.name))(shard)
        assert answer(model) == expected


@pytest.mark.parametrize("disguise", [None, "chmod", "rename"])
def test_a_write_in_place_is_named_even_if_the_mtime_is_kept(folder, disguise):
    shard = shards(folder)[2]
    with colibri_py.load(folder, **STREAMED) as model:
        answer(model)
        flip(shard, shard.stat().st_size // 2)
        if disguise:
            HARMLESS[disguise](shard)
        with pytest.raises(CheckpointError, match=f"{shard} has been changed"):
            answer(model)


def test_a_file_that_nobody_watches_still_tells_a_write_from_a_link(tmp_path):
    (path := tmp_path / "shard").write_bytes(b"weights")
    file = File(path)
    HARMLESS["link"](path)
    assert read_bytes(file, 0, 7).tobytes() == b"weights"
    file = File(path)
    while path.stat().st_ctime_ns == file.ctime_ns:  # the clock may be coarse
        flip(path, 0)
    with pytest.raises(CheckpointError, match="has been changed"):
        read_bytes(file, 0, 7)


def test_a_streamed_trunk(tmp_path, monkeypatch):
    folder = write_k3(tmp_path / "model", layers=9)
    other = write_k3(tmp_path / "other", layers=9, seed=1)
    stream_the_trunk(monkeypatch, folder, 16)
    with colibri_py.load(folder, bits=16, ctx=CONTEXT) as model:
        assert "layers" in model.summary
        before = model.logits(PROMPT).tobytes()
        kept = [shard.with_suffix(".link") for shard in shards(folder)]
        for shard in shards(folder):
            HARMLESS["link"](shard)
            replace(shard, other / shard.name)
        assert model.logits(PROMPT).tobytes() == before
        for link in kept:
            flip(link, 0)
        with pytest.raises(CheckpointError, match=r"safetensors has been changed"):
            model.logits(PROMPT)


def test_relative_folders_outlast_a_change_of_directory(folder, expected, monkeypatch):
    monkeypatch.chdir(folder.parent)
    Path("drive").mkdir()
    shutil.move(shards(folder)[2], "drive")
    with colibri_py.load("model", dirs=["drive"], cache_dir="cache", **STREAMED) as model:
        monkeypatch.chdir("drive")
        assert answer(model) == expected


def test_no_descriptor_is_needed_after_loading(folder, expected):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with colibri_py.load(folder, **STREAMED) as model:
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            with pytest.raises(OSError, match="Too many open files"):
                os.open(os.devnull, os.O_RDONLY)
            found = answer(model)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert found == expected


@pytest.mark.parametrize("settings", [{}, STREAMED])
def test_closing_gives_every_descriptor_back(folder, settings):
    fresh_answer(folder)
    gc.collect()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        with colibri_py.load(folder, **settings) as model:
            answer(model)
            assert psutil.Process().num_fds() > before
        assert psutil.Process().num_fds() == before
    finally:
        gc.enable()


_UNDER_A_LIMIT = """
import resource, sys, colibri_py
resource.setrlimit(resource.RLIMIT_NOFILE, (64, int(sys.argv[2])))
colibri_py.load(sys.argv[1], expert_cache=0).logits([1, 2, 3])
"""


def test_more_shards_than_the_limit_on_descriptors(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    for number in range(100):
        index["weight_map"][f"extra.{number}"] = name = f"extra-{number}.safetensors"
        write_safetensors(folder / name, {f"extra.{number}": normal(1)}, seed=0)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def errors(hard_limit):
        command = [sys.executable, "-c", _UNDER_A_LIMIT, folder, str(hard_limit)]
        return subprocess.run(command, capture_output=True, text=True).stderr

    assert not errors(200)
    assert "106 shards and copies, which must stay open" in errors(100)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_cpu_takes_over_from_the_same_files(
    folder, other_k3, expected, tmp_path, monkeypatch, in_place
):
    gpu = PretendGpu(exact=False)
    monkeypatch.setattr(
        "colibri_py.engine.loader.start_on_best_backend", lambda settings, start: start(gpu, trust)
    )
    with colibri_py.load(folder, cache_dir=tmp_path / "cache") as model:
        gpu.runs_left = 0
        shutil.rmtree(tmp_path / "cache")
        (folder / "config.json").unlink()
        for shard in shards(folder):
            if in_place:
                shutil.copyfile(other_k3 / shard.name, shard)
            else:
                replace(shard, other_k3 / shard.name)
        if in_place:
            with pytest.raises(CheckpointError, match=r"safetensors has been changed"):
                answer(model)
        else:
            assert answer(model) == expected
        assert gpu.runs_left < 0


def test_a_second_start_replaces_the_prepared_weights_of_a_running_one(tmp_path):
    folder, other = write_granite(tmp_path / "model"), write_granite(tmp_path / "other", seed=1)
    settings = {"cache_dir": tmp_path / "cache", **STREAMED}
    with colibri_py.load(folder, **settings) as first:
        before, [old] = answer(first), shards(tmp_path / "cache")
        replace(folder / "model.safetensors", other / "model.safetensors")
        assert fresh_answer(folder, **settings) == fresh_answer(other) != before
        assert not old.exists()
        assert answer(first) == before


def test_a_conversion_reads_the_files_that_it_opened(folder, other_k3, expected, tmp_path):
    conversion = Conversion(folder, Settings())
    for shard in shards(folder):
        replace(shard, other_k3 / shard.name)
    (folder / "config.json").write_text("{}")
    conversion.write(tmp_path / "out", lambda done: None)
    assert fresh_answer(tmp_path / "out") == expected


def test_a_conversion_names_a_source_that_is_written_to(folder, tmp_path):
    shard = shards(folder)[-1]
    with pytest.raises(CheckpointError, match=f"{shard} has been changed"):
        Conversion(folder, Settings()).write(tmp_path / "out", lambda done: flip(shard, 0, 0))
    converted(folder, tmp_path / "again")
