"""The format of a saved conversation."""

import json
import os
import stat
from pathlib import Path

import pytest

from colibri_py.cli.chat.saved import SavedChat, read_chat, write_chat
from colibri_py.errors import InputError

VERSION_1 = Path(__file__).with_name("chat_version_1.json")  # frozen: users have such files
CHAT = SavedChat(
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Où est\nParis ?"},
        {"role": "assistant", "content": "En France.", "reasoning_content": "Answer in French."},
    ],
    "low",
)


def changed(**fields):
    return json.dumps(json.loads(VERSION_1.read_bytes()) | fields).encode()


def test_version_1_is_read_and_written(tmp_path):
    assert read_chat(VERSION_1) == CHAT
    path = tmp_path / "chat.json"
    write_chat(path, SavedChat([], None))
    write_chat(path, CHAT)
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VERSION_1.read_bytes()[:-20], "damaged"),
        (b"\xff\x00\x80", "not a saved conversation"),
        (b"[]", "not a saved conversation"),
        (changed(format="other"), "not a saved conversation"),
        (changed(version=2), "newer colibri"),
        (changed(version="1"), "no valid version"),
        (changed(think="hard"), "think must be one of"),
        (changed(messages=None), "messages is missing"),
        (changed(messages=[{"role": "user"}]), r"messages\[0\]\.content is missing"),
        (changed(messages=[{"role": "user", "content": "", "mood": ""}]), r"messages\[0\]\.mood"),
        (changed(messages=[{"role": "user", "content": "\ud800"}]), r"messages\[0\]"),
    ],
    ids=range(11),
)
def test_another_file_is_neither_read_nor_replaced(tmp_path, content, cause):
    path = tmp_path / "other.json"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"other.json.*{cause}"):
        read_chat(path)
    with pytest.raises(InputError, match="left as it is"):
        write_chat(path, CHAT)
    assert path.read_bytes() == content


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "chat.json"
    write_chat(path, CHAT)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(InputError, match="No space left"):
        write_chat(path, SavedChat([], None))
    assert read_chat(path) == CHAT
    assert list(tmp_path.iterdir()) == [path]
