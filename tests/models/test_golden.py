"""Kimi K3 against values from its makers' own code."""

import json

import numpy as np
import pytest

from tests.engine import running
from tests.engine.running import (
    assert_golden_prompt,
    assert_traces_agree,
    load,
)


@pytest.fixture(scope="module")
def folder(golden):
    return golden / "kimi-k3-tiny"


@pytest.fixture(scope="module")
def prompts(folder):
    cases = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["prompts"]
    return {case["name"]: case for case in cases}


@pytest.fixture(scope="module")
def expected(folder):
    with np.load(folder / "expected.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize("expert_cache", [None, 0], ids=["resident", "streamed"])
@pytest.mark.parametrize("name", ["one", "short", "long"])
def test_logits_and_greedy_tokens(folder, prompts, expected, name, expert_cache):
    assert_golden_prompt(load(folder, expert_cache=expert_cache), prompts[name], expected)


def test_every_layer_and_its_routing(folder, prompts, expected):
    tensors = {
        name.removeprefix("short."): values
        for name, values in expected.items()
        if name.startswith("short.") and name != "short.greedy_logits"
    }
    assert_traces_agree(running.trace(load(folder), prompts["short"]["ids"]), tensors)
