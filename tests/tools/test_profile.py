from contextlib import closing

import numpy as np
import pytest

from colibri_py.options import Settings
from colibri_py.tools.benchmark import Lengths
from colibri_py.tools.profiling.limits import Limits
from colibri_py.tools.profiling.profile import time_operations, totals
from colibri_py.tools.profiling.timing import Timer, Timing
from colibri_py.tools.profiling.work import Work
from colibri_py.weights.config import Config
from tests.engine.running import load_engine
from tests.support.backends import STARTED_GPUS


@pytest.mark.parametrize("backend", ["cpu", *STARTED_GPUS])
@pytest.mark.parametrize("expert_cache", [None, 0])
def test_timing_changes_no_logit(tiny_k3, backend, expert_cache):
    settings = Settings(backend=backend, exact=True, expert_cache=expert_cache)
    with closing(load_engine(tiny_k3, settings)) as engine:
        expected = [engine.forward(ids) for ids in ([1, 2], [3])]
        engine.reset()
        engine.record_with(timer := Timer(engine.backend))
        np.testing.assert_array_equal([engine.forward(ids) for ids in ([1, 2], [3])], expected)
    timings = timer.timings
    labels = {timing.label for timing in timings}
    assert labels >= {"kda_step", "attention"}
    assert ("streaming" in labels) == (expert_cache == 0)
    assert sum(timing.seconds for timing in timings) > 0


def test_the_work_follows_from_the_config(tiny_granite):
    with closing(load_engine(tiny_granite, Settings(backend="cpu", bits=32))) as engine:
        timings = time_operations(engine, Lengths(prompt=3, decode=1, depth=10))
    size = Config.read(tiny_granite).values.get
    width = size("hidden_size")
    routed_weights = size("num_experts_per_tok") * 3 * width * size("intermediate_size")

    def first(phase, name):
        return next(timing.work for timing in phase if timing.label.startswith(name))

    assert first(timings.prefill, "attention").multiply_adds == (11 + 12 + 13) * 2 * width
    assert first(timings.decode, "attention").multiply_adds == 14 * 2 * width
    assert first(timings.prefill, "moe_block_begin").multiply_adds == 3 * routed_weights
    rows_bytes = 4 * (width + size("num_experts_per_tok") * (1 + width))
    assert first(timings.decode, "moe_block_begin").bytes == 4 * routed_weights + rows_bytes
    head = first(timings.decode, f"matmul F32 {size('vocab_size')}x{width}")
    assert head.multiply_adds == size("vocab_size") * width


def test_the_share_is_of_the_limit_that_binds():
    timings = [Timing("read", 1, Work(5, 20)), Timing("multiply", 2, Work(1, 150))] * 2
    multiply, read = totals(timings, Limits(bytes_s=10, multiply_adds_s=100), steps=2)
    assert (multiply.bound, multiply.share_of_limit, multiply.seconds) == ("arithmetic", 0.75, 2)
    assert (read.bound, read.share_of_limit, read.calls) == ("memory", 0.5, 1)
