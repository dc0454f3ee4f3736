"""The benchmark's bookkeeping, with made-up figures in place of both engines."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from benchmarks import compare, fast_against_exact, growth, make_slice
from colibri_py.weights.config import Config
from colibri_py.weights.sources.shards import Checkpoint

LLAMA_DECODE = {"Q8_0": (30, 35), "Q4_0": (50, 48), "Q4_K_M": (52, 55)}  # at -fa 0 and 1


@pytest.fixture
def run(tmp_path, tiny_granite, monkeypatch):
    """Compare on Granite at 4 bits, given each round's decode speed and peak memory for colibri."""
    for name in ("llama-bench", *(f"granite-{kind}.gguf" for kind in LLAMA_DECODE)):
        (tmp_path / name).touch()

    def run(*rounds, prefill=200):
        remaining, turns = iter(rounds), []

        def engine(command, **_):
            if "colibri_py" in command:
                assert command[command.index("--threads") + 1] == "3"
                turns.append("colibri")
                decode, peak = next(remaining)
                output = {"prefill_tok_s": prefill, "decode_tok_s": decode}
                output |= {"peak_rss_bytes": peak * 10**6, "held_bytes": 10**9}
            else:
                assert command[command.index("-t") + 1] == "3"
                turns.append(command[2].removesuffix(".gguf").rpartition("-")[2])
                decoding = command[command.index("-n") + 1] != "0"
                output = [
                    {"flash_attn": flash, "samples_ts": [decode if decoding else 100]}
                    for flash, decode in enumerate(LLAMA_DECODE[turns[-1]])
                ]
            return subprocess.CompletedProcess(command, 0, json.dumps(output), "")

        monkeypatch.setattr(subprocess, "run", engine)
        folders = [f"--llama={tmp_path}", f"--gguf={tmp_path}", f"--granite={tiny_granite}"]
        options = ["--workload=granite", "--bits=4", "--threads=3", f"--rounds={len(rounds)}"]
        return CliRunner().invoke(compare.main, folders + options), turns

    return run


def test_engines_alternate_and_the_best_peer_counts(run):
    result, turns = run((10, 1100), (77, 1440), (80, 1200))
    # llama.cpp runs twice for each type: the prompt, then decode at the prompt's depth.
    assert turns == ["colibri", "Q4_0", "Q4_0", "Q4_K_M", "Q4_K_M"] * 3
    assert "| 77.0 | 55.0 (Q4_K_M -fa 1) | 1.40 | 1,000 | 1,440 | 1,450 |" in result.stdout
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("rounds", "miss"),
    [([(71, 1100)], "decode is 71.00"), ([(80, 1100), (80, 1451), (80, 1100)], "is 1,451 MB")],
)
def test_a_missed_target_fails(run, rounds, miss):
    result, _ = run(*rounds)
    assert result.exit_code == 1
    assert miss in result.stderr


def test_prefill_must_be_twice_as_fast(run):
    result, _ = run((80, 1100), prefill=199)
    assert result.exit_code == 1
    assert "prefill is 199.00" in result.stderr


@pytest.mark.parametrize(
    ("deep_decode", "leak", "miss"),
    [(11, 0, None), (9, 0, "depth 8,192: 9.0 tok/s"), (11, 40 * 10**6, "memory grew")],
)
def test_growth_checks_speed_and_memory(
    tiny_granite, tmp_path, monkeypatch, deep_decode, leak, miss
):
    for name in "llama-bench", "granite-Q4_K_M.gguf":
        (tmp_path / name).touch()
    token_bytes = growth.cache_bytes_per_token(tiny_granite)

    def engine(command, **_):
        prompt, new, depth = (int(command[command.index(flag) + 1]) for flag in ("-p", "-n", "-d"))
        output = [{"flash_attn": flash, "samples_ts": [5 + 5 * flash]} for flash in (0, 1)]
        if "colibri_py" in command:
            peak = 10**9 + (prompt + new + depth) * token_bytes + (leak if depth else 0)
            output = {"prefill_tok_s": 20, "decode_tok_s": deep_decode if depth else 20}
            output |= {"peak_rss_bytes": peak, "held_bytes": 10**9}
        return subprocess.CompletedProcess(command, 0, json.dumps(output), "")

    monkeypatch.setattr(subprocess, "run", engine)
    folders = [f"--llama={tmp_path}", f"--gguf={tmp_path}", f"--granite={tiny_granite}"]
    result = CliRunner().invoke(growth.main, folders, catch_exceptions=False)
    assert "| Prompt of 5,120 | 20.0 | 10.0 (-fa 1) | 2.00 |" in result.stdout
    assert result.exit_code == (1 if miss else 0)
    assert miss is None or miss in result.stderr


def test_fast_is_compared_with_exact_in_both_phases(tiny_k3):
    arguments = [str(tiny_k3), "--backend=cpu", "-p", "9", "-n", "5"]
    result = CliRunner().invoke(fast_against_exact.main, arguments, catch_exceptions=False)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["Prefill", "9"], ["Decode", "5"]]
    assert all(float(row[2]) > 0 for row in rows)


def test_the_chart_takes_the_figures_that_have_a_peer():
    chart = pytest.importorskip("benchmarks.chart")
    markdown = (
        "## CPU, by turns\n"
        "| Workload | Bits | Prefill tok/s | llama.cpp | Decode tok/s | llama.cpp |\n|---|\n"
        "| granite | 8 | 231.2 | 107.6 (Q8_0 -fa 1) | 57.4 | |\n\n## GPU\n"
        "| Workload | Prefill tok/s | llama.cpp | Decode tok/s | llama.cpp |\n|---|\n"
        "| slice | 16,000 | 13,121 | 750 | 505 |\n| 93 layers | 71 | | 24 | |\n\n"
        "| Workload | Decode tok/s | Target |\n|---|\n| other | 1 | 2 |\n"
    )
    assert chart.read_speeds(markdown) == {
        "CPU: granite, 8 bits": {"Prefill": (231.2, 107.6)},
        "GPU: slice": {"Prefill": (16000, 13121), "Decode": (750, 505)},
    }


def test_a_missing_gguf_is_explained_before_any_timing(run, tmp_path):
    (tmp_path / "granite-Q4_0.gguf").unlink()
    result, turns = run((60, 1100))
    assert (result.exit_code, turns) == (1, [])
    assert "granite-Q4_0.gguf is missing" in result.stderr
    assert "llama-quantize --pure" in result.stderr


def test_the_slice_is_a_checkpoint_and_overwrites_nothing(tiny_k3, tmp_path):
    arguments = [str(tiny_k3 / "config.json"), str(tmp_path)]
    assert CliRunner().invoke(make_slice.main, arguments).exit_code == 0
    assert Config.read(tmp_path).values["linear_attn_config"]["full_attn_layers"] == [4]
    router = Checkpoint(tmp_path).tensor("model.layers.3.block_sparse_moe.gate.weight")
    assert router.shape == (128, 96)
    assert "is not empty" in CliRunner().invoke(make_slice.main, arguments).stderr
