"""A saved conversation. docs/formats.md describes the format."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from colibri_py.errors import InputError
from colibri_py.files import replacing

if TYPE_CHECKING:
    from colibri_py.text.chat.request import Think

Message = dict[str, str]

THINK_LEVELS: tuple[Think | None, ...] = ("off", "low", "medium", "high", "max", None)

_FORMAT = "colibri-chat"
_VERSION = 1
_MAX_BYTES = 256_000_000  # far beyond any context; spares reading a shard named by mistake


@dataclass(frozen=True)
class SavedChat:
    messages: list[Message]
    think: Think | None


def read_chat(path: Path) -> SavedChat:
    from colibri_py.cli.chat.saved_schema import Contents

    document = _read_json(path)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise InputError(f"{path} is not a saved conversation")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged: it has no valid version")
    if version > _VERSION:
        raise InputError(
            f"{path} has version {version}, from a newer colibri: this one reads version {_VERSION}"
        )
    try:
        contents = Contents.read(document)
    except InputError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    messages = [message.model_dump(exclude_unset=True) for message in contents.messages]
    return SavedChat(messages, contents.think)


def write_chat(path: Path, chat: SavedChat) -> None:
    """The file appears whole or not at all, and replaces nothing but a conversation."""
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "think": chat.think,
        "messages": chat.messages,
    }
    try:
        if path.exists():
            _check_replaceable(path)
        with replacing(path, owner_only=True) as file:
            file.write(json.dumps(document, ensure_ascii=False, indent=2).encode() + b"\n")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from error


def _check_replaceable(path: Path) -> None:
    try:
        read_chat(path)
    except InputError as error:
        raise InputError(f"{error}. It is left as it is: choose another name") from error


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > _MAX_BYTES or not path.is_file():
            raise InputError(f"{path} is not a saved conversation")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or is not a saved conversation: {error}") from error
