"""Transfers bring the right bytes, however they are cut and whatever the system does to a read."""

import sys
from pathlib import Path

import numpy as np
import pytest

from colibri_py import _native, ops
from colibri_py._native import READ_ALIGNMENT, File, Format, Matrix, MatrixLayout, Transfer
from colibri_py.errors import InputError
from colibri_py.runtime.backend import round_up
from colibri_py.weights.sources.drives import open_reader
from tests.drives import shim
from tests.drives.reading import (
    MB,
    Target,
    collect,
    reads_right,
    require_unbuffered_reads,
    write_copies,
)
from tests.ops.matrices import decoded


@pytest.mark.parametrize("folders", ["a", "ab"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("offset", "place"), [(0, 0), (4104, 8), (4104, 8200), (7, 4099)])
def test_a_large_copy_stays_within_its_target(tmp_path, folders, padded, offset, place):
    size = 9 * MB + 5
    paths = write_copies(tmp_path, offset + size, folders)
    with shim.folders_as_drives():
        reader = open_reader([[*map(File, paths)]])
    target = Target(10 * MB)
    reader.submit(0, [Transfer.copy(paths[0], offset, size, target.buffer, place, padded)])
    collect(reader, 1)

    content = target.content()
    assert content[place : place + size] == paths[0].read_bytes()[offset:]
    margin = READ_ALIGNMENT if padded else 1
    outside = content[: place // margin * margin] + content[round_up(place + size, margin) :]
    assert outside == bytes(len(outside))
    assert reader.counters()["disk_bytes"] == size
    assert (reader.counters()["disk_reads"] > 1) == (len(folders) > 1)


@pytest.mark.parametrize("folders", ["a", "ab"])
def test_a_large_conversion_equals_one_made_at_once(tmp_path, folders):
    values = np.random.default_rng(0).standard_normal((2500, 992), np.float32)
    paths = write_copies(tmp_path, 0, folders)
    for path in paths:
        path.write_bytes(b"lead" + values.tobytes())
    layout = MatrixLayout.packed(Format.Q4, *values.shape)
    expected = np.zeros(layout.end, np.uint8)
    _native.encode(values, layout, expected)

    with shim.folders_as_drives():
        reader = open_reader([[*map(File, paths)]])
    target = Target(layout.end)
    matrix = Matrix(target.buffer, layout)
    reader.submit(0, [Transfer.convert(File(paths[0]), 4, Format.F32, matrix, "w")])
    collect(reader, 1)
    assert target.content() == expected.tobytes()


def delivered(paths, layout, transfer_into):
    """The bytes of a matrix that held zeros before the transfer, and the number of reads."""
    with shim.folders_as_drives():
        reader = open_reader([[*map(File, paths)]])
    target = Target(layout.end)
    reader.submit(0, [transfer_into(Matrix(target.buffer, layout))])
    collect(reader, 1)
    return np.frombuffer(target.content(), np.uint8).copy(), reader.counters()["disk_reads"]


@pytest.mark.parametrize("folders", ["a", "ab"])
def test_block_scales_are_repeated_for_each_row(tmp_path, folders):
    paths = write_copies(tmp_path, 3 + 40 * 8 * 4, folders)
    layout = MatrixLayout.packed(Format.FP8, 5000, 1000)
    held, reads = delivered(
        paths, layout, lambda into: Transfer.block_scales(File(paths[0]), 3, into)
    )
    blocks = np.fromfile(paths[0], np.uint8, offset=3).reshape(40, -1)
    assert held[layout.scales :].tobytes() == np.repeat(blocks, 128, axis=0)[:5000].tobytes()
    assert not held[: layout.scales].any()
    assert (reads > 1) == (len(folders) > 1)


@pytest.mark.parametrize(("rows", "cols"), [(3, 1), (5, 64), (7, 203), (4200, 1001)])
@pytest.mark.parametrize(("format", "bits"), [(3, 2), (5, 3)])
def test_widened_codes_keep_their_values(tmp_path, format, bits, rows, cols):
    row_bytes, group = (-(-cols // 4), 1024) if bits == 2 else (24 * -(-cols // 64), 64)
    paths = write_copies(tmp_path, 5 + rows * row_bytes, "ab")
    layout = MatrixLayout.packed(Format.INT4_GROUPED, rows, cols, group)
    held, _ = delivered(paths, layout, lambda into: Transfer.widen(File(paths[0]), 5, bits, into))
    scales = held[layout.scales :].view(np.float32)
    assert not scales.any()

    scales[:] = 1
    values = np.empty((rows, cols), np.float32)
    _native.decode(held, layout, values)
    stored = np.fromfile(paths[0], np.uint8, offset=5).reshape(rows, -1)
    np.testing.assert_array_equal(values, decoded(ops.Weights(format, stored, scales, cols=cols)))


def test_expanding_needs_a_target_that_fits():
    layout = MatrixLayout.packed(Format.Q4, 1, 32)
    matrix = Matrix(Target(layout.end).buffer, layout)
    with pytest.raises(InputError, match="FP8 target"):
        Transfer.block_scales(File(__file__), 0, matrix)
    with pytest.raises(InputError, match="INT4_GROUPED target"):
        Transfer.widen(File(__file__), 0, 2, matrix)
    with pytest.raises(InputError, match="2 or 3 bits"):
        Transfer.widen(File(__file__), 0, 4, matrix)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_misaligned_copy_takes_little_memory(tmp_path):
    size, path = 64 * MB, tmp_path / "shard"
    with path.open("wb") as file:
        file.truncate(size + 1)
    require_unbuffered_reads(path)
    reader, target = open_reader(), Target(size)

    def resident_after_read_from(offset):
        reader.submit(0, [Transfer.copy(path, offset, size, target.buffer, 0)])
        collect(reader, 1)
        return resident_bytes()

    aligned = resident_after_read_from(0)
    assert resident_after_read_from(1) - aligned < 8 * MB  # twice the bounce buffer
    assert reader.counters()["unbuffered_reads"] == 2


def read_despite(path, offset, settings):
    shim.behave(path.parent, **settings)
    reader = open_reader()
    right = reads_right(reader, path, offset)
    return right, shim.count(path.parent, "faults"), reader.counters()["unbuffered_reads"]


@pytest.mark.parametrize("offset", [0, 13])
@pytest.mark.parametrize(
    ("settings", "stays_unbuffered"),
    [
        ({"refuses_unbuffered_open": True}, False),
        ({"refuses_unbuffered_read": True}, False),
        ({"interrupts": True}, True),
        ({"longest_read": 8192}, True),
        ({"longest_read": 1001}, False),  # an unbuffered read cannot go on from an odd offset
        ({"longest_read": 4096, "interrupts": True}, True),
    ],
)
def test_awkward_reads_give_the_right_bytes(shimmed, tmp_path, offset, settings, stays_unbuffered):
    [path] = write_copies(tmp_path, 16 * READ_ALIGNMENT)
    require_unbuffered_reads(path)
    right, faults, unbuffered_reads = shimmed(read_despite, path, offset, settings)
    assert right
    assert faults > 0
    assert unbuffered_reads == stays_unbuffered
