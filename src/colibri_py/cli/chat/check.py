"""Refusing a chat that a model cannot have, before its weights take minutes to load."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from colibri_py.cli.usage import is_given
from colibri_py.errors import InputError
from colibri_py.options import Settings

if TYPE_CHECKING:
    from colibri_py.text.chat.request import Think


def check_chat(source: str, settings: Settings, yes: bool, think: Think | None) -> None:
    from colibri_py.engine.preflight import locate_for
    from colibri_py.models.families import family_of
    from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
    from colibri_py.weights.config import Config

    folder = locate_for("chat", source, settings, yes=yes, or_share=True)
    family = family_of(Config.read(folder))
    tokenizer = load_tokenizer(folder)
    if tokenizer is None:
        raise InputError(
            f"a chat needs a tokenizer, and {folder} has none: it takes only token ids"
        )
    chat_format = load_chat_format(folder, family.chat, tokenizer)
    if chat_format is None:
        raise InputError(f"{folder} has no chat format: it can only continue plain text")
    if is_given("think"):
        messages = [{"role": "user", "content": "?"}]
        chat_format.render(ChatRequest(messages))  # so that a broken template is not blamed on it
        try:
            chat_format.render(ChatRequest(messages, think=think))
        except InputError as error:
            raise click.BadParameter(str(error), param_hint="'--think'") from error
