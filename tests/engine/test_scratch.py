"""Scratch memory is reused, and never by two results that live at once."""

from itertools import combinations

import pytest

from colibri_py import _native
from colibri_py.runtime.backend import CountedGpu, Memory
from colibri_py.runtime.scratch import Scratch


def overlap(a, b):
    ends = [each.offset + 4 * each.rows * each.cols for each in (a, b)]
    return a.buffer is b.buffer and a.offset < ends[1] and b.offset < ends[0]


def test_a_tile_borrows_the_idle_buffer_of_the_experts():
    scratch = Scratch(Memory())
    scratch.suit(1000, 64)
    held = scratch.held_bytes
    for _ in range(2):
        with scratch.lending():
            tile = [scratch.take(100, cols) for cols in (64, 200, 3)]
            assert not any(overlap(*pair) for pair in combinations(tile, 2))
            del tile
    scratch.take(1000, 64)
    assert scratch.held_bytes == held == 4 * 1000 * 64


def test_what_outgrows_the_lender_gets_a_buffer_of_its_own():
    scratch = Scratch(Memory())
    scratch.suit(1000, 64)
    with scratch.lending():
        first, second = scratch.take(600, 64), scratch.take(600, 64)
        assert first.buffer is not second.buffer
        del first, second


def test_neighbours_in_a_short_pass_share_no_memory():
    scratch = Scratch(Memory())
    scratch.suit(1, 64)
    buffers = [scratch.take(1, 64).buffer for _ in range(100)]
    assert all(len(set(buffers[first : first + 8])) == 8 for first in range(92))
    assert len(set(buffers)) < 12


def test_a_temporary_beyond_the_limit_is_never_allocated():
    memory = CountedGpu(exact=False)
    scratch = Scratch(memory)
    layout = _native.MatrixLayout.packed(_native.Format.Q4, 256, 256)
    recording = _native.Recording(False, scratch.temporaries)
    matrix = _native.Matrix(memory.buffer(layout.end), layout)
    recording.matmul(memory.tensor(200, 256), matrix, 1, memory.tensor(200, 256))
    scratch.start_recording(room=1000)
    with pytest.raises(_native.ScratchFullError):
        memory.compile(recording)
    assert scratch.held_bytes <= 1000
