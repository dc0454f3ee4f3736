"""A conversation in progress, and how a turn is added to it."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from colibri_py.cli.chat.saved import Message
from colibri_py.cli.reply import print_pieces, speed_line
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.errors import InputError
from colibri_py.options import SamplingOptions

if TYPE_CHECKING:
    from colibri_py import Model, Piece, Result, Stream
    from colibri_py.text.chat.request import Think


class ChatSession:
    """A question joins `messages` only together with its reply, so the roles always alternate."""

    def __init__(self, model: Model, sampling: SamplingOptions, system: str | None) -> None:
        self.model = model
        self.messages: list[Message] = []
        if system is not None:
            self.messages.append({"role": "system", "content": system})
        self.think: Think | None = None
        self.was_interrupted = False  # of the latest answer
        self._sampling = sampling

    def reset(self) -> None:
        self.messages = self._system_messages()

    def set_think(self, think: Think | None) -> None:
        """Raises `InputError` if the model cannot chat at this level."""
        # A stream checks its request at once, and computes nothing until it is advanced.
        trial = [*self._system_messages(), {"role": "user", "content": "?"}]
        self.model.stream_chat(trial, think=think)
        self.think = think

    def answer(self, text: str) -> None:
        """Print the reply to `text` as it comes, until it ends or Ctrl-C is pressed."""
        question = {"role": "user", "content": text}
        pieces: list[Piece] = []
        self.was_interrupted = False
        with progress_bar("Reading the prompt") as progress:
            stream = self._start(question, progress=progress)
            with self._cancelling_on_ctrl_c(stream):
                progress(0)
                first = list(islice(stream, 1))
        with self._cancelling_on_ctrl_c(stream):
            print_pieces(_recorded(chain(first, stream), pieces))

        reply = _reply_message(pieces if self.was_interrupted else [stream.result])
        if self.was_interrupted and not reply["content"].strip():
            note("Interrupted before the answer began: the message is left out of the chat.")
            return
        self.messages += [question, reply]
        if self.was_interrupted:
            note("Interrupted: the answer so far stays in the chat.")
        else:
            self._report(stream.result)

    def _start(self, question: Message, **options: Any) -> Stream:
        options |= self._sampling
        try:
            return self.model.stream_chat([*self.messages, question], think=self.think, **options)
        except InputError as error:
            raise InputError(f"{error}. The message is left out; /reset starts over") from error

    @contextmanager
    def _cancelling_on_ctrl_c(self, stream: Stream) -> Iterator[None]:
        """Unlike a KeyboardInterrupt, cancelling never lands in the middle of a layer."""

        def cancel(*_: object) -> None:
            self.was_interrupted = True
            stream.cancel()

        previous = signal.signal(signal.SIGINT, cancel)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)

    def _report(self, result: Result) -> None:
        note(speed_line(result.stats))
        if len(result.prompt_ids) + len(result.ids) == self.model.context:
            note(f"The context of {self.model.context} tokens is full; /reset starts over.")
        elif result.finish_reason == "length":
            note("The reply was cut at --max-tokens.")

    def _system_messages(self) -> list[Message]:
        return [message for message in self.messages[:1] if message["role"] == "system"]


def _recorded(pieces: Iterator[Piece], record: list[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        record.append(piece)
        yield piece


def _reply_message(pieces: Sequence[Piece | Result]) -> Message:
    """With its reasoning, so that the next prompt starts with what the model has just computed."""
    reply = {"role": "assistant", "content": "".join(piece.text for piece in pieces)}
    if reasoning := "".join(piece.reasoning for piece in pieces):
        reply["reasoning_content"] = reasoning
    return reply
