import os
import tempfile
from types import SimpleNamespace

import pytest

from colibri_py.memory.budget import Budget
from colibri_py.memory.host_tier import HostTier
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.tools.forecast import bandwidth
from colibri_py.tools.forecast.estimate import Bandwidths, TokenWork, estimate, expected_hit_rate
from colibri_py.tools.forecast.sizes import prepared_bytes, token_work
from tests.support.building import from_config, from_files

WORK = TokenWork(
    serial_bytes=200,
    shared_bytes=100,
    routed_bytes=400,
    routed_experts=92 * 16,
    all_experts=92 * 896,
)


ONE_TOKEN = 92 * 16  # slots, which hit 33% of the time


@pytest.mark.parametrize(
    ("slots", "streamed", "seconds", "bound"),
    [
        (ONE_TOKEN, 0, 2 + 26.8, "disk"),
        (ONE_TOKEN, 50, 2 + 31.8, "disk"),
        (None, 0, 2 + 5, "memory"),
    ],
)
def test_reads_overlap_only_the_experts_compute(slots, streamed, seconds, bound):
    plan = SimpleNamespace(cache_slots=slots, disk_trunk_bytes=streamed, host=HostTier())
    speed = estimate(plan, WORK, Bandwidths(memory=100, drive=10))
    assert (speed.tok_s, speed.bound) == (pytest.approx(1 / seconds), bound)


def test_behind_a_card_layers_take_the_bus_and_experts_the_faster_way():
    host = HostTier(trunk_bytes=100, cache_slots=None)
    plan = SimpleNamespace(cache_slots=ONE_TOKEN, disk_trunk_bytes=0, host=host)
    speed = estimate(plan, WORK, Bandwidths(memory=100, drive=1, bus=10, host_memory=20))
    assert (speed.tok_s, speed.bound) == (pytest.approx(1 / (2 + 10 + 13.4)), "bus")
    assert (speed.disk_bytes_per_token, speed.host_bytes_per_token) == (0, 100 + 268)


@pytest.mark.parametrize(
    ("slots_a_layer", "rate"), [(8, 0.165), (48, 0.537), (72, 0.601), (896, 1), (None, 1)]
)
def test_the_hit_rate_follows_the_curve(slots_a_layer, rate):
    assert expected_hit_rate(slots_a_layer and 92 * slots_a_layer, WORK) == pytest.approx(rate)


@pytest.mark.parametrize("model", ["tiny_k3", "tiny_granite"])
@pytest.mark.parametrize("bits", [4, 16])
def test_the_config_alone_gives_the_plan_of_the_files(model, bits, request):
    folder = request.getfixturevalue(model)
    settings, files, (implied, config) = (
        Settings(bits=bits),
        from_files(folder),
        from_config(folder),
    )
    plan = make_plan(*files, settings, Budget(10**9))
    assert make_plan(implied, config, settings, Budget(10**9)) == plan
    assert token_work(implied, config, plan) == token_work(*files, plan)
    assert (prepared_bytes(implied.manifest, config, bits) > 0) == (bits == 4)


def test_the_real_config_gives_the_published_sizes(golden):
    model, source = from_config(golden / "kimi-k3-real")
    plan = make_plan(model, source, Settings(bits=16, chunk=1), Budget(200 * 10**9))
    work = token_work(model, source, plan)
    assert work.routed_bytes == 92 * 16 * 17_547_264
    assert work.shared_bytes == 2 * 12_155_092_992
    assert round(source.release_bytes(model.manifest) / 1e9) == 1560


def test_a_drive_is_timed_on_solid_files_and_outside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(bandwidth, "_MEASURE_S", 0.01)
    monkeypatch.setattr(bandwidth, "_READ_BYTES", 1 << 16)
    monkeypatch.setattr(bandwidth, "_SAMPLE_BYTES", 1 << 20)
    folder = tmp_path.resolve() / "model"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    sparse, solid = folder / "sparse", folder / "solid"
    sparse.touch()
    os.truncate(sparse, 1 << 30)
    solid.write_bytes(os.urandom(1 << 20))

    speed = bandwidth.drive_speed(folder, [sparse], None)
    assert speed.measured_on == f"a scratch file in {folder.parent}"
    assert list(folder.parent.iterdir()) == [folder]
    assert bandwidth.drive_speed(folder, [sparse, solid], None).measured_on == "the model's shards"
