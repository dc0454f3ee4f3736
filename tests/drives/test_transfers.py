"""Transfers bring the right bytes, however they are cut and whatever the system does to a read."""

import sys
from pathlib import Path

import numpy as np
import pytest

from colibri_py import _native
from colibri_py._native import READ_ALIGNMENT, Format, Matrix, MatrixLayout, Transfer
from colibri_py.checkpoint.drives import open_reader
from colibri_py.runtime.backend import round_up
from tests.drives import shim
from tests.drives.reading import (
    MB,
    Target,
    collect,
    reads_right,
    require_unbuffered_reads,
    write_copies,
)


@pytest.mark.parametrize("folders", ["a", "ab"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(("offset", "place"), [(0, 0), (4104, 8), (4104, 8200), (7, 4099)])
def test_a_large_copy_stays_within_its_target(tmp_path, folders, padded, offset, place):
    size = 9 * MB + 5
    paths = write_copies(tmp_path, offset + size, folders)
    with shim.folders_as_drives():
        reader = open_reader([paths])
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
        reader = open_reader([paths])
    target = Target(layout.end)
    matrix = Matrix(target.buffer, layout)
    reader.submit(0, [Transfer.convert(paths[0], 4, Format.F32, matrix, "w")])
    collect(reader, 1)
    assert target.content() == expected.tobytes()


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
