import os
import shutil
import subprocess
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from colibri_py._native import Transfer
from colibri_py.errors import ComputeError
from colibri_py.options import Settings
from colibri_py.weights import matrices, prepared, trunk
from colibri_py.weights.cache import CACHE_VARIABLE
from colibri_py.weights.writer import ContainerFile
from tests.cli.command import TIMEOUT_S, command_line
from tests.engine.running import assert_same_bits, load, load_engine
from tests.support.building import from_files
from tests.support.tiny_models import write_granite
from tests.weights.running import kill_at_shard, logits, unprepared_logits


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(cache):
    return sorted(cache.rglob("*.safetensors*"))


def run_arguments(folder):
    return "run", folder, "--ids", "1 2 3", "-n", 3, "--temp", 0, "--backend", "cpu", "--bits", 4


@pytest.mark.parametrize("model", ["tiny_k3", "tiny_granite"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_second_start_only_copies_and_changes_no_bit(request, monkeypatch, cache, model, bits):
    folder = request.getfixturevalue(model)
    expected = unprepared_logits(folder, bits=bits)
    assert not cache.exists()
    assert_same_bits(logits(folder, bits=bits, threads=3), expected)

    monkeypatch.setattr(matrices, "Transfer", SimpleNamespace(copy=Transfer.copy))
    monkeypatch.delattr(trunk, "encode")
    monkeypatch.delattr(ContainerFile, "write")
    assert_same_bits(logits(folder, bits=bits), expected)
    assert_same_bits(logits(folder, bits=bits, expert_cache=0), expected)


def test_widths_that_are_no_multiple_of_a_group(tmp_path, cache):
    folder = write_granite(tmp_path / "model", intermediate_size=37)
    expected = unprepared_logits(folder, bits=4)
    assert_same_bits(logits(folder, bits=4, expert_cache=0), expected)
    assert len(entries(cache)) == 1


def test_nothing_is_kept_for_float_bits_or_a_refused_budget(tiny_k3, cache):
    load(tiny_k3, bits=16)
    with pytest.raises(ComputeError):
        load(tiny_k3, bits=4, ram=0.001)
    assert not cache.exists()


def test_progress_rises_once_to_the_end(tiny_granite, cache):
    seen = []
    load_engine(tiny_granite, Settings(backend="cpu", bits=4, threads=1), seen.append)
    assert seen == sorted(seen) and seen[-1] == 1
    assert len({fraction for fraction in seen if fraction < 0.9}) > 10


def test_a_changed_source_replaces_its_entries_even_if_its_mtime_is_kept(tmp_path, cache):
    folder = write_granite(tmp_path / "model")
    before = logits(folder, bits=4)
    load(folder, bits=8)
    old = entries(cache)
    assert len(old) == 2

    shard = folder / "model.safetensors"
    status = shard.stat()
    shard.write_bytes((write_granite(tmp_path / "other", seed=1) / shard.name).read_bytes())
    os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = logits(folder, bits=4)
    assert not np.array_equal(after, before)
    assert_same_bits(after, unprepared_logits(folder, bits=4))
    assert len(entries(cache)) == 1 and entries(cache)[0] not in old


def test_a_new_quantizer_replaces_the_entry(tiny_granite, cache, monkeypatch):
    load(tiny_granite, bits=4)
    [old] = entries(cache)
    monkeypatch.setattr(prepared, "QUANTIZER_VERSION", prepared.QUANTIZER_VERSION + 1)
    load(tiny_granite, bits=4)
    [new] = entries(cache)
    assert new != old


def test_a_truncated_entry_is_made_again(tiny_granite, cache):
    expected = logits(tiny_granite, bits=4)
    [entry] = entries(cache)
    os.truncate(entry, entry.stat().st_size - 1)
    assert_same_bits(logits(tiny_granite, bits=4), expected)


@pytest.mark.parametrize("trouble", ["Not a directory", "are free", "inside the model's folder"])
def test_an_unusable_cache_costs_one_warning(tmp_path, monkeypatch, caplog, trouble):
    folder = write_granite(tmp_path / "model")
    cache_dir = (folder if "inside" in trouble else tmp_path) / "cache"
    if trouble == "Not a directory":
        cache_dir.touch()
    if trouble == "are free":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    actual = logits(folder, bits=4, cache_dir=cache_dir)
    assert_same_bits(actual, unprepared_logits(folder, bits=4))
    [warning] = caplog.messages
    assert trouble in warning and str(cache_dir) in warning
    assert not entries(cache_dir) and not (folder / "cache").exists()


def test_two_processes_at_once_after_a_kill(tiny_granite, cache):
    kill_at_shard(1, *run_arguments(tiny_granite))
    assert [entry.suffix for entry in entries(cache)] == [".partial"]

    words = command_line(*run_arguments(tiny_granite))
    processes = [subprocess.Popen(words, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (process.communicate(timeout=TIMEOUT_S)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and first == second
    assert [entry.suffix for entry in entries(cache)] == [".safetensors"]
    assert_same_bits(logits(tiny_granite, bits=4), unprepared_logits(tiny_granite, bits=4))


def test_preparing_holds_far_less_than_one_matrix(tmp_path, cache):
    import filelock  # noqa: F401  (its import is not the preparation's memory)

    folder = write_granite(tmp_path / "model", vocab_size=65536, num_hidden_layers=1)
    model, source = from_files(folder)
    weights = prepared.PreparedWeights(model.manifest, source, None)
    tracemalloc.start()
    try:
        weights.open(8, 2, None)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < entries(cache)[0].stat().st_size / 2
    assert_same_bits(logits(folder, bits=8), unprepared_logits(folder, bits=8))
