"""Fast arithmetic holds its caches in halves, unless a number is too large for them."""

import shutil

import numpy as np
import pytest

import colibri_py
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import prompt
from tests.support.backends import GPU_NAMES, needs_gpu

BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]
WARNING = "a number is beyond the half range, so the caches hold float32 from now on"


def layout(model):
    return model._engine.with_state(lambda room: room.store.layout)


@pytest.fixture(scope="module")
def large_keys(tiny_granite, tmp_path_factory):
    """The same function, with one layer's keys 2^20 times as large and its queries as small."""
    folder = shutil.copytree(tiny_granite, tmp_path_factory.mktemp("large") / "model")
    for name, factor in ("k_proj", 2.0**20), ("q_proj", 2.0**-20):
        tensor = Checkpoint(folder).tensor(f"model.layers.1.self_attn.{name}.weight")
        assert tensor.dtype == "BF16"
        stored = np.memmap(tensor.path, np.uint16, "r+", tensor.offset, tensor.shape)
        values = (stored.astype(np.uint32) << 16).view(np.float32) * np.float32(factor)
        stored[:] = values.view(np.uint32) >> 16
        stored.flush()
    return folder


def test_fast_pages_are_half_the_size_of_exact_ones(tiny_granite, caplog):
    fast, exact = (colibri_py.load(tiny_granite, exact=exact) for exact in (False, True))
    fast.generate(prompt(5), max_tokens=2)
    assert 2 * layout(fast).page_bytes == layout(exact).page_bytes
    assert not caplog.messages


def test_a_number_beyond_the_half_range_widens_the_pages(large_keys, tiny_granite, caplog):
    ids = prompt(20)
    expected = colibri_py.load(tiny_granite, backend="cpu", bits=32, exact=True).logits(ids)
    model = colibri_py.load(large_keys, backend="cpu", bits=32)
    np.testing.assert_allclose(model.logits(ids), expected, atol=1e-2 * np.abs(expected).max())
    assert layout(model).bits == 32
    assert caplog.messages == [WARNING]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reply_goes_on_with_the_wider_pages(large_keys, tiny_granite, backend, caplog):
    ids, options = prompt(40), {"temperature": 0, "max_tokens": 1}
    expected = colibri_py.load(tiny_granite, backend="cpu", bits=32).generate(ids, **options)
    model = colibri_py.load(large_keys, backend=backend, bits=32)
    assert model.generate(ids, **options).ids == expected.ids
    assert caplog.messages == [WARNING]


@pytest.mark.parametrize("length", [20, 128])
def test_a_state_file_with_such_a_number_is_not_rounded(large_keys, tmp_path, caplog, length):
    def ask():
        with colibri_py.load(large_keys, backend="cpu", bits=32, state_dir=tmp_path) as model:
            return model.generate(prompt(length), temperature=0, max_tokens=1)

    first, second = ask(), ask()
    assert (second.ids, second.stats.cached_tokens) == (first.ids, 0)
    assert "which holds a number beyond the half range" in caplog.text
