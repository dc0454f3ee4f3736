"""What `bench` and `plan` print, against the system's readings and the files' sizes."""

import json
import os
import shutil
import subprocess
import sys
from time import perf_counter

import psutil
import pytest
from click.testing import CliRunner

from colibri_py import _native
from colibri_py.cli import main
from colibri_py.options import Settings
from colibri_py.tools.benchmark import Lengths, measurements
from colibri_py.tools.forecast.report import forecast
from colibri_py.tools.profiling.limits import Limits
from tests.cli.command import command_line
from tests.engine.running import load_engine
from tests.support.backends import CARDS
from tests.support.tiny_models import GRANITE_CONFIG, write_granite

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SHORT = ("-p", 8, "-n", 4, "-r", 1)
WIDTH = 512  # Headers, and the rounding of reads to 4 KiB, are then small beside the weights.
LAYERS, TOP_K = GRANITE_CONFIG["num_hidden_layers"], GRANITE_CONFIG["num_experts_per_tok"]

# Linux carries a peak over an exec, so the command's parent must be smaller than the command.
PRINT_CHILDS_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    return write_granite(folder, hidden_size=WIDTH, intermediate_size=WIDTH)


@pytest.fixture(autouse=True)
def _no_timing_of_the_machine(monkeypatch):
    monkeypatch.setattr("colibri_py.tools.forecast.report.memory_bandwidth", lambda *_: 1e9)
    monkeypatch.setattr("colibri_py.tools.speed_report.measure_limits", lambda _: Limits(1e9, 1e9))


def bench(*arguments):
    result = CliRunner().invoke(main, ["bench", *map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@on_linux
def test_peak_memory_and_times_are_as_the_parent_sees_them(model):
    command = command_line("bench", model, *SHORT, "--json")
    started = perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PRINT_CHILDS_PEAK, *command])
    wall_s = perf_counter() - started
    report, peak = map(json.loads, output.splitlines())
    assert report["peak_rss_bytes"] == pytest.approx(peak, rel=0.05)
    assert report["prefill_tok_s"] * report["ttft_s"] == pytest.approx(8)
    assert report["load_s"] + report["ttft_s"] + 4 / report["decode_tok_s"] < wall_s


@on_linux
@pytest.mark.parametrize("cache", [0, 0.012])
def test_disk_bytes_and_the_hit_rate_are_what_the_system_read(model, cache):
    engine = load_engine(model, Settings(backend="cpu", expert_cache=cache))
    commit, readings = engine.commit, []

    def commit_and_read(span, kept):
        commit(span, kept)
        readings.append(psutil.Process().io_counters().read_chars)

    engine.commit = commit_and_read
    run = next(measurements(engine, Lengths(prompt=8, decode=100)))
    engine.close()
    read = (readings[-1] - readings[0]) / 100
    assert run.disk_bytes_per_token == pytest.approx(read, rel=0.03)
    wrong_guesses = run.prefetches_per_token - run.prefetch_hits_per_token
    missed = (1 - run.expert_hit_rate) * LAYERS * TOP_K
    expert_bytes = 3 * WIDTH * WIDTH * 34 / 32  # a scale of two bytes for 32 weights
    assert 0.97 * missed < read / expert_bytes < 1.03 * (missed + wrong_guesses)
    assert (run.expert_hit_rate > 0) == (cache > 0)


def test_the_peak_on_a_card_includes_what_was_loaded(model, monkeypatch):
    class Card:
        """The CPU, with the counter that a discrete card adds."""

        def __init__(self, *arguments):
            self._cpu, self._taken = cpu_backend(*arguments), 0

        def allocate(self, size):
            self._taken += size
            return self._cpu.allocate(size)

        def counters(self):
            return self._cpu.counters() | {"peak_vram_bytes": self._taken}

        def __getattr__(self, name):
            return getattr(self._cpu, name)

    assert bench(model, "--backend", "cpu", *SHORT)["peak_vram_bytes"] is None
    cpu_backend = _native.cpu_backend
    monkeypatch.setattr(_native, "cpu_backend", Card)
    report = bench(model, "--backend", "cpu", *SHORT)
    assert report["peak_vram_bytes"] > report["held_bytes"]


@pytest.mark.parametrize("card", CARDS[1:])
def test_the_peak_on_a_real_card_includes_what_was_loaded(model, card):
    report = bench(model, "--backend", card, *SHORT)
    assert report["peak_vram_bytes"] > report["held_bytes"]


@pytest.mark.parametrize("bits", [None, 4, 16])
def test_the_plans_sizes_are_those_of_the_files_and_of_the_loaded_model(model, tmp_path, bits):
    settings = Settings(backend="cpu", bits=bits, cache_dir=tmp_path)
    report = forecast(model, settings)
    engine = load_engine(model, settings)
    allocated = engine.backend.allocated_bytes
    engine.close()

    disk, plan = report["disk"], report["plan"]
    assert (disk["model_bytes"], disk["download_bytes"]) == (size_of(model), 0)
    assert disk["prepared_bytes"] == pytest.approx(size_of(tmp_path), rel=0.02)
    held = plan["resident_trunk_bytes"] + plan["held_expert_bytes"]
    assert held == engine.held_bytes == pytest.approx(size_of(tmp_path) or size_of(model), rel=0.02)
    assert held + plan["first_state_bytes"] == pytest.approx(allocated, rel=0.02)


def test_the_download_is_what_the_folder_lacks(model, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    disk = forecast(tmp_path, Settings())["disk"]
    assert disk["download_bytes"] == disk["model_bytes"] == pytest.approx(size_of(model), rel=0.01)
    shard = shutil.copy(next(model.glob("*.safetensors")), tmp_path)
    os.truncate(shard, size_of(model) // 2)
    disk = forecast(tmp_path, Settings())["disk"]  # A cut shard is fetched again whole.
    assert disk["download_bytes"] == pytest.approx(size_of(model), rel=0.01)


def test_the_plan_and_the_profile_agree_on_what_a_token_takes(model):
    estimate = forecast(model, Settings(backend="cpu"))["estimate"]
    profile = bench(model, "--backend", "cpu", *SHORT, "--profile")["profile"]
    for rows in profile["prefill"], profile["decode"]:
        seconds = sum(row["seconds"] for row in rows)
        for row in rows:
            assert row["share_of_time"] == pytest.approx(row["seconds"] / seconds)
    moved = sum(row["bytes"] for row in profile["decode"])
    assert moved == pytest.approx(estimate["memory_bytes_per_token"], rel=0.05)
    products = sum(row["multiply_adds"] for row in profile["decode"])
    attention = 3 * WIDTH * WIDTH  # q and o, and k and v with half as many heads
    weights = LAYERS * (attention + TOP_K * 3 * WIDTH**2) + GRANITE_CONFIG["vocab_size"] * WIDTH
    assert products == pytest.approx(weights, rel=0.02)
