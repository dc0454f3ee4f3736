import subprocess
import sys
from dataclasses import astuple
from types import SimpleNamespace

from colibri_py.tools.benchmark import Lengths, measurements
from tests.generate.scripted import ENGINE_STOP, ScriptedEngine


def test_every_run_has_new_ids_and_never_stops_early():
    engine, twin = ScriptedEngine([ENGINE_STOP] * 4), ScriptedEngine([ENGINE_STOP] * 4)
    runs = measurements(engine, Lengths(prompt=8, decode=3))
    next(runs)
    next(runs)
    next(measurements(twin, Lengths(prompt=8, decode=3)))
    assert [len(ids) for ids in engine.calls] == [8, 1, 1, 1] * 2
    assert twin.calls == engine.calls[:4]
    assert engine.calls[0] != engine.calls[4]
    assert engine.calls[1:4] != engine.calls[5:]


def test_the_depth_is_filled_for_every_run_but_the_warm_up():
    engine = ScriptedEngine([5] * 6)
    runs = measurements(engine, Lengths(prompt=8, decode=2, depth=30))
    for _ in range(3):
        assert next(runs).disk_bytes_per_token == 1000
    assert [len(ids) for ids in engine.calls] == [8, 1, 1] + [22, 8, 8, 1, 1] * 2


def test_without_a_recurrent_state_the_depth_is_filled_once():
    engine = ScriptedEngine([5] * 9)
    engine.can_rewind = True
    runs = measurements(engine, Lengths(prompt=8, decode=2, depth=30))
    for _ in range(3):
        next(runs)
    assert [batch.spans[0].start for batch in engine.batches[3:]] == [0, 22] + [30, 38, 39] * 2


def test_the_figures_keep_prefill_and_decode_apart(monkeypatch):
    monkeypatch.setattr("colibri_py.tools.benchmark.perf_counter", iter([0, 2, 2, 2.5]).__next__)
    run = next(measurements(ScriptedEngine([5] * 4), Lengths(prompt=8, decode=3)))
    assert astuple(run) == (2, 4, 6, 0.75, 0, 0, 1000, *[None] * 11)


class ScriptedGpu(ScriptedEngine):
    backend = SimpleNamespace(is_gpu=True)

    def counters(self):
        each_call = {
            "command_buffers": 93,
            "waits": 1,
            "kernel_launches": 2000,
            "bytes_to_device": 8,
            "bytes_from_device": 512,
            "gpu_busy_ns": 10**8,
        }
        return super().counters() | {name: len(self.calls) * n for name, n in each_call.items()}


def test_a_gpu_is_measured_for_each_decode_token(monkeypatch):
    monkeypatch.setattr("colibri_py.tools.benchmark.perf_counter", iter([0, 2, 2, 2.5]).__next__)
    run = next(measurements(ScriptedGpu([5] * 4), Lengths(prompt=8, decode=3)))
    assert astuple(run)[7:13] == (93, 1, 2000, 8, 512, 0.6)


def test_peak_memory_is_not_that_of_the_parent():
    ballast = b"x" * 300_000_000
    child_bytes = 50_000_000
    program = (
        "from colibri_py.tools.benchmark import peak_rss_bytes\n"
        f"b'x' * int('{child_bytes}')\n"
        "print(peak_rss_bytes())"
    )
    peak = int(subprocess.check_output([sys.executable, "-c", program]))
    assert child_bytes < peak < len(ballast)
