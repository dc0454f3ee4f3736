"""`plan --machines`."""

import pytest

from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.gguf_files import GraniteMoe
from tests.support.tiny_families import write_llama

STREAMING = ("--total-ram", 16, "--expert-cache", 0, "--bits", 8)


@pytest.mark.parametrize(
    ("drive", "machines", "simulated"),
    [(3.5, 1, 0.25), (3.5, 2, 0.46), (3.5, 4, 0.79), (3.5, 8, 1.20), (6.3, 4, 1.22)],
)
def test_k3_comes_near_a_simulation_of_its_caches(golden, drive, machines, simulated):
    """That had 48 slots a layer, a trunk of 0.16 s, and caches that hit up to 5 points less."""
    report = as_json(
        *("plan", golden / "kimi-k3-real", "--ram", 128, "--bits", 4, "--expert-cache", 77.5),
        *("--ram-speed", 170, "--drive-speed", drive, "--machines", machines),
    )
    assert report["cluster"]["estimate"]["tok_s"] == pytest.approx(simulated, rel=0.15)


@pytest.mark.parametrize("more", [(), ("--total-vram", 8)])
def test_one_machine_is_the_plain_plan(tiny_k3, more):
    report = as_json("plan", tiny_k3, *STREAMING, *more, "--machines", 1)
    cluster = report["cluster"]
    assert cluster["estimate"]["tok_s"] == pytest.approx(report["estimate"]["tok_s"], rel=0.01)
    assert cluster["machines"][0]["download_bytes"] == report["disk"]["model_bytes"]


def test_a_slow_link_costs_time(tiny_k3):
    def estimate(*link):
        return as_json("plan", tiny_k3, *STREAMING, "--machines", 2, *link)["cluster"]["estimate"]

    usual, narrow = estimate(), estimate("--link-speed", 0.001)
    assert estimate("--link-delay", 10)["tok_s"] < usual["tok_s"] / 5
    assert narrow["tok_s"] < usual["tok_s"]
    assert narrow["prefill_tok_s"] < usual["prefill_tok_s"]
    assert narrow["prefill_bound"] == "link"


def test_only_the_first_machine_has_the_trunk(tiny_k3):
    report = as_json("plan", tiny_k3, *STREAMING, "--machines", 4)
    first, *others = (machine["download_bytes"] for machine in report["cluster"]["machines"])
    expert = report["plan"]["expert_bytes"] // 12
    assert others == [(3 + 1) * expert] * 3
    assert first == report["disk"]["model_bytes"] - 9 * expert
    assert "Estimate for 4 such" in succeed("plan", tiny_k3, *STREAMING, "--machines", 4).stdout


def test_a_dense_model_is_refused(tmp_path):
    process = colibri("plan", write_llama(tmp_path), "--total-ram", 16, "--machines", 2)
    assert_fails(process, "no experts")


def test_each_machine_has_all_of_a_gguf_model(tiny_granite, tmp_path):
    GraniteMoe(tiny_granite, "BF16").write(file := tmp_path / "M-BF16.gguf")
    report = as_json("plan", file, *STREAMING, "--machines", 2)
    first, second = report["cluster"]["machines"]
    assert first["download_bytes"] == second["download_bytes"] == report["disk"]["model_bytes"]
    assert first["prepared_bytes"] == report["disk"]["prepared_bytes"]
    assert second["prepared_bytes"] == report["plan"]["expert_bytes"] > 0
