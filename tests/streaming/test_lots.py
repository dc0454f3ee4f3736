"""A long prompt's experts go to a GPU in lots, which changes no bit."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py._native import LOT_EXPERTS, LOT_SLOTS
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.ops import Format
from colibri_py.options import Settings
from colibri_py.runtime.backend import gpu_backend
from colibri_py.selfcheck import chains
from colibri_py.streaming.card import Card
from colibri_py.streaming.lots import Routed
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import assert_same_bits, load, load_engine, prompt
from tests.ops.bounds import normal
from tests.ops.cases import moe_block
from tests.ops.matrices import random_weights
from tests.support.backends import CARDS, each_gpu
from tests.support.building import from_files
from tests.support.tiny_models import write_k3


def skewed_ids(rows, experts, top_k):
    """The first expert is in every row, and the last ones are in few."""
    scores = np.random.default_rng(rows).random((rows, experts)) * np.arange(experts)
    return np.argsort(scores)[:, :top_k].astype(np.int32)


@pytest.mark.parametrize("rows", [1, 256, 257, 3000])
def test_experts_are_ordered_by_their_last_use(rows):
    ids = skewed_ids(rows, 90, 8)
    last_use = {expert: (row, -rank) for (row, rank), expert in np.ndenumerate(ids)}
    assert Routed(ids).experts == sorted(last_use, key=last_use.get)


@pytest.mark.parametrize("rows", [257, 3000])
def test_lots_keep_their_limits_and_lose_no_expert(rows):
    ids = skewed_ids(rows, 90, 8)
    routed = Routed(ids)
    lots = routed.lots(dict.fromkeys(routed.experts))
    assert [expert for lot in lots for expert in lot] == routed.experts
    assert max(map(len, lots)) == LOT_EXPERTS
    assert max(np.isin(ids, list(lot)).sum() for lot in lots) <= max(LOT_SLOTS, rows)


@each_gpu
@pytest.mark.parametrize(
    ("count", "kernel"), [(60, "cb_double_product"), (500, "cb_narrow_product")]
)
def test_lots_give_the_bits_of_one_block(gpu, count, kernel):
    rng, ids, backend = np.random.default_rng(0), skewed_ids(260, count, 8), gpu_backend(gpu)
    experts = [
        ops.Expert(*(random_weights(rng, Format.Q4, 32, 32) for _ in range(3)))
        for _ in range(count)
    ]
    inputs = normal(rng, len(ids), 32), ids, rng.random(ids.shape, np.float32)
    in_lots = chains.streamed_experts(*inputs, experts, backend=backend)
    counters = backend.counters()
    assert counters[kernel] == 2 * counters["cb_moe_list"] > 4
    assert counters["cb_moe_gather"] == 1
    assert_same_bits(in_lots, moe_block(*inputs, dict(enumerate(experts)), backend=backend))


@pytest.mark.parametrize("slots", [3, 30])
@pytest.mark.parametrize("name", CARDS)
def test_experts_that_cross_the_bus_early_change_no_bit(tmp_path, monkeypatch, name, slots):
    rows, looked_ahead, look_ahead = 270, [], Card.look_ahead
    folder = write_k3(tmp_path, experts=24, num_experts_per_token=8, moe_intermediate_size=256)
    on_cpu = load(folder, bits=16)
    needs = Footprint(*from_files(folder), 16, 512, page_bits=32, on_gpu=True)
    needs.expect_streaming()
    own = (
        needs.trunk_bytes
        + needs.state.bytes_for(512)
        + needs.scratch_bytes(rows)
        + slots * needs.slot_bytes
    )
    monkeypatch.setattr(
        "colibri_py.engine.loader.plannable_memory", lambda *_: Budget(own, 10**9, True)
    )

    def counting(card, *arguments):
        before = card.counters()["card_uploads"]
        look_ahead(card, *arguments)
        looked_ahead.append(card.counters()["card_uploads"] - before)

    monkeypatch.setattr(Card, "look_ahead", counting)
    card = PretendCard() if name == "pretended" else gpu_backend(name, exact=True)
    settings = Settings("cuda", bits=16, exact=True, ctx=512, chunk=rows, threads=1)
    engines = load_engine(folder, settings, backend=card), on_cpu
    for ids in prompt(rows), prompt(1), prompt(2):
        assert_same_bits(*(engine.forward(ids) for engine in engines))
    assert any(looked_ahead)
