"""Working out from the command line what the model is asked."""

import re
from dataclasses import dataclass

import click

from colibri_py.cli.stdin import read_piped, read_stdin
from colibri_py.cli.usage import is_given

_CHAT_OPTIONS = ("chat", "system", "think")


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    is_chat: bool | None  # None leaves it to whether the model has a chat format
    stdin_is_open: bool = False  # more text may yet come, too late


def read_prompt(text: str | None, ids: str | None, raw: bool) -> Prompt:
    """Take the prompt from PROMPT, stdin or `--ids`, refusing options that do not go with it."""
    is_chat = is_chat_asked(raw, ids)
    if ids is not None:
        if text is not None:
            raise click.UsageError("give either PROMPT or --ids, not both")
        return Prompt(_parse_ids(ids), is_chat=False)
    stdin_is_open = False
    if text == "-":
        content = read_stdin()
    else:
        piped, stdin_is_open = read_piped()
        if text is None and not piped:
            raise click.UsageError("give a PROMPT, - to read it from stdin, or --ids")
        content = "\n\n".join(filter(None, (text, piped)))
    if not content:
        raise click.UsageError("the prompt is empty")
    return Prompt(content, is_chat, stdin_is_open)


def is_chat_asked(raw: bool, ids: str | None = None) -> bool | None:
    """None if no option says whether a prompt is a chat turn."""
    chat_options = [name for name in _CHAT_OPTIONS if is_given(name)]
    if chat_options and (raw or ids is not None):
        plain_option = "--raw" if raw else "--ids"
        raise click.UsageError(
            f"--{chat_options[0]} is for a chat, so it cannot be used with {plain_option}"
        )
    return False if raw else True if chat_options else None


def check_text(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """Read as UTF-8 the bytes that the locale cannot decode, which arrive as lone surrogates."""
    try:
        return text and text.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise click.BadParameter("it is not valid UTF-8") from error


def _parse_ids(text: str) -> list[int]:
    try:
        ids = [int(word) for word in re.findall(r"[^\s,]+", text)]
    except ValueError:
        ids = []
    if not ids:
        raise click.UsageError(f"--ids needs integers separated by spaces or commas, got {text!r}")
    return ids
