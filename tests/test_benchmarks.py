"""The benchmark's bookkeeping, with made-up figures in place of both engines."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from benchmarks import compare, fast_against_exact, make_layers, make_slice, rows
from colibri_py.weights.config import Config
from colibri_py.weights.sources.shards import Checkpoint

LLAMA_DECODE = {"Q4_0": (50, 48, 47), "Q4_K_M": (55, 52, 51)}  # -fa 0, -fa 1, an 8-bit cache
NARROW = {
    **dict.fromkeys(
        ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size"), 64
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_attention_heads"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}


@pytest.fixture
def run(tmp_path, tiny_granite, monkeypatch):
    """Compare on Granite, given the decode speed and peak memory of each of colibri's runs."""
    (tmp_path / "ik").mkdir()
    for name in "llama-bench", "ik/llama-bench", *(f"granite-{t}.gguf" for t in LLAMA_DECODE):
        (tmp_path / name).touch()

    def run(*runs, names=("granite-4",), prefill=200, ik=60):
        remaining, turns = iter(runs), []

        def engine(command, **_):
            def value(flag):
                return command[command.index(flag) + 1]

            if "colibri_py" in command:
                assert value("--threads") == "3"
                turns.append("colibri")
                decode, peak = next(remaining)
                output = {"prefill_tok_s": prefill, "decode_tok_s": decode}
                output["spread"] = {name: {"max": 2 * speed} for name, speed in output.items()}
                output |= {"peak_rss_bytes": peak * 10**6, "held_bytes": 10**9}
                return subprocess.CompletedProcess(command, 0, json.dumps(output), "")
            assert value("-t") == "3"
            is_ik = command[0].endswith("ik/llama-bench")
            turns.append("ik" if is_ik else "llama")
            if value("-p") != "0" and "-ctv" in command:
                return subprocess.CompletedProcess(command, -6, "", "fatal error")
            if value("-p") != "0":
                speed = 100
            elif is_ik:
                assert (value("-rtr"), "-gp" in command, "-d" in command) == ("1", True, False)
                speed = ik if "-ctv" in command else 1
            else:
                kind = value("-m").removesuffix(".gguf").rpartition("-")[2]
                speed = LLAMA_DECODE[kind][int(value("-fa")) + ("-ctk" in command)]
            output = [{"samples_ts": [speed - 1, speed, speed + 1]}]
            return subprocess.CompletedProcess(command, 0, json.dumps(output), "")

        monkeypatch.setattr(subprocess, "run", engine)
        options = [f"--llama={tmp_path}", f"--ik={tmp_path}/ik", f"--gguf={tmp_path}"]
        options += [f"--granite={tiny_granite}", *(f"--row={name}" for name in names)]
        options += ["--threads=3", f"--rounds={len(runs) // len(names)}"]
        return CliRunner().invoke(compare.main, options, catch_exceptions=False), turns

    return run


def test_engines_alternate_and_each_peer_gets_its_best_setting(run):
    result, turns = run((10, 1100), (77, 1440), (80, 1200))
    # A peer runs twice in a turn: the prompt, then decode at the prompt's depth.
    assert turns[turns.index("colibri") :] == ["colibri", "llama", "ik", "llama", "ik"] * 3
    assert (
        "| 77.0 | 55.0 (Q4_K_M -fa 0) | 1.40 | 60.0 (Q4_0 -fa 1 -rtr 1 -ctk q8_0 -ctv q8_0) | 1.28 "
        "| 1,000 | 1,440 | 1,450 |"
    ) in result.stdout
    assert result.stderr.count("q8_0: left out") == 2
    assert result.exit_code == 0


@pytest.mark.parametrize(
    ("runs", "options", "miss"),
    [
        ([(71, 1100)], {}, "decode is 71.00"),
        ([(80, 1100)], {"prefill": 199}, "prefill is 199.00"),
        ([(80, 1100)], {"ik": 81}, "times ik_llama.cpp's 81.00"),
        ([(80, 1100), (80, 1451), (80, 1100)], {}, "is 1,451 MB"),
        ([(55, 1100)], {"names": ["depth"]}, "110.00 tok/s, below 2 times llama.cpp's 56.00"),
        ([(400, 1100), (74, 1100)], {"names": ["rows", "depth"]}, "37% of our speed"),
        ([(80, 1100), (80, 1200)], {"names": ["granite-4", "depth"]}, "grew by 100 MB"),
    ],
)
def test_a_missed_target_fails(run, runs, options, miss):
    result, _ = run(*runs, **options)
    assert result.exit_code == 1
    assert result.stderr.count("Target missed") == 1
    assert miss in result.stderr


