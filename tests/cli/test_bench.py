"""`colibri bench`."""

import json
from dataclasses import replace

from click.testing import CliRunner

from colibri_py.cli.bench import bench
from colibri_py.synthetic import kimi_k3_miniature
from colibri_py.synthetic.trace import RoutingTrace
from tests.cli.command import as_json, succeed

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
    assert "GPU busy" not in table
    median, lowest, highest = table["decode"]
    assert median == lowest == highest  # The warm-up is not among the runs.


def test_a_synthetic_model_streams_by_the_trace(tmp_path, monkeypatch):
    miniature = replace(kimi_k3_miniature(), layers=4, experts=64)
    monkeypatch.setattr("colibri_py.synthetic.kimi_k3", lambda: miniature)
    options = [*map(str, SMALL), "--synthetic", "kimi-k3", "--stream", "--expert-cache", "0.0002"]
    options += ["-n", "40", "-r", "1", "--cache-dir", str(tmp_path), "--json"]
    route, layers = RoutingTrace.route, []
    monkeypatch.setattr(RoutingTrace, "route", lambda t, n: layers.append(n) or route(t, n))

    result = CliRunner().invoke(bench, [*options, "--trace"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert len(layers) == 2 * 3 * (8 + 40)  # runs, layers with experts, tokens
    assert 0 < report["expert_hit_rate"] < 1 and report["disk_bytes_per_token"] > 0
    assert not list(tmp_path.iterdir())


def test_trace_and_stream_are_for_synthetic_models(tiny_granite):
    for flag in "--trace", "--stream":
        result = CliRunner().invoke(bench, [str(tiny_granite), flag])
        assert result.exit_code == 2 and "need --synthetic" in result.output
