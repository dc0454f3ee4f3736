"""A GPU that allocates only so much at once."""

import pytest

from colibri_py.errors import ComputeError
from colibri_py.memory.footprint import Footprint
from colibri_py.options import Settings
from colibri_py.runtime.bus import PinnedMemory
from colibri_py.runtime.slots import allocate_slots
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import assert_same_bits, load, load_engine, prompt
from tests.support.building import from_files


class NarrowCard(PretendCard):
    def __init__(self, largest_buffer):
        super().__init__("vulkan")
        self.largest_buffer = largest_buffer

    def _allocate(self, size):
        assert size <= self.largest_buffer
        return super()._allocate(size)

    pinned_buffer = _allocate


@pytest.fixture(scope="module")
def largest_matrix(tiny_k3):
    matrices = Footprint(*from_files(tiny_k3), 32, 16).layouts.matrices
    return max(held.size for held in matrices.values())


@pytest.mark.parametrize("expert_cache", [None, 0.0001])
def test_slabs_and_chunks_shrink_to_fit(tiny_k3, largest_matrix, expert_cache):
    settings = Settings("vulkan", 32, exact=True, ctx=512, chunk=512, expert_cache=expert_cache)
    engine, ids = load_engine(tiny_k3, settings, backend=NarrowCard(largest_matrix)), prompt(500)
    assert 1 < engine.chunk < 512
    expected = load(tiny_k3, bits=32, ctx=512).forward(ids, all_logits=True)
    assert_same_bits(engine.forward(ids, all_logits=True), expected)


def test_pinned_slabs_fit_too():
    assert len(allocate_slots(PinnedMemory(NarrowCard(4096)), 10, 1024)) == 10


def test_a_matrix_that_cannot_be_allocated_is_refused_before_loading(tiny_k3, largest_matrix):
    card = NarrowCard(largest_matrix - 1)
    with pytest.raises(ComputeError, match=r"has a matrix of .* at once: take fewer bits"):
        load_engine(tiny_k3, Settings("vulkan", 32, exact=True), backend=card)
    assert not card.allocated_bytes
