"""Holds a checkpoint's exact logits to those of transformers in float64."""

import numpy as np
import pytest

from tests.engine.running import load, prefill_then_decode, prompt

IDS = prompt(140)  # Decoding crosses into a second page.


def distance(logits, expected):
    return (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def their_logits(folder, dtype, auto_class="AutoModelForCausalLM"):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers", minversion="5.27")
    torch.set_num_threads(1)  # which is faster for so small a model
    model, report = getattr(transformers, auto_class).from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    with torch.no_grad():
        return np.asarray(model(torch.tensor([IDS])).logits[0])


def assert_near_float64(folder, theirs=their_logits):
    """As near as their own float32 is, within a factor of three. Returns their logits and that."""
    expected = theirs(folder, "float64")
    bound = max(3 * distance(theirs(folder, "float32"), expected), 2e-5)
    ours = prefill_then_decode(load(folder), IDS, decoded=24)
    assert distance(ours, expected) <= bound
    assert (ours.argmax(axis=1) == expected.argmax(axis=1)).all()
    return expected, bound


def assert_moves_logits(folder, expected, bound):
    """`folder` has the checkpoint without some feature."""
    assert distance(load(folder).forward(IDS, all_logits=True), expected) > 100 * bound
