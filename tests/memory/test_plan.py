import math

import pytest

from colibri_py.errors import ComputeError, InputError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.memory.planner import ASSURED_CONTEXT, DEFAULT_CHUNK, make_plan
from colibri_py.options import Settings
from colibri_py.weights.sources.safetensors import StoredTensor
from tests.engine.running import fixed_bytes
from tests.reference.weights import read_config
from tests.support import k3_layout
from tests.support.building import from_files
from tests.support.random_tensors import ITEM_BYTES, prefixed

PLENTY = 10**12


def plan(folder, available=PLENTY, **settings):
    return make_plan(*from_files(folder), Settings(**settings), Budget(available))


def footprint(folder, bits, ctx):
    return Footprint(*from_files(folder), bits, ctx)


def test_defaults_with_memory_to_spare(folder):
    chosen = plan(folder)
    limit = read_config(folder)["max_position_embeddings"]
    assert (chosen.bits, chosen.chunk, chosen.context) == (8, DEFAULT_CHUNK, limit)
    assert (chosen.context_bound, plan(folder, ctx=9).context_bound) == ("model", "asked")
    assert chosen.cache_slots is None
    assert "8 bits (the default)" in chosen.describe()


def test_the_default_bits_follow_the_machine_and_ram_but_not_what_is_free(tiny_k3, monkeypatch):
    free = fixed_bytes(footprint(tiny_k3, 8, ctx=16), 16) - 1
    crowded = plan(tiny_k3, free, ctx=16)
    assert crowded.bits == 8 and crowded.streamed_layers > 0
    assert "4 bits (8 would not fit in memory)" in plan(tiny_k3, ram=0.4).describe()
    monkeypatch.setattr("colibri_py.memory.budget.total_memory", lambda: 500_000_000)
    assert [plan(tiny_k3).bits, plan(tiny_k3, ram=2).bits, plan(tiny_k3, bits=8).bits] == [4, 8, 8]


def test_short_memory_shrinks_the_chunk_and_streams_experts(folder):
    needs = footprint(folder, 8, ctx=512)
    available = int(1.12 * fixed_bytes(needs, 512)) + plan(folder).expert_bytes // 2
    chosen = plan(folder, available, ctx=512)

    assert chosen.bits == 8
    assert chosen.chunk < 512
    assert "streamed from disk" in chosen.describe()
    held = needs.trunk_bytes + needs.state.bytes_for(512) + chosen.held_expert_bytes
    assert held + needs.scratch_bytes(chosen.chunk) <= available


@pytest.mark.parametrize("tokens", [2048, 3 * ASSURED_CONTEXT])
def test_the_default_context_is_the_most_that_the_budget_holds(tiny_granite, tokens):
    needs = footprint(tiny_granite, 8, tokens)
    available = fixed_bytes(needs, tokens) + needs.slot_bytes
    chosen = plan(tiny_granite, available, chunk=1)
    assert (chosen.context, chosen.context_bound) == (tokens, "budget")
    assert plan(tiny_granite, available - 1, chunk=1).context == tokens - 128


def test_a_given_chunk_is_kept_within_the_context(folder):
    assert plan(folder, chunk=7).chunk == 7
    assert plan(folder, chunk=100, ctx=20).chunk == 20


def test_the_cache_keeps_to_its_size(folder):
    assert plan(folder, expert_cache=0).cache_slots == 1
    assert plan(folder, expert_cache=10**6).cache_slots is None
    chosen = plan(folder, expert_cache=0.0001)
    assert 100_000 - chosen.slot_bytes < chosen.held_expert_bytes <= 100_000


def test_refusals(folder):
    with pytest.raises(ComputeError, match=r"needs .* at 8 bits.*only 0.1 MB are free"):
        plan(folder, 100_000)
    with pytest.raises(InputError, match=r"ctx is 2000000, but .*config\.json allows at most"):
        plan(folder, ctx=2_000_000)


class ShapesOnly:
    """A Kimi K3 checkpoint with no files, and as few experts as a token needs."""

    def __init__(self, folder):
        self.folder = folder
        self.files = []
        settings = read_config(folder)
        sparse = dict.fromkeys(k3_layout.moe_layers(settings), settings["num_experts_per_token"])
        self.recipes = k3_layout._embedding_and_head(settings)
        for index in range(settings["num_hidden_layers"]):
            layer = k3_layout._layer(settings, index, sparse.get(index))
            self.recipes |= prefixed(f"model.layers.{index}", layer)

    def __contains__(self, name):
        return name in self.recipes

    def tensor(self, name, shape=None):
        dtype, stored, _ = self.recipes[name]
        assert shape is None or tuple(shape) == stored
        nbytes = math.prod(stored) * ITEM_BYTES[dtype]
        return StoredTensor(name, self.folder, 0, nbytes, dtype, stored)


@pytest.mark.parametrize(("bits", "held_bits"), [(16, 16), (8, 8.5), (4, 4.5)])
def test_the_sizes_of_the_real_k3(golden, bits, held_bits):
    folder = golden / "kimi-k3-real"
    needs = Footprint(*from_files(folder, ShapesOnly(folder)), bits, context=8192)

    # Counts of values in the release. Our routers have rows for only 16 of its 896 experts.
    routers, gates, vectors = 590_872_576, 219_316_224, 15_501_056
    vocabulary, kv_maps = 2 * 1_174_405_120, 24 * 96 * 256 * 512
    ordinary = 56_743_626_496 - routers - gates - vectors - vocabulary - kv_maps
    trunk_bits = (
        ordinary * held_bits
        + vocabulary * max(held_bits, 8.5)
        + kv_maps * (32 if bits == 16 else 8.5)
        + (gates + routers * 16 / 896) * 16
        + vectors * 32
    )
    assert needs.trunk_bytes == pytest.approx(trunk_bits / 8, rel=1e-3)
    assert needs.state.slot_bytes == pytest.approx(434e6 + 31e6, rel=0.01)
    assert needs.state.page_bytes == 128 * 27_648
    assert {group.size for group in needs.layouts.experts.values()} == {17_547_264}
