"""The order of reads, and the drive that makes each. Stalled drives keep these free of timing."""

import pytest

from colibri_py._native import File, Reader, Transfer
from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.drives import open_reader
from tests.drives import shim
from tests.drives.reading import MB, Target, collect, reads_right, write_copies


def job(path, size=100):
    return [Transfer.copy(path, 0, size, Target(size).buffer, 0)]


def open_on_drives(*shards):
    with shim.folders_as_drives():
        return open_reader([[*map(File, paths)] for paths in shards])


def reorder_behind_a_stalled_read(path):
    reader = Reader(1, unbuffered=True)
    shim.behave(path.parent, stalled=True)
    reader.submit(0, job(path) + job(path))
    shim.await_reads(path.parent, 1)
    for ticket in 1, 2, 3:
        reader.submit(ticket, job(path), background=True)
    for ticket in 4, 5:
        reader.submit(ticket, job(path))
    reader.promote(3)
    withdrawn = [ticket for ticket in (0, 2, 5, 9) if reader.withdraw(ticket)]
    early = reader.collect(wait=False)
    shim.behave(path.parent, stalled=False)
    return withdrawn, early, collect(reader, 4), reader.counters()["disk_reads"]


def test_background_jobs_come_last_and_unstarted_ones_can_be_withdrawn(shimmed, tmp_path):
    [path] = write_copies(tmp_path, 100)
    assert shimmed(reorder_behind_a_stalled_read, path) == ([2, 5], [], [0, 4, 3, 1], 5)


def test_an_empty_job_finishes():
    reader = open_reader()
    reader.submit(7, [])
    assert reader.collect() == [7]


def start_behind_a_stall(path, other, size, expected):
    reader = open_on_drives([path], [other])
    shim.behave(path.parent, stalled=True)
    for ticket in range(6):
        reader.submit(ticket, job(path, size))
    shim.await_reads(path.parent, expected)
    other_is_served = reads_right(reader, other)
    started = [ticket for ticket in range(6) if not reader.withdraw(ticket)]
    shim.behave(path.parent, stalled=False)
    return started, other_is_served


@pytest.mark.parametrize(("size", "at_once"), [(17_547_264, 2), (4 * MB, 4)])
def test_a_drive_starts_few_large_reads_and_holds_up_no_other(shimmed, tmp_path, size, at_once):
    paths = write_copies(tmp_path, size, "ab")
    assert shimmed(start_behind_a_stall, *paths, size, at_once) == ([*range(at_once)], True)


def read_from_both(reader, paths):
    """Stalling both drives until each has a read keeps one from taking them all."""
    for path in paths:
        shim.behave(path.parent, stalled=True)
    reader.submit(0, job(paths[0], 8 * MB))
    for path in paths:
        shim.await_reads(path.parent, 1)
    for path in paths:
        shim.behave(path.parent, stalled=False)
    collect(reader, 1)


def read_twice_with_a_slow_drive(paths, slow):
    shim.behave(paths[slow].parent, bytes_per_second=2 * MB)
    reader = open_on_drives(paths)
    read_from_both(reader, paths)
    return reads_right(reader, paths[0]), reader.counters()


@pytest.mark.parametrize("slow", [0, 1])
def test_a_drive_found_slow_is_passed_over(shimmed, tmp_path, slow):
    paths = write_copies(tmp_path, 8 * MB, "ab")
    right, counters = shimmed(read_twice_with_a_slow_drive, paths, slow)
    assert right
    assert counters[f"drive{slow}_bytes"] == 2 * MB  # the read that measured it
    assert counters[f"drive{1 - slow}_bytes"] == 14 * MB


def break_one_drive_after_the_other(paths, first):
    reader = open_on_drives(paths)
    broken, last = paths[first].parent, paths[1 - first].parent
    shim.behave(broken, broken=True)
    read_from_both(reader, paths)
    assert reads_right(reader, paths[0])
    assert shim.count(broken, "reads") == reader.counters()["dropped_copies"] == 1

    shim.behave(last, broken=True)
    with pytest.raises(CheckpointError) as failure:
        reads_right(reader, paths[0])
    reader.cancel()
    shim.behave(last, broken=False)
    return str(failure.value), reads_right(reader, paths[0])


@pytest.mark.parametrize("first", [0, 1])
def test_a_failing_copy_is_dropped_but_not_the_last(shimmed, tmp_path, first):
    paths = write_copies(tmp_path, 8 * MB, "ab")
    message, right_after_repair = shimmed(break_one_drive_after_the_other, paths, first)
    assert message == f"cannot read {paths[1 - first]}: Input/output error"
    assert right_after_repair
