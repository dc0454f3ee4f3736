import gc
import shutil
import sys
import time

import psutil
import pytest

from colibri_py.errors import CheckpointError, InputError
from colibri_py.options import Settings
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import assert_same_bits, load, load_engine, prompt
from tests.support.tiny_models import write_granite


def test_reset_forgets_the_sequence(folder):
    engine = load(folder)
    expected = engine.forward(prompt(6))
    engine.forward(prompt(30))
    engine.reset()
    assert_same_bits(engine.forward(prompt(6)), expected)
    assert engine.position == 6


@pytest.mark.parametrize(
    ("ids", "message"),
    [([], "empty"), ([1, -1], "id -1"), ([512], "id 512"), ([1] * 7, "context of 8")],
)
def test_bad_ids_are_refused_and_the_sequence_is_kept(tiny_k3, ids, message):
    engine = load(tiny_k3, ctx=8)
    engine.forward([1, 2])
    with pytest.raises(InputError, match=message):
        engine.forward(ids)
    assert_same_bits(engine.forward([3]), load(tiny_k3).forward([1, 2, 3]))


@pytest.mark.parametrize("exact", [True, False])
def test_a_nan_in_the_weights_is_reported(folder, tmp_path, exact):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensor = Checkpoint(tmp_path).tensor("model.layers.1.input_layernorm.weight")
    with tensor.path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(b"\xc0\x7f")  # NaN in BF16
    with pytest.raises(CheckpointError, match=r"layers\.1\.input_layernorm.* not finite"):
        load(tmp_path, bits=8, exact=exact).forward(prompt(5))


def test_progress_rises_to_one(tiny_k3):
    loading, prefill = [], []
    engine = load_engine(tiny_k3, Settings("cpu", chunk=4, threads=1), loading.append)
    engine.forward(prompt(9), progress=prefill.append)
    for fractions in loading, prefill:
        assert fractions == sorted(fractions)
        assert fractions[-1] == pytest.approx(1)


@pytest.fixture
def no_garbage_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.skipif(sys.platform != "linux", reason="needs lasting thread ids")
@pytest.mark.usefixtures("no_garbage_collector")
@pytest.mark.parametrize("expert_cache", [None, 0])
def test_close_stops_the_threads(folder, expert_cache):
    before = thread_ids()
    engine = load(folder, threads=3, expert_cache=expert_cache)
    engine.forward(prompt(5))
    started = thread_ids() - before
    assert started

    engine.close()
    for _ in range(500):  # the kernel may list a joined thread for a moment longer
        if started & thread_ids():
            time.sleep(0.01)
    assert not started & thread_ids()


@pytest.mark.usefixtures("no_garbage_collector")
def test_close_frees_the_memory(tmp_path):
    engine = load(write_granite(tmp_path, intermediate_size=1024))
    engine.forward(prompt(5))
    loaded = psutil.Process().memory_info().rss
    engine.close()
    # Nearly all of what is held is experts; the rest may be small enough to stay in the heap.
    assert loaded - psutil.Process().memory_info().rss >= 0.9 * engine.held_bytes
