"""One machine's worker, in this process."""

import asyncio

import numpy as np
import pytest

from colibri_py._native import ActivationKind
from colibri_py.cluster import node, owner
from colibri_py.cluster.credentials import make_credentials
from colibri_py.cluster.messages import Call, Holding
from colibri_py.engine.selection import trust
from colibri_py.errors import ComputeError
from colibri_py.memory.budget import Budget
from colibri_py.models.families import build
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.weights.sources.opening import open_source
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import assert_same_bits
from tests.support.backends import CARDS

HOLDING = Holding(bits=8, exact=True, trunk_spare=0)
SETTINGS = Settings(backend="cpu", threads=1)
SILU = ActivationKind.SILU.value, 0, 0


def opened(folder):
    source = open_source(folder, [])
    layers = build(source).manifest.experts
    held = [range(entry.count) for entry in layers]
    return owner.open_owner(layers, held, source, SETTINGS, HOLDING, beside_trunk=False), layers


def calls_for(layers, *, shares_with_cpu):
    """All experts for one row, and again for several."""
    random = np.random.default_rng(0)
    for rows in 1, 3:
        for layer, entry in enumerate(layers):
            x = random.normal(size=(rows, entry.parts(0).gate.cols)).astype(np.float32).tobytes()
            for experts in np.arange(entry.count).reshape(-1, 3).tolist():
                choices = [choice % rows for choice in range(3)], experts
                yield Call(layer, False, False, SILU, x, *choices, b"", [], shares_with_cpu)


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("shares_with_cpu", [False, True])
def test_ram_holds_what_a_small_card_cannot(tiny_k3, monkeypatch, shares_with_cpu, name):
    card = PretendCard() if name == "pretended" else gpu_backend(name, exact=True)
    on_cpu, layers = opened(tiny_k3)
    monkeypatch.setattr(owner, "_COPIES", 0)
    budget = Budget(own=on_cpu.cache_bytes // 3, host=10**9)
    monkeypatch.setattr(owner, "plannable_memory", lambda *_: budget)
    monkeypatch.setattr(owner, "start_on_best_backend", lambda _, go: go(card, trust))
    monkeypatch.setattr("colibri_py.streaming.card.SplitPolicy.uploads", lambda _, n: n // 2)
    on_card, _ = opened(tiny_k3)
    for call in calls_for(layers, shares_with_cpu=shares_with_cpu):
        assert_same_bits(on_card.compute(call), on_cpu.compute(call))
    counts, experts = on_card.new_counts(), sum(entry.count for entry in layers)
    assert counts["expert_misses"] == counts["expert_hits"] == experts
    assert counts["card_uploads"] + counts["cpu_experts"] > experts
    assert (counts["cpu_experts"] > 0) == shares_with_cpu


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (None, None),
        (ComputeError("no room"), "no room"),
        (MemoryError(), "out of memory"),
        (KeyError(7), "KeyError(7)"),
    ],
)
def test_a_worker_says_that_it_prepares_until_it_has_answered(
    tiny_k3, tmp_path, monkeypatch, error, reason
):
    make_credentials(tmp_path / "key.pem")
    worker, seen = node.Node(tiny_k3, SETTINGS, tmp_path / "key.pem", print), []

    def open_owner(*arguments, **options):
        seen.append(worker._is_preparing())
        if error:
            raise error
        return owner.open_owner(*arguments, **options)

    monkeypatch.setattr(node, "open_owner", open_owner)
    assert asyncio.run(worker._open(HOLDING)).get("error") == reason
    assert (seen, worker._is_preparing()) == ([True], False)
