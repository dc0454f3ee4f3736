"""Any number of machines gives the bits of one."""

import numpy as np
import pytest

import colibri_py
from colibri_py.cluster.messages import MOST_CHOICES
from colibri_py.cluster.notice import running_cluster
from colibri_py.generate.drafting import gate
from colibri_py.generate.drafting.gate import Offer
from colibri_py.models.families import FAMILIES
from colibri_py.options import Settings
from tests.cluster.machines import cluster_in
from tests.engine.running import assert_same_bits, load_engine, prefill_then_decode, prompt
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import ALL_WRITERS

pytestmark = pytest.mark.slow

DENSE = {"granite", "llama", "qwen3", "qwen3_5"}
WITH_EXPERTS = [name for name in FAMILIES if name not in DENSE and not name.endswith("_text")]
SMALL_CACHE = "--expert-cache", 0.0001


def logits(folder, ids, backend="cpu"):
    settings = Settings(backend=backend, bits=4, exact=True, threads=1, ctx=512)
    cluster = running_cluster(folder, None)
    engine = load_engine(folder, settings, cluster=cluster)
    result = prefill_then_decode(engine, ids, decoded=12)
    counters = cluster.counters() if cluster else {}
    return result, [count for name, count in counters.items() if name.startswith("calls to")]


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_one_two_and_three_workers(family, tmp_path):
    folder = ALL_WRITERS[family](tmp_path / "model")
    alone, calls = logits(folder, prompt(60))
    assert calls == []
    with cluster_in(tmp_path) as cluster:
        for workers, add in enumerate([cluster.start, cluster.join, cluster.join], 1):
            add(folder, *SMALL_CACHE)
            together, calls = logits(folder, prompt(60))
            assert_same_bits(together, alone)
            assert len(calls) >= min(workers, 2)  # A busy core can make one look too slow.


def test_a_long_prompt_goes_in_pieces(tiny_k3, tmp_path):
    ids = prompt(500)
    alone, _ = logits(tiny_k3, ids)
    with cluster_in(tmp_path) as cluster:
        cluster.start(tiny_k3, *SMALL_CACHE)
        _, (few,) = logits(tiny_k3, prompt(20))
        together, (many,) = logits(tiny_k3, ids)
    assert_same_bits(together, alone)
    assert many > few, f"no layer had more than {MOST_CHOICES} choices"


def test_drafts_and_crowds(tiny_k3, tmp_path, monkeypatch):
    # Drafts are made free, or else the clock would decide whether any is tried.
    monkeypatch.setattr(gate.Gate, "_pass_cost", lambda *known: lambda *asked: 1.0)
    monkeypatch.setattr(gate, "Offer", lambda *offer: Offer(*offer[:2], lambda length: 0.0))
    options = {"backend": "cpu", "exact": True, "threads": 1, "ctx": 512}
    prompts = [prompt(length) * 3 for length in (9, 14, 20)]
    with colibri_py.load(tiny_k3, no_draft=True, **options) as model:
        alone = [model.generate(ids, max_tokens=30, temperature=0).ids for ids in prompts]
    with cluster_in(tmp_path) as cluster:
        cluster.start(tiny_k3, *SMALL_CACHE)
        cluster.join(tiny_k3, *SMALL_CACHE)
        with colibri_py.load(tiny_k3, draft=tiny_k3, **options) as model:
            first = model.generate(prompts[0], max_tokens=30, temperature=0)
            streams = [model.stream(ids, max_tokens=30, temperature=0) for ids in prompts]
            for stream in streams:
                list(stream)
    assert first.ids == alone[0]
    assert first.stats.accepted_tokens > 0
    assert first.stats.expert_misses > 0
    assert [stream.ids for stream in streams] == alone


@pytest.mark.parametrize("gpu", [pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES])
def test_the_trunk_and_a_worker_on_a_gpu(gpu, tiny_k3, tmp_path):
    alone, _ = logits(tiny_k3, prompt(20))
    with cluster_in(tmp_path) as cluster:
        cluster.start(tiny_k3, *SMALL_CACHE, backend=gpu)
        together, calls = logits(tiny_k3, prompt(20), backend=gpu)
    assert np.sum(calls) > 0
    assert_same_bits(together, alone)