def test_both_rows_at_depth_share_the_peers_runs(run):
    result, turns = run((60, 1100), (70, 1100), names=["depth", "depth-8"])
    assert turns[turns.index("colibri") :] == ["colibri", "colibri", "llama", "ik"]
    assert (result.stdout.count("| 56.0 (Q4_K_M -fa 0) |"), result.exit_code) == (2, 0)


@pytest.fixture
def run_layers(tmp_path, monkeypatch):
    """Compare the rows of --layers. The peer prefills at 100 tokens a second, and decodes at 10."""
    (tmp_path / "llama-bench").touch()
    for name, model in make_layers.MODELS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(model.config))
        (tmp_path / f"{name}-Q4_0.gguf").touch()

    def run(*options, prefill, decode, gpu=""):
        commands = []

        def engine(command, **_):
            commands.append(" ".join(command))
            if "colibri_py" in command:
                output = {"prefill_tok_s": prefill, "decode_tok_s": decode}
                output["spread"] = {name: {"max": speed} for name, speed in output.items()}
                output |= {"peak_rss_bytes": 10**9, "held_bytes": 10**9}
            else:
                output = [
                    {"samples_ts": [speed], "gpu_info": gpu}
                    for flag, speed in (("-p", 100), ("-n", 10))
                    if command[command.index(flag) + 1] != "0"
                ]
            return subprocess.CompletedProcess(command, 0, json.dumps(output), "")

        monkeypatch.setattr(subprocess, "run", engine)
        folders = [f"--{option}={tmp_path}" for option in ("llama", "gguf", "layers")]
        result = CliRunner().invoke(compare.main, [*folders, *options], catch_exceptions=False)
        return result, commands

    return run


def test_a_peer_fills_a_deep_context_once_a_round(run_layers):
    result, commands = run_layers("--rounds=2", prefill=200, decode=12)
    deep = [command for command in commands if "llama-bench" in command and "-d 8" in command]
    assert ["-p 512 -n 64 -d 8192" in command for command in deep] == [True] * 4  # two models
    assert result.stdout.count("| 2.00 |") == result.stderr.count("decode is 12.00") == 4
    assert (result.stderr.count("Target missed"), result.exit_code) == (4, 1)


@pytest.mark.parametrize(("decode", "misses"), [(11, 0), (9, 4)])
def test_on_a_gpu_the_target_is_to_be_ahead(run_layers, decode, misses):
    result, commands = run_layers("--backend=cuda", prefill=101, decode=decode, gpu="H100")
    assert (result.stderr.count("Target missed"), result.exit_code) == (misses, bool(misses))
    assert all("-ngl 99 -fa on -ub 2048" in each or "--backend cuda" in each for each in commands)
    for work in "-p 2048 -n 128 -d 8192", "-p 2048 -n 0 -d 8192", "-p 0 -n 128 -d 10240":
        assert any(work in command for command in commands)


def test_a_peer_that_finds_no_gpu_is_not_compared_with_one(run_layers):
    result, _ = run_layers("--backend=cuda", prefill=101, decode=11)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "found no GPU" in result.stderr


@pytest.mark.parametrize(
    ("seconds", "count"),
    [({1: 1, 2: 2, 4: 2}, 0), ({3: 1, 4: 1.6}, 1), ({1: 1, 2: 2.4, 3: 2}, 2)],
)
def test_a_cliff_is_a_dearer_row_or_a_cheaper_pass(seconds, count):
    assert len(rows.cliffs(seconds)) == count


def test_passes_are_timed_by_their_rows(tiny_k3):
    arguments = [str(tiny_k3), "--backend=cpu", "--rows=5", "--rows=1", "--all-logits"]
    result = CliRunner().invoke(rows.main, arguments, catch_exceptions=False)
    assert [line.split(" | ")[0] for line in result.stdout.splitlines()[2:]] == ["| 1", "| 5"]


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


@pytest.mark.parametrize("name", make_layers.MODELS)
def test_the_layers_run_when_made_narrow(name, tmp_path, monkeypatch):
    config = make_layers.MODELS[name].config
    settings = config.get("text_config", config)
    for key, size in NARROW.items():
        if key in settings:
            monkeypatch.setitem(settings, key, size)
    assert CliRunner().invoke(make_layers.main, [name, str(tmp_path)]).exit_code == 0
    arguments = [str(tmp_path), "--backend=cpu", "-p", "9", "-n", "2"]
    result = CliRunner().invoke(fast_against_exact.main, arguments, catch_exceptions=False)
    divergences = [float(line.split(" | ")[2]) for line in result.stdout.splitlines()[2:]]
    assert [0 < each < 0.1 for each in divergences] == [True, True]
    assert "is not empty" in CliRunner().invoke(make_layers.main, [name, str(tmp_path)]).stderr
