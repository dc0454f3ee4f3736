"""`plan` for a machine that is not here."""

import pytest

from tests.cli.command import as_json, assert_fails, colibri, succeed

STREAMING = ("--expert-cache", 0, "--bits", 8)


def forbid(monkeypatch, *names):
    for name in names:
        monkeypatch.setattr(
            f"colibri_py.tools.forecast.report.{name}", lambda *_, n=name: pytest.fail(n)
        )


@pytest.mark.parametrize(
    ("machine", "backend", "origins"),
    [
        (("--total-ram", 16), "cpu", {"ram": "assumed", "drive": "assumed"}),
        (("--ram", 16, "--drive-speed", 3), "cpu", {"ram": "assumed", "drive": "given"}),
        (
            ("--mac", "--total-ram", 16, "--ram-speed", 99),
            "metal",
            {"ram": "given", "drive": "assumed"},
        ),
        (("--total-ram", 16, "--total-vram", 8), "cuda", {"vram": "assumed", "drive": "assumed"}),
        (
            ("--total-ram", 16, "--total-vram", 8, "--backend", "vulkan"),
            "vulkan",
            {"vram": "assumed", "drive": "assumed"},
        ),
        (
            ("--total-ram", 16, "--backend", "vulkan"),
            "vulkan",
            {"ram": "assumed", "drive": "assumed"},
        ),
    ],
)
def test_nothing_of_this_machine_counts(tiny_k3, monkeypatch, machine, backend, origins):
    forbid(monkeypatch, "start_on_best_backend", "memory_bandwidth", "drive_speed")
    report = as_json("plan", tiny_k3, *STREAMING, *machine)
    assert (report["backend"], report["origins"]) == (backend, origins)
    for name in "available_memory", "total_memory", "resident_memory", "default_threads":
        monkeypatch.setattr(f"colibri_py.memory.budget.{name}", lambda: 1)
    monkeypatch.setattr("colibri_py.memory.budget.pending_claims", lambda: {1: 10**12})
    assert as_json("plan", tiny_k3, *STREAMING, *machine) == report


def test_a_given_speed_is_not_measured_here(tiny_k3, monkeypatch, brief_measuring):
    forbid(monkeypatch, "drive_speed")
    report = as_json("plan", tiny_k3, *STREAMING, "--backend", "cpu", "--drive-speed", 2)
    assert report["machine"] is None
    assert report["origins"] == {"ram": "measured", "drive": "given"}


def test_drives_add_up_and_the_slowest_part_is_named(tiny_k3):
    def plan(*speeds):
        return "plan", tiny_k3, *STREAMING, "--total-ram", 16, *speeds

    one = as_json(*plan("--drive-speed", 0.01))
    two = as_json(*plan("--drive-speed", 0.01, "--drive-speed", 0.01))
    seconds = one["estimate"]["disk_bytes_per_token"] / 1e7
    assert one["estimate"]["tok_s"] == pytest.approx(1 / seconds, rel=0.01)
    assert one["bottleneck"] == "drive"
    assert one["upgrades"] == [{"twice": "drive_speed", "tok_s": two["estimate"]["tok_s"]}]

    text = succeed(*plan("--drive-speed", 100, "--ram-speed", 0.01)).stdout
    assert "reading weights from RAM" in text
    assert "twice the RAM speed" in text
    assert "twice the drive speed" not in text


@pytest.mark.slow
def test_more_memory_is_planned_anew(golden):
    def plan(ram):
        return as_json("plan", golden / "kimi-k3-real", "--bits", 4, "--mac", "--total-ram", ram)

    small, large = plan(64), plan(128)
    assert small["machine"] == {"kind": "mac", "ram": 48, "vram": None}
    promised = {upgrade["twice"]: upgrade["tok_s"] for upgrade in small["upgrades"]}
    assert promised["ram"] == pytest.approx(large["estimate"]["tok_s"], rel=0.02)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        (("--mac",), "--total-ram"),
        (("--total-ram", "nan"), "--total-ram"),
        (("--drive-speed", 0), "--drive-speed"),
        (("--total-ram", 8, "--ram", 9), "more than --total-ram"),
        (("--total-ram", 8, "--bus-speed", 9), "--total-vram"),
        (("--total-ram", 8, "--mac", "--total-vram", 8), "shares its memory"),
        (("--total-ram", 0.1), "that machine leaves it 0.0 MB"),
    ],
)
def test_a_machine_that_cannot_be_is_refused(tiny_k3, machine, cause):
    assert_fails(colibri("plan", tiny_k3, *machine), cause)
