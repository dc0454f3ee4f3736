import os
import tempfile
from types import SimpleNamespace

import pytest

from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.shards import Checkpoint
from colibri_py.checkpoint.store import FileStore
from colibri_py.engine.needs import needed_weights
from colibri_py.engine.plan import make_plan
from colibri_py.forecast import bandwidth
from colibri_py.forecast.estimate import TokenWork, estimate, expected_hit_rate
from colibri_py.forecast.sizes import prepared_bytes, token_work
from colibri_py.settings import Settings

WORK = TokenWork(
    serial_bytes=200,
    shared_bytes=100,
    routed_bytes=400,
    routed_experts=92 * 16,
    all_experts=92 * 896,
)


@pytest.mark.parametrize(
    ("hit_rate", "streamed", "seconds", "bound"),
    [(0.25, 0, 2 + 30, "disk"), (0.25, 50, 2 + 35, "disk"), (0.9, 0, 2 + 5, "memory")],
)
def test_reads_overlap_only_the_experts_compute(hit_rate, streamed, seconds, bound):
    plan = SimpleNamespace(streamed_trunk_bytes=streamed)
    speed = estimate(plan, WORK, hit_rate, memory_bytes_s=100, drive_bytes_s=10)
    assert (speed.tok_s, speed.bound) == (1 / seconds, bound)


@pytest.mark.parametrize(
    ("slots_a_layer", "rate"), [(8, 0.165), (48, 0.537), (72, 0.601), (896, 1), (None, 1)]
)
def test_the_hit_rate_follows_the_curve(slots_a_layer, rate):
    plan = SimpleNamespace(cache_slots=slots_a_layer and 92 * slots_a_layer)
    assert expected_hit_rate(plan, WORK) == pytest.approx(rate)


@pytest.mark.parametrize("model", ["tiny_k3", "tiny_granite"])
@pytest.mark.parametrize("bits", [4, 16])
def test_the_config_alone_gives_the_plan_of_the_files(model, bits, request):
    folder = request.getfixturevalue(model)
    config, settings = Config.read(folder), Settings(bits=bits)
    files, asked = FileStore(Checkpoint(folder)), needed_weights(config, None)
    plan = make_plan(config, files, settings, 10**9)
    assert make_plan(config, asked, settings, 10**9) == plan
    assert token_work(config, asked, asked, plan) == token_work(config, asked, files, plan)
    assert (prepared_bytes(asked, asked, bits) > 0) == (bits == 4)


def test_the_real_config_gives_the_published_sizes(golden):
    config = Config.read(golden / "kimi-k3-real")
    asked = needed_weights(config, None)
    plan = make_plan(config, asked, Settings(bits=16, chunk=1), 200 * 10**9)
    work = token_work(config, asked, asked, plan)
    assert work.routed_bytes == 92 * 16 * 17_547_264
    assert work.shared_bytes == 2 * 12_155_092_992
    assert round(asked.stored_bytes() / 1e9) == 1560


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
