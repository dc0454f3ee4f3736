"""Experts that are read from disk as the routers ask for them."""

import itertools
import os
import shutil
import sys

import numpy as np
import pytest

from colibri_py.errors import CheckpointError
from colibri_py.streaming import cache, prefetch
from colibri_py.streaming import streamer as streaming
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine import running
from tests.engine.running import assert_same_bits, load, prompt
from tests.support.tiny_models import write_k3

EXPERT_BYTES = 3 * (32 * 64 // 2 + 32 * 64 // 32)  # three matrices, of codes and scales


def allows_unbuffered_reads(path):
    if sys.platform == "darwin":
        return True
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        return False
    return True


@pytest.mark.parametrize(("scattered", "reads"), [(False, 1), (True, 6)])
def test_a_chunk_reads_each_expert_once_even_with_one_slot(tmp_path, scattered, reads):
    folder, ids = write_k3(tmp_path, scatter_experts=scattered), prompt(300)
    trace = running.trace(load(folder), ids)
    routed = sum(len(np.unique(trace[name])) for name in trace if name.endswith("expert_ids"))
    engine = load(folder, expert_cache=0)
    engine.forward(ids)

    counters = engine.counters()
    assert counters["expert_misses"] == routed
    assert counters["disk_reads"] == routed * reads
    assert counters["disk_bytes"] == routed * EXPERT_BYTES


def test_reads_are_unbuffered(tiny_k3):
    if not allows_unbuffered_reads(tiny_k3 / "config.json"):
        pytest.skip("this file system has no unbuffered reads")
    engine = load(tiny_k3, expert_cache=0)
    engine.forward(prompt(9))
    assert engine.counters()["unbuffered_reads"] == engine.counters()["expert_misses"] > 0


def test_cached_experts_are_not_read_again(tiny_k3, monkeypatch):
    # There are two slots to spare, and five wrong guesses. One that is still being read cannot
    # give up its slot, and a needed expert would have to. So each guess is left time to land.
    settle = streaming.ExpertStreamer._settle_guesses

    def settle_once_landed(streamer, routed):
        while streamer._reading:
            streamer._collect(wait=True)
        return settle(streamer, routed)

    monkeypatch.setattr(streaming.ExpertStreamer, "_settle_guesses", settle_once_landed)
    engine = load(tiny_k3, expert_cache=0.00015)
    for _ in range(2):
        engine.reset()
        engine.forward([7])
    counters = engine.counters()
    assert counters["expert_hits"] == counters["expert_misses"] == 16
    wrong_guesses = counters["prefetches"] - counters["prefetch_hits"]
    assert counters["disk_reads"] == 16 + wrong_guesses > engine.plan.cache_slots


@pytest.mark.parametrize("expert_cache", [0, 0.0001])
def test_a_shard_cut_short_is_named_until_the_model_is_loaded_again(
    tiny_k3, tmp_path, expert_cache
):
    shutil.copytree(tiny_k3, tmp_path, dirs_exist_ok=True)
    engine, ids = load(tmp_path, expert_cache=expert_cache), prompt(20)
    name = "model.layers.2.block_sparse_moe.experts.3.w2.weight_packed"
    tensor = Checkpoint(tmp_path).tensor(name)

    os.truncate(tensor.path, tensor.offset)
    with pytest.raises(CheckpointError, match=tensor.path.name):
        engine.forward(ids)

    shutil.copyfile(tiny_k3 / tensor.path.name, tensor.path)
    engine.reset()
    with pytest.raises(CheckpointError, match=f"{tensor.path.name} has been changed"):
        engine.forward(ids)
    mended = load(tmp_path, expert_cache=expert_cache)
    assert_same_bits(mended.forward(ids), load(tiny_k3).forward(ids))


def interrupted(run, after_lines):
    """Whether Ctrl-C, arriving that many lines into the cache and the streamer, cut `run` short."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (cache.__file__, streaming.__file__):
            return None
        if event == "line" and next(lines) == after_lines:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("expert_cache", [0, 0.00003])
def test_after_an_interrupt_at_any_line_the_next_request_is_right(
    tmp_path, monkeypatch, expert_cache
):
    monkeypatch.setattr(prefetch.PrefetchPolicy, "score", lambda *_: None)  # so it never stops
    # Two layers have experts, so one guesses for the other.
    folder = write_k3(tmp_path, layers=3, num_experts_per_token=2)
    expected = load(folder).forward([7, 8])
    engine = load(folder, expert_cache=expert_cache)
    for after_lines in itertools.count():
        engine.reset()
        if not interrupted(lambda: engine.forward([7]), after_lines):
            break
        engine.reset()
        assert_same_bits(engine.forward([7, 8]), expected)
    assert after_lines > 50 and engine.counters()["prefetches"] > after_lines / 4
