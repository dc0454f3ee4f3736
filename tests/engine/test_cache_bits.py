"""`cache_bits=8`, from the option to the state files."""

import numpy as np
import pytest

import colibri_py
from colibri_py._native import PageType
from colibri_py.errors import InputError
from colibri_py.runtime.handles import Cache
from colibri_py.runtime.state_layout import StateLayout
from tests.engine.running import prompt
from tests.engine.test_half_pages import WARNING, large_keys, layout  # noqa: F401
from tests.support.tiny_families import write_glm

GREEDY = {"temperature": 0, "max_tokens": 3}


def load(folder, **settings):
    return colibri_py.load(folder, backend="cpu", bits=32, **settings)


def test_a_number_takes_a_byte_and_a_group_a_half():
    assert StateLayout([Cache(2, 72)], [], bits=8).page_bytes == 2 * 128 * (72 + 3 * 2)


def test_logits_move_a_little(tiny_granite):
    default, narrow = load(tiny_granite), load(tiny_granite, cache_bits=8)
    assert (layout(default).bits, layout(narrow).bits) == (16, 8)
    assert narrow._engine.plan.state_bytes < 0.54 * default._engine.plan.state_bytes
    expected, actual = default.logits(prompt(140)), narrow.logits(prompt(140))
    # A number is off by at most 1/254 of its group's largest. A few rows may change experts.
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert 0 < np.median(errors) < 4 / 254


def test_an_indexers_keys_stay_halves(tmp_path):
    model = load(write_glm(tmp_path / "glm"), cache_bits=8)
    assert np.isfinite(model.logits(prompt(40))).all()
    state = layout(model)
    assert set(map(state.type_of, state.caches)) == {PageType.INT8, PageType.HALF}


def test_exact_arithmetic_contradicts_it(tiny_granite):
    with pytest.raises(InputError, match=r"exact .* cache_bits cannot be 8"):
        load(tiny_granite, cache_bits=8, exact=True)


@pytest.mark.parametrize("length", [20, 150])
def test_state_files_serve_only_the_same_cache_bits(tiny_granite, tmp_path, caplog, length):
    def ask(cache_bits):
        with load(tiny_granite, cache_bits=cache_bits, state_dir=tmp_path) as model:
            reply = model.generate(prompt(length), **GREEDY)
            return reply.ids, reply.stats.cached_tokens

    (wide, _), (narrow, cached) = ask(16), ask(8)
    assert cached == 0
    assert (ask(8), ask(None)) == ((narrow, length - 1), (wide, length - 1))
    assert "skipping snapshots of other weights or settings" in caplog.text


@pytest.mark.parametrize("length", [20, 128])
def test_an_overflow_widens_the_pages(large_keys, tiny_granite, tmp_path, caplog, length):  # noqa: F811
    expected = load(tiny_granite, exact=True).generate(prompt(length), **GREEDY).ids
    for _ in range(2):  # The second start finds float32 in the files, and leaves it alone.
        with load(large_keys, cache_bits=8, state_dir=tmp_path) as model:
            reply = model.generate(prompt(length), **GREEDY)
            assert (reply.ids, reply.stats.cached_tokens, layout(model).bits) == (expected, 0, 32)
    assert caplog.messages.count(WARNING) == 2
