"""Copies of a shard are compared once, so that no answer depends on the drive that was read."""

import shutil
from unittest import mock

import pytest

import colibri_py
from colibri_py import CheckpointError
from colibri_py.weights import compared
from tests.cli.command import colibri
from tests.drives import shim
from tests.weights.defaults import STREAMED, answer, converted, flip, fresh_answer, shards


@pytest.fixture
def home(tiny_k3, tmp_path):
    return shutil.copytree(tiny_k3, tmp_path / "home")


@pytest.fixture
def drive(home):
    return shutil.copytree(home, home.with_name("drive"))


def spoil(shard):
    flip(shard, shard.stat().st_size * 3 // 4)


def test_every_command_names_both_files(home, drive, tmp_path):
    copy = shards(drive)[2]
    spoil(copy)
    message = f"{copy} is not a copy of {home / copy.name}: byte"
    for settings in {}, STREAMED:
        with pytest.raises(CheckpointError, match=message):
            fresh_answer(home, dirs=[drive], **settings)
    with pytest.raises(CheckpointError, match=message):
        converted(home, tmp_path / "out", dirs=[drive])
    checked = colibri("check", home, "--deep", "--dir", drive)
    assert checked.returncode == 1 and message in checked.stdout


def test_a_damaged_copy_of_a_container(home, tmp_path):
    container = converted(home, tmp_path / "container")
    [copy] = shards(shutil.copytree(container, tmp_path / "copy"))
    assert fresh_answer(container, dirs=[copy.parent], **STREAMED) == fresh_answer(home)
    spoil(copy)
    with pytest.raises(CheckpointError, match=f"{copy} is not a copy of {container / copy.name}"):
        fresh_answer(container, dirs=[copy.parent])


def test_a_pair_is_read_again_only_after_a_change(home, drive):
    with mock.patch.object(compared, "compare_copies", wraps=compared.compare_copies) as compare:
        for _ in range(2):
            fresh_answer(home, dirs=[drive])
        spoil(shards(home)[1])
        with pytest.raises(CheckpointError, match="is not a copy"):
            fresh_answer(home, dirs=[drive])
    assert [len(call.args[0]) for call in compare.call_args_list] == [6, 1]


def test_a_copy_that_is_written_to_in_mid_run_is_dropped(home, drive):
    expected = fresh_answer(home)
    with shim.folders_as_drives(), colibri_py.load(home, dirs=[drive], **STREAMED) as model:
        for shard in shards(drive)[::2] + shards(home)[1::2]:
            shard.write_bytes(bytes(shard.stat().st_size))
        assert answer(model) == expected
        for shard in shards(drive) + shards(home):
            spoil(shard)
        with pytest.raises(CheckpointError, match="has been changed"):
            answer(model)
