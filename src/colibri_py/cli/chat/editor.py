"""The line editor of a chat, and its history."""

from contextlib import suppress

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from colibri_py.cli.terminal import note


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeEncodeError):  # A full disk must not end the chat.
            super().store_string(string)


def open_editor(keeps_history: bool) -> PromptSession[str]:
    """Enter sends. Alt-Enter starts a new line, as does a line break in pasted text."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def start_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return PromptSession(
        ">>> ",
        prompt_continuation="... ",
        key_bindings=keys,
        history=_open_history() if keeps_history else InMemoryHistory(),
        output=create_output(always_prefer_tty=True),  # stdout may be a file of the answers
    )


def _open_history() -> History:
    path = platformdirs.user_state_path("colibri") / "chat-history"
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.open("ab").close()  # fails now, and not at the first prompt, if it is no usable file
        path.chmod(0o600)
    except OSError as error:
        note(f"The history cannot be kept in {path}: {error.strerror}.")
        return InMemoryHistory()
    return _History(path)
