from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.mock_hub import HUB_ID, mock_hub

CPU = ("--backend", "cpu", "--threads", 1)


def test_a_hub_id_costs_only_the_config(tiny_k3, tmp_path, brief_measuring):
    with mock_hub(tmp_path) as hub:
        hub.files = {path.name: path.read_bytes() for path in tiny_k3.iterdir()}
        text = succeed("plan", HUB_ID, *CPU).stdout
    assert hub.sent == [("config.json", 0)]
    assert "sizes follow from the config" in text
    assert "RAM  reading weights from RAM" in text
    assert "bound by" not in text  # which could name another part than the bottleneck


def test_the_estimate_follows_from_the_measurements(tiny_k3):
    before = sorted(tiny_k3.iterdir())
    report = as_json("plan", tiny_k3, *CPU, "--expert-cache", 0, "--ram", 10_000)
    assert sorted(tiny_k3.iterdir()) == before
    assert not report["from_config_alone"]
    assert report["disk"]["download_bytes"] == 0
    assert report["plan"]["cache_slots"] == 1
    measured, estimate = report["measured"], report["estimate"]
    disk_s = estimate["disk_bytes_per_token"] / measured["drive"]["bytes_s"]
    memory_s = estimate["memory_bytes_per_token"] / measured["memory_bytes_s"]
    assert 0 < disk_s < 1 / estimate["tok_s"] < disk_s + memory_s


def test_a_budget_that_cannot_work_is_refused(tiny_k3):
    assert_fails(colibri("plan", tiny_k3, *CPU, "--ram", 0.01), "the least is --ram")


def test_vram_is_planned_for_even_without_a_card(golden, brief_measuring):
    report = as_json("plan", golden / "kimi-k3-real", "--vram", 22, "--ram", 64, "--bits", 4)
    plan, host = report["plan"], report["host"]
    assert plan["resident_trunk_bytes"] + plan["trunk_buffer_bytes"] < 22e9
    assert host["trunk_bytes"] == plan["streamed_trunk_bytes"] > 0
    assert 60e9 < host["trunk_bytes"] + host["held_expert_bytes"] < 64e9
