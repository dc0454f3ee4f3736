"""Long use leaves no memory, threads or descriptors behind."""

import ctypes
import gc
import statistics
import time
from itertools import pairwise

import numpy as np
import psutil
import pytest

from tests.faults.asking import PROMPT, load
from tests.support.tiny_models import write_k3

pytestmark = pytest.mark.slow
held_and_streamed = pytest.mark.parametrize("expert_cache", [None, 0])

# The allocators' slack: 100 bytes a token, or 10 kB a load, would exceed it.
SLACK_BYTES = 2_000_000
STRETCHES = 5


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("small"), layers=2, num_experts_per_token=2)


def usage():
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # glibc keeps megabytes of freed pages, more or fewer from one moment to the next
    time.sleep(0.1)  # the kernel may list a joined thread for a moment longer
    process = psutil.Process()
    return process.memory_info().rss, process.num_threads(), process.num_fds()


def assert_leaks_nothing(work, times):
    """A steady leak shows in every stretch, and memory that is taken once in only one."""

    def usage_after(repeats):
        for _ in range(repeats):
            work()
        return usage()

    warm = usage_after(times // 10)
    later = [usage_after(times // STRETCHES) for _ in range(STRETCHES)]
    memory, threads, descriptors = zip(warm, *later, strict=True)
    growth = statistics.median(after - before for before, after in pairwise(memory))
    assert growth * STRETCHES < SLACK_BYTES, "memory leaks"
    assert threads[-1] <= threads[0] and descriptors[-1] <= descriptors[0]


def test_a_planted_leak_is_found():
    kept = []
    with pytest.raises(AssertionError, match="memory leaks"):
        assert_leaks_nothing(lambda: kept.append(b"x" * 20_000), 200)


@held_and_streamed
def test_20_000_tokens(folder, expert_cache):
    rng = np.random.default_rng(0)
    # Without snapshots, which are meant to fill the room that they are given.
    with load(folder, exact=False, ctx=128, expert_cache=expert_cache, reuse=False) as model:

        def generate_100():
            left = 100
            while left:
                left -= len(model.generate(rng.integers(300, size=5), max_tokens=left).ids)

        assert_leaks_nothing(generate_100, 200)


@held_and_streamed
def test_200_loads(folder, expert_cache):
    def use_once():
        with load(folder, bits=8, threads=2, expert_cache=expert_cache) as model:
            model.generate(PROMPT, max_tokens=2)

    assert_leaks_nothing(use_once, 200)
