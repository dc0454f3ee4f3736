"""A hook sees a pass's tensors, and may replace them."""

import numpy as np

from colibri_py.runtime.hook import Hook
from colibri_py.weights.sources.shards import Checkpoint
from tests.engine.running import assert_same_bits, load, prompt, trace


class GivenEmbeddings(Hook):
    def __init__(self, rows):
        self._rows = rows

    def tensor(self, g, name, tensor):
        if name == "embedding":
            backend, position = g.backend, g.first_position()
            g.pause(lambda x: backend.write(x, self._rows[position() :][: x.rows]), tensor)
        return tensor


def test_a_hook_replaces_a_tensor_until_it_is_taken_off(folder):
    ids, engine = prompt(7), load(folder, chunk=3)
    expected = engine.forward(ids, all_logits=True)
    engine.record_with(GivenEmbeddings(Checkpoint(folder).floats("model.embed_tokens.weight")[ids]))
    engine.reset()
    assert_same_bits(engine.forward([0] * 7, all_logits=True), expected)
    engine.record_with(None)
    engine.reset()
    assert not np.array_equal(engine.forward([0] * 7, all_logits=True), expected)


def test_a_hook_sees_every_chunk_and_changes_nothing(folder):
    ids = prompt(7)
    whole, in_chunks = trace(load(folder), ids), trace(load(folder, chunk=3), ids)
    assert_same_bits(whole["logits"], load(folder).forward(ids, all_logits=True))
    assert "layer.1.expert_ids" in whole
    for name, values in whole.items():
        assert_same_bits(in_chunks[name], values)
