"""The one atomic write."""

import os

import pytest

from colibri_py.files import PARTIAL_SUFFIX, replacing


def test_two_writers_of_one_path_do_not_mix(tmp_path):
    path = tmp_path / ("\N{BIRD}" * 63)  # nearly the longest name that there can be
    with replacing(path) as first:
        first.write(b"the first")
        with replacing(path) as second:
            second.write(b"second")
            assert [other.suffix for other in tmp_path.iterdir()] == [PARTIAL_SUFFIX] * 2
        assert path.read_bytes() == b"second"
    assert [other.read_bytes() for other in tmp_path.iterdir()] == [b"the first"]


def test_an_interrupted_write_leaves_only_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("chosen", [False, True])
def test_the_mode_and_the_sync_are_as_asked(tmp_path, monkeypatch, chosen):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_size))
    (tmp_path / "plain").touch()
    with replacing(tmp_path / "file", owner_only=chosen, sync=chosen) as file:
        file.write(b"new")
    mode, plain = ((tmp_path / name).stat().st_mode & 0o777 for name in ("file", "plain"))
    assert (mode, synced) == ((0o600, [3]) if chosen else (plain, []))
