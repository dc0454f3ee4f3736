"""Replacing an engine's inputs, and watching its tensors."""

import numpy as np
import pytest

from colibri_py.errors import InputError
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import assert_same_bits, load, prompt


def test_given_embeddings_stand_for_the_ids(folder):
    ids, engine = prompt(7), load(folder, chunk=3)
    rows = Checkpoint(folder).floats("model.embed_tokens.weight")[ids]
    expected = engine.forward(ids, all_logits=True)
    engine.reset()
    assert_same_bits(engine.forward([0] * 7, embeddings=rows, all_logits=True), expected)

    engine.reset()
    engine.inputs = lambda position, count: rows[position : position + count]
    engine.forward([0] * 6)
    assert_same_bits(engine.trace([0])["logits"], expected[-1:])
    with pytest.raises(InputError, match="embeddings must have shape"):
        engine.forward([0])


def test_an_observer_sees_every_chunk_and_changes_nothing(folder):
    ids, seen = prompt(7), {}
    expected = load(folder).trace(ids)
    engine = load(folder, chunk=3)
    engine.observer = seen.__setitem__
    assert_same_bits(engine.forward(ids), expected["logits"][-1:])
    assert list(seen) == [0, 3, 6]
    for name, values in expected.items():
        assert_same_bits(np.concatenate([trace[name] for trace in seen.values()]), values)


def test_kda_is_seen_as_it_was_before_the_step(tiny_k3):
    engine, seen = load(tiny_k3), {}
    engine.observer = seen.__setitem__
    engine.forward([1])
    engine.forward([2])
    assert not seen[0]["layer.0.kda.state"].any()
    assert seen[1]["layer.0.kda.state"].any()
    assert_same_bits(seen[1]["layer.0.kda.window"][-1:], seen[0]["layer.0.kda.qkv"])


def test_tracing_single_rows_records_one_pass(tiny_k3, monkeypatch):
    engine, expected = load(tiny_k3), load(tiny_k3).forward([1, 2])
    engine.trace([1])
    monkeypatch.delattr("colibri_py.engine.runner.ForwardPass")
    assert_same_bits(engine.trace([2])["logits"], expected)
