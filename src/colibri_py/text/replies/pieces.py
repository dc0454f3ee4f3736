"""The pieces of a reply, and the parsers' common interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from colibri_py.text.tokenizers.base import Detokenizer, Tokenizer


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    name: str
    arguments: str  # a JSON object as text, as in OpenAI's API


@dataclass(frozen=True)
class CallFragment:
    """The next part of a tool call that is being written.

    Attributes:
        index: Counts the calls of a reply from 0, as they begin.
        name: The function's name.
        arguments: More of the call's arguments, perhaps nothing yet.
        is_last: Whether this completes the call. One that is cut off or broken has no last part.
    """

    index: int
    name: str
    arguments: str
    is_last: bool = False


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any temperature, penalty or constraint.

    Attributes:
        text: The token alone, with U+FFFD for a part of a character. Empty without a tokenizer.
        bytes: Its UTF-8 bytes.
        logprob: The natural logarithm of its probability.
        top: The likeliest tokens at its place, the best first.
    """

    id: int
    text: str
    bytes: tuple[int, ...]
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Piece:
    """What a token adds to a reply. Often that is nothing.

    Attributes:
        text: More of the answer.
        reasoning: More of what the model thinks before it answers.
        tool_calls: The calls that this token completes.
        call_fragments: What this token adds to calls, complete or not.
        cut_call: Where the limit of tokens cuts a call off, the end of `text` that spells it.
        logprobs: That of this token, if the request asked for them.
    """

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_fragments: tuple[CallFragment, ...] = ()
    cut_call: str = ""
    logprobs: tuple[Logprob, ...] = ()


class ReplyParser(Protocol):
    """Sorts generated tokens into answer, reasoning and tool calls. No output makes it fail."""

    def push(self, token: int, /) -> Piece:
        """Take the next token. Stop ids are not pushed."""

    def finish(self) -> Piece:
        """Return whatever was held back."""


def joined(pieces: Sequence[Piece]) -> Piece:
    return Piece(
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        call_fragments=tuple(part for piece in pieces for part in piece.call_fragments),
        cut_call="".join(piece.cut_call for piece in pieces),
        logprobs=tuple(each for piece in pieces for each in piece.logprobs),
    )


class PlainParser:
    """The parser of a raw continuation: all is text, and control tokens are spelled out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer)

    def push(self, token: int) -> Piece:
        return Piece(text=self._detokenizer.push(token))

    def finish(self) -> Piece:
        return Piece(text=self._detokenizer.finish())
