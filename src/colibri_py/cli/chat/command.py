"""`colibri chat`: a conversation with a model that stays loaded."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from colibri_py.cli.chat.check import check_chat
from colibri_py.cli.chat.session import ChatSession
from colibri_py.cli.chat.slash_commands import is_command, run_command
from colibri_py.cli.environment import is_from_environment
from colibri_py.cli.options import (
    load_and_reuse_options,
    model_argument,
    sampling_options,
    think_option,
    yes_option,
)
from colibri_py.cli.prompt import check_text
from colibri_py.cli.stdin import open_stdin, stdin_lines
from colibri_py.cli.terminal import note, printable, progress_bar
from colibri_py.errors import ColibriError, InputError
from colibri_py.options import SamplingOptions, Settings

if TYPE_CHECKING:
    from colibri_py.text.chat.request import Think


@click.command()
@model_argument()
@click.option("--system", metavar="TEXT", callback=check_text, help="The chat's system message.")
@click.option(
    "--history/--no-history",
    default=True,
    envvar="COLIBRI_HISTORY",
    show_envvar=True,
    help="Keep typed lines on disk, for Up and Ctrl-R in later chats. On by default.",
)
@think_option
@sampling_options
@load_and_reuse_options
@yes_option
def chat(
    source: str,
    system: str | None,
    history: bool,
    think: Think | None,
    sampling: SamplingOptions,
    settings: Settings,
    yes: bool,
) -> None:
    """Talk with a model.

    MODEL is a folder, a GGUF file or a Hugging Face id, which may end in a quantization: ID:Q4_K_M.
    In the chat, /help lists the commands and keys. If stdin
    is not a terminal, each of its lines is a turn.
    """
    from colibri_py.api import load_model

    on_terminal = open_stdin().isatty()
    check_chat(source, settings, yes, think)
    with progress_bar("Loading") as progress:
        model = load_model(source, settings, yes=yes, progress=progress)
    with model:
        session = ChatSession(model, sampling, system)
        try:
            session.set_think(think)
        except InputError:
            if not is_from_environment(click.get_current_context(), "think"):
                raise
            session.set_think(None)  # A variable exported for one model must not break another.
        note(model.summary)
        if on_terminal:
            _talk_on_terminal(session, history)
        else:
            _talk_through_pipe(session)


def _talk_on_terminal(session: ChatSession, keeps_history: bool) -> None:
    from colibri_py.cli.chat.editor import open_editor

    editor = open_editor(keeps_history)
    note("/help lists the commands. Ctrl-C ends an answer, and Ctrl-D the chat.")
    while True:
        try:
            _take_turn(session, editor.prompt())
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _talk_through_pipe(session: ChatSession) -> None:
    """Nobody may be watching, so Ctrl-C ends it all, and a failed turn shows in the exit status."""
    failed = False
    for text in stdin_lines():
        try:
            failed |= not _take_turn(session, text)
        except EOFError:
            break
        if session.was_interrupted:
            raise KeyboardInterrupt
    if failed:
        click.get_current_context().exit(1)


def _take_turn(session: ChatSession, text: str) -> bool:
    """Returns whether it went well. Raises `EOFError` if the user leaves."""
    try:
        if is_command(text):
            run_command(session, text)
        elif text.strip():
            session.answer(text)
    except ColibriError as error:
        click.echo(printable(f"Error: {error}"), err=True)
        return False
    return True
