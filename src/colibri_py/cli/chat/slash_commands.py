"""The commands of a chat, which start with a slash."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import click

from colibri_py.cli.chat.saved import THINK_LEVELS, SavedChat, read_chat, write_chat
from colibri_py.cli.chat.session import ChatSession
from colibri_py.cli.terminal import note
from colibri_py.errors import InputError

# One line only, and no second slash in the name: pasted code and paths are messages.
_COMMAND = re.compile(r"(/\w*)(?:[ \t]+(.*))?")

_HELP = """\
/reset          Start over, with the same system message.
/think [LEVEL]  Show or set how hard to reason: off, low, medium, high, max or default.
/save FILE      Write the conversation to FILE.
/load FILE      Go on with the conversation in FILE, in place of this one.
/help           Show this.
/exit           Leave, as Ctrl-D does.

Enter sends, and Alt-Enter starts a new line. Up and Ctrl-R recall earlier input.
Ctrl-C ends an answer. To send what looks like a command, put a space before it."""


def is_command(text: str) -> bool:
    return _COMMAND.fullmatch(text.rstrip()) is not None


def run_command(session: ChatSession, text: str) -> None:
    """Raises `InputError` if the command fails, and `EOFError` if it ends the chat."""
    name, *arguments = text.strip().split(maxsplit=1)
    if name in _WITH_ARGUMENT:
        _WITH_ARGUMENT[name](session, "".join(arguments))
    elif name not in _WITHOUT_ARGUMENT:
        raise InputError(f"there is no command {name}: /help lists them")
    elif arguments:
        raise InputError(f"{name} takes no argument")
    else:
        _WITHOUT_ARGUMENT[name](session)


def _reset(session: ChatSession) -> None:
    session.reset()
    note("Started over.")


def _help(session: ChatSession) -> None:
    click.echo(_HELP, err=True)


def _exit(session: ChatSession) -> None:
    raise EOFError


def _think(session: ChatSession, argument: str) -> None:
    if argument:
        levels = {level or "default": level for level in THINK_LEVELS}
        if argument not in levels:
            raise InputError(f"/think takes one of {', '.join(levels)}, got {argument!r}")
        session.set_think(levels[argument])
    note(f"Thinking: {session.think or 'default'}.")


def _save(session: ChatSession, argument: str) -> None:
    from colibri_py.hub.names import own_paths

    path = _path("/save", argument)
    if any(path.is_relative_to(own.resolve()) for own in own_paths(session.model.folder)):
        raise InputError(f"{path} is in the model's folder, which colibri never writes to")
    write_chat(path, SavedChat(session.messages, session.think))
    note(f"Saved to {path}.")


def _load(session: ChatSession, argument: str) -> None:
    path = _path("/load", argument)
    saved = read_chat(path)
    session.messages = saved.messages
    turns = sum(message["role"] == "user" for message in saved.messages)
    note(f"Loaded {turns} {'turn' if turns == 1 else 'turns'} from {path}.")
    try:
        session.set_think(saved.think)
    except InputError as error:  # It may have been saved with another model.
        note(f"Thinking stays at {session.think or 'default'}: {error}.")


def _path(command: str, argument: str) -> Path:
    if not argument:
        raise InputError(f"{command} needs a file's name")
    try:
        return Path(os.path.realpath(Path(argument).expanduser()))
    except (OSError, RuntimeError, ValueError) as error:  # such as an unknown ~user
        raise InputError(f"{argument!r} cannot be a file's name: {error}") from error


_WITH_ARGUMENT: dict[str, Callable[[ChatSession, str], None]] = {
    "/think": _think,
    "/save": _save,
    "/load": _load,
}
_WITHOUT_ARGUMENT: dict[str, Callable[[ChatSession], None]] = {
    "/reset": _reset,
    "/help": _help,
    "/exit": _exit,
}
