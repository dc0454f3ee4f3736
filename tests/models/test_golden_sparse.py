"""GLM and Kimi K3.1 against values from transformers, and from a float64 implementation."""

import json
import shutil

import numpy as np
import pytest

from colibri_py.runtime.graph import Graph
from tests.engine import running
from tests.engine.running import assert_golden_prompt, greedy, load
from tests.reference.weights import read_safetensors

GLM_BOUND = 1e-3  # on each logit, as the golden data's README asks
GLM_FOLDERS = ["glm-tiny", "glm-tiny/fp8", "glm-tiny-container", "glm-tiny-container/e8"]
each_cache = pytest.mark.parametrize("expert_cache", [None, 0], ids=["resident", "streamed"])


def prompts_of(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))["prompts"]


def assert_every_position(engine, folder):
    expected, _ = read_safetensors(folder / "expected.tensors")
    for number, case in enumerate(prompts_of(folder)):
        engine.reset()
        ids = (case["ids"] + case["greedy"][:-1])[: engine.context]
        logits, right = engine.forward(ids, all_logits=True), expected[f"p{number}.logits"]
        np.testing.assert_allclose(logits, right[: len(ids)], rtol=0, atol=GLM_BOUND)


@each_cache
@pytest.mark.parametrize("name", GLM_FOLDERS)
def test_glm(golden, name, expert_cache, caplog):
    folder = golden / name
    engine = load(folder, expert_cache=expert_cache)
    for case in prompts_of(folder):
        engine.reset()
        tokens, logits = greedy(engine, case["ids"], len(case["greedy"]))
        assert tokens == case["greedy"]
        np.testing.assert_allclose(logits[0], case["last_logits"], rtol=0, atol=GLM_BOUND)
    if "/" not in name:
        assert_every_position(engine, folder)
    assert engine.counters()["sparse_attention"] > 0
    assert not caplog.messages


def test_a_container_without_its_indexer_is_right_as_far_as_it_goes(golden, tmp_path):
    source = golden / "glm-tiny-container"
    folder = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("out-idx-*"))
    engine = load(folder, ctx=None)
    assert engine.context == json.loads((source / "config.json").read_text())["index_topk"]
    assert_every_position(engine, source)


@pytest.fixture(scope="module")
def k31(golden):
    folder = golden / "kimi-k3.1-tiny"
    with np.load(folder / "expected.npz") as arrays:
        return folder, {case["name"]: case for case in prompts_of(folder)}, dict(arrays)


@each_cache
@pytest.mark.parametrize("name", ["one", "short", "long"])
def test_k31(k31, name, expert_cache):
    folder, prompts, expected = k31
    assert_golden_prompt(load(folder, expert_cache=expert_cache), prompts[name], expected)


def test_k31_selects_the_expected_positions(k31, monkeypatch):
    folder, prompts, expected = k31
    select = Graph.index_select

    def tapped(g, *arguments, out):
        select(g, *arguments, out=out)
        g.tap("position_ids", out)

    monkeypatch.setattr(Graph, "index_select", tapped)
    trace = running.trace(load(folder), prompts["long"]["ids"] + prompts["long"]["greedy_ids"][:-1])
    for layer in 3, 7, 8:
        rows = zip(
            trace[f"layer.{layer}.position_ids"],
            expected[f"long.layer.{layer}.selected"],
            strict=True,
        )
        for chosen, mask in rows:
            assert chosen[chosen >= 0].tolist() == np.flatnonzero(mask).tolist()
