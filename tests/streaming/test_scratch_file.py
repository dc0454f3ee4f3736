"""A synthetic model that streams its experts, routed by the trace."""

import shutil
from dataclasses import replace

import pytest

from colibri_py.errors import InputError
from colibri_py.tools.routing_trace import RouteByTrace, RoutingTrace
from colibri_py.tools.synthetic_k3 import kimi_k3_miniature
from colibri_py.weights.sources.synthetic import scratch_file
from colibri_py.weights.sources.synthetic.scratch_file import with_expert_file
from tests.engine import running
from tests.engine.running import assert_same_bits, load, prefill_then_decode

SHALLOW = replace(kimi_k3_miniature(), layers=4)
IDS = list(range(9))


def test_streamed_experts_are_the_resident_ones_and_the_file_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch_file, "_MOST_BYTES", 50_000)
    with with_expert_file(SHALLOW, tmp_path) as model:
        status = model.expert_file.stat()
        assert 0 < status.st_size <= min(50_000, status.st_blocks * 512)  # bounded, without holes
        engine = load(model, expert_cache=0)
        assert_same_bits(prefill_then_decode(engine, IDS), prefill_then_decode(load(model), IDS))
        assert engine.counters()["disk_bytes"] > 0
        assert 0.1 < running.trace(engine, IDS)["layer.1.mlp"].std() < 10
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_refused_before_writing(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="has only 0 MB free"), with_expert_file(SHALLOW, tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (taken := tmp_path / "taken").touch()
    with pytest.raises(InputError, match="taken"), with_expert_file(SHALLOW, taken):
        pass


def test_the_trace_decides_which_experts_are_read(tmp_path):
    with with_expert_file(SHALLOW, tmp_path) as model:
        engine = load(model, expert_cache=0)
        trace = RoutingTrace(8, 2)
        trace.route = lambda layer: [layer, 7]
        engine.record_with(RouteByTrace(trace))
        engine.forward(IDS)
        assert engine.counters()["disk_reads"] == 3 * 2
