"""`colibri bench`."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from colibri_py.cli.bench import bench
from colibri_py.engine import Engine
from colibri_py.runtime.phase import Phase
from colibri_py.tools.profiling.limits import Limits
from colibri_py.tools.routing_trace import RoutingTrace
from colibri_py.tools.synthetic_k3 import kimi_k3_miniature
from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.tiny_qwen3_5 import write_qwen3_5

SMALL = ("--backend", "cpu", "-p", 8, "-n", 4, "--threads", 1)


def test_json_has_medians_and_their_spread(bare_k3):
    report = as_json("bench", bare_k3, *SMALL, "-r", 3, env={"K3_EXPERT_GB": "0"})
    assert (report["backend"], report["repeats"]) == ("cpu", 3)
    assert report["waits_per_token"] is None and report["gpu_busy_share"] is None
    assert report["load_s"] > 0
    assert 0 < report["held_bytes"] < report["peak_rss_bytes"]
    assert 0 <= report["expert_hit_rate"] < 1
    for name in ("ttft_s", "prefill_tok_s", "decode_tok_s", "disk_bytes_per_token"):
        spread = report["spread"][name]
        assert 0 < spread["min"] <= report[name] <= spread["max"]


def test_the_table_has_a_row_for_each_figure(tiny_granite):
    title, header, *rows = succeed("bench", tiny_granite, *SMALL, "-r", 1).stdout.splitlines()
    assert title.startswith("8 prompt tokens, 4 decode steps")
    assert header.split() == ["median", "min", "max"]
    table = {row.split("(")[0].strip(): row.split(")")[1].split() for row in rows}
    assert table.keys() >= {"load", "first token", "prefill", "decode", "peak memory"}
    assert table.keys() >= {"expert hits", "prefetches", "prefetch hits"}
    assert "GPU busy" not in table
    median, lowest, highest = table["decode"]
    assert median == lowest == highest  # The warm-up is not among the runs.


def test_a_dense_model_has_no_figures_of_experts(tmp_path):
    options = [str(write_qwen3_5(tmp_path)), *map(str, SMALL), "-r", "1"]
    table = CliRunner().invoke(bench, options).stdout
    assert "decode (tok/s)" in table
    assert "expert" not in table and "prefetch" not in table
    report = json.loads(CliRunner().invoke(bench, [*options, "--json"]).stdout)
    assert report["expert_hit_rate"] is None and report["prefetches_per_token"] is None


def test_a_synthetic_model_streams_by_the_trace(tmp_path, monkeypatch):
    miniature = replace(kimi_k3_miniature(), layers=4, experts=64)
    monkeypatch.setattr("colibri_py.tools.synthetic_k3.kimi_k3", lambda: miniature)
    options = [*map(str, SMALL), "--synthetic", "kimi-k3", "--stream", "--expert-cache", "0.0002"]
    options += ["-n", "40", "-r", "1", "--cache-dir", str(tmp_path), "--json"]
    route, layers = RoutingTrace.route, []
    monkeypatch.setattr(RoutingTrace, "route", lambda t, n: layers.append(n) or route(t, n))

    result = CliRunner().invoke(bench, [*options, "--trace"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert len(layers) == 2 * 3 * (8 + 40)  # runs, layers with experts, tokens
    assert 0 < report["expert_hit_rate"] < 1 and report["disk_bytes_per_token"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("can_draw", [False, True])
def test_drafted_passes_are_timed_beside_plain_ones(monkeypatch, can_draw):
    miniature = replace(kimi_k3_miniature(), layers=2)
    monkeypatch.setattr("colibri_py.tools.synthetic_k3.kimi_k3", lambda: miniature)
    commit, run, kept, draws = Engine.commit, Engine.run, [], set()

    def noting_run(engine, batch, progress=None):
        if batch.phase is Phase.VERIFY:
            draws.add(len(batch.draws))
        return run(engine, batch, progress)

    monkeypatch.setattr(Engine, "run", noting_run)
    monkeypatch.setattr(Engine, "commit", lambda e, span, n: kept.append(n) or commit(e, span, n))
    drawing = property(lambda _: can_draw, lambda *_: None)
    monkeypatch.setattr(Engine, "can_draw", drawing, raising=False)
    options = [*map(str, SMALL), "--synthetic", "kimi-k3", "-n", "7", "-r", "1"]
    options += ["--drafted", "3", "--ctx", "36"]
    result = CliRunner().invoke(bench, [*options, "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert kept == 2 * [8, *[1] * 7, 4, 1, *2 * [4, 1, 1, 1, 1]] and sum(kept) == 2 * 36
    assert draws == {4 * can_draw}
    assert report["drafted_tokens"] == report["accepted_tokens"] == 2 * report["draft_length"] == 6
    speedup = report["drafted_tok_s"] / report["undrafted_tok_s"]
    assert report["draft_speedup"] == pytest.approx(speedup)
    assert "with right drafts" in CliRunner().invoke(bench, options).stdout
    refusal = CliRunner().invoke(bench, [*options, "--ctx", "35"]).exception
    assert "21 tokens to time drafts" in str(refusal)


def test_the_default_context_grows_to_fit_the_depth(tiny_granite, monkeypatch):
    monkeypatch.setattr("colibri_py.memory.planner.ASSURED_CONTEXT", 32)
    monkeypatch.setattr("colibri_py.tools.speed_report.ASSURED_CONTEXT", 32)
    options = [str(tiny_granite), *map(str, SMALL), "-r", "1", "--depth", "40"]
    assert "at a depth of 40" in CliRunner().invoke(bench, options).stdout
    refused = CliRunner().invoke(bench, [*options, "--ctx", "51"])
    assert "do not fit in the context of 51" in str(refused.exception)


def test_the_profile_has_a_table_for_each_phase(tiny_granite, monkeypatch):
    monkeypatch.setattr("colibri_py.tools.speed_report.measure_limits", lambda _: Limits(2e9, 3e9))
    options = [str(tiny_granite), *map(str, SMALL), "-r", "1", "--profile"]
    _, limits, *tables = CliRunner().invoke(bench, options).stdout.split("\n\n")
    assert limits == "Limits: 2.0 GB/s from memory, 3.0 G multiply-adds/s"
    assert len(tables) == 2 and all("moe_block_begin Q8" in table for table in tables)
    profile = json.loads(CliRunner().invoke(bench, [*options, "--json"]).stdout)["profile"]
    for phase in "prefill", "decode":
        assert sum(total["share_of_time"] for total in profile[phase]) == pytest.approx(1)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(str(number**3) for number in range(600)))
    return path


def test_quality_falls_with_the_bits(tiny_k3, text):
    options = ["bench", tiny_k3, "--backend", "cpu", "--quality", text, "--windows", 2]
    same, eight, four = (as_json(*options, "--exact", "--bits", bits) for bits in (16, 8, 4))
    assert (same["windows"], same["scored_tokens"]) == (2, 2 * 255)
    assert 0 == same["kl"] < eight["kl"] < four["kl"]
    assert 1 == same["same_top_token"] > four["same_top_token"]
    assert same["perplexity"] == four["reference_perplexity"] != four["perplexity"]
    assert f"{four['kl']:.5f}" in succeed(*options, "--exact", "--bits", 4).stdout


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"short", [], "a window takes 512"),
        (b"\xff", [], "is not UTF-8"),
        (None, ["--ctx", 100], "--quality needs 512"),
    ],
)
def test_quality_refuses_what_it_cannot_score(tiny_k3, text, content, options, cause):
    if content:
        text.write_bytes(content)
    assert_fails(colibri("bench", tiny_k3, "--quality", text, *options), cause)


def test_quality_needs_a_tokenizer(bare_k3, text):
    assert_fails(colibri("bench", bare_k3, "--quality", text), "needs a tokenizer")
