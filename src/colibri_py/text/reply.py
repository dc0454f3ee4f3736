"""The pieces of a reply, and the parsers' common interface."""

from dataclasses import dataclass
from typing import Protocol

from colibri_py.text.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class ToolCall:
    """A function that the model wants called."""

    name: str
    arguments: str  # a JSON object as text, as in OpenAI's API


@dataclass(frozen=True)
class Piece:
    """What a token adds to a reply. Often that is nothing."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyParser(Protocol):
    """Sorts generated tokens into answer, reasoning and tool calls. No output makes it fail."""

    def push(self, token: int, /) -> Piece:
        """Take the next token. Stop ids are not pushed."""

    def finish(self) -> Piece:
        """Return whatever was held back."""


class PlainParser:
    """The parser of a raw continuation: all is text, and control tokens are spelled out."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._detokenizer = Detokenizer(tokenizer)

    def push(self, token: int) -> Piece:
        return Piece(text=self._detokenizer.push(token))

    def finish(self) -> Piece:
        return Piece(text=self._detokenizer.finish())
