"""The benchmark's bookkeeping, with made-up figures in place of both engines."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from benchmarks import compare, make_slice
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.shards import Checkpoint

LLAMA_DECODE = {"Q8_0": (30, 35), "Q4_0": (50, 48), "Q4_K_M": (52, 55)}  # at -fa 0 and 1


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Compare on Granite at 4 bits, given each round's decode speed and peak memory for colibri."""
    for name in ("llama-bench", *(f"granite-{kind}.gguf" for kind in LLAMA_DECODE)):
        (tmp_path / name).touch()

    def run(*rounds):
        remaining, turns = iter(rounds), []

        def engine(command, **_):
            if "colibri_py" in command:
                assert command[command.index("--threads") + 1] == "3"
                turns.append("colibri")
                decode, peak = next(remaining)
                output = {"prefill_tok_s": 200, "decode_tok_s": decode}
                output |= {"peak_rss_bytes": peak * 10**6, "held_bytes": 10**9}
            else:
                assert command[command.index("-t") + 1] == "3"
                turns.append(command[2].removesuffix(".gguf").rpartition("-")[2])
                output = [
                    {"flash_attn": flash, "n_gen": tokens, "samples_ts": [speed]}
                    for flash, decode in enumerate(LLAMA_DECODE[turns[-1]])
                    for tokens, speed in ((0, 100), (128, decode))
                ]
            return subprocess.CompletedProcess(command, 0, json.dumps(output), "")

        monkeypatch.setattr(subprocess, "run", engine)
        folders = [f"--{option}={tmp_path}" for option in ("llama", "gguf", "granite")]
        options = ["--workload=granite", "--bits=4", "--threads=3", f"--rounds={len(rounds)}"]
        return CliRunner().invoke(compare.main, folders + options), turns

    return run


def test_engines_alternate_and_the_best_peer_counts(run):
    result, turns = run((10, 1100), (66, 1440), (70, 1200))
    # llama.cpp runs twice for each type: the prompt, then decode at the prompt's depth.
    assert turns == ["colibri", "Q4_0", "Q4_0", "Q4_K_M", "Q4_K_M"] * 3
    assert "| 66.0 | 55.0 (Q4_K_M -fa 1) | 1.20 | 1,000 | 1,440 | 1,450 |" in result.stdout
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("rounds", "miss"),
    [([(54, 1100)], "decode is 54.00"), ([(60, 1100), (60, 1451), (60, 1100)], "is 1,451 MB")],
)
def test_a_missed_target_fails(run, rounds, miss):
    result, _ = run(*rounds)
    assert result.exit_code == 1
    assert miss in result.stderr


def test_a_missing_gguf_is_explained_before_any_timing(run, tmp_path):
    (tmp_path / "granite-Q4_0.gguf").unlink()
    result, turns = run((60, 1100))
    assert (result.exit_code, turns) == (1, [])
    assert "granite-Q4_0.gguf is missing" in result.stderr
    assert "llama-quantize --pure" in result.stderr


def test_the_slice_is_a_checkpoint_and_overwrites_nothing(tiny_k3, tmp_path):
    arguments = [str(tiny_k3 / "config.json"), str(tmp_path)]
    assert CliRunner().invoke(make_slice.main, arguments).exit_code == 0
    assert Config.read(tmp_path).section("linear_attn_config").integers("full_attn_layers") == [4]
    router = Checkpoint(tmp_path).tensor("model.layers.3.block_sparse_moe.gate.weight")
    assert router.shape == (128, 96)
    assert "is not empty" in CliRunner().invoke(make_slice.main, arguments).stderr
