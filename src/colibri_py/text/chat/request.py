"""A chat request, and what every chat format offers."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, Protocol

from colibri_py.errors import CheckpointError, InputError
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.tokenizers.base import Tokenizer

Think = Literal["off", "low", "medium", "high", "max"]

_SYSTEM_ROLES = ("system", "developer")
_UNLIKELY_QUESTION = {"role": "user", "content": "\N{PILCROW SIGN}"}


@dataclass(frozen=True)
class ChatRequest:
    """A conversation to answer, in the shapes of OpenAI's chat API. Rendering checks it.

    Beside OpenAI's types, `response_format` may be `{"type": "regex", "pattern": ...}`, or
    `{"type": "grammar", "grammar": ...}` in GBNF or Lark.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    think: Think | None = None  # None is the format's default
    tool_choice: str | Mapping[str, Any] | None = None
    response_format: Mapping[str, Any] | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    context: int | None = None  # rendering may raise `ContextError` for a prompt beyond it
    continue_final_message: bool = False  # The reply goes on from the assistant's last message.
    parallel_tool_calls: bool = True  # whether a reply may hold more than one call


class ChatFormat(Protocol):
    """How a model's conversations are written as tokens, and its replies read."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a reply."""

    def render(self, request: ChatRequest) -> list[int]:
        """The prompt for the next reply. Nothing in the request becomes a control token."""

    def count(self, request: ChatRequest) -> int:
        """The length of that prompt, however long it is."""

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        """A parser for the reply to `request`, which was rendered as `prompt_ids`."""


def require_tokens(spellings: Iterable[str], tokenizer: Tokenizer, path: Path, family: str) -> None:
    """Refuses a vocabulary that lacks a control token of the family's syntax."""
    for spelling in spellings:
        if spelling not in tokenizer.control_ids:
            raise CheckpointError(f"{path}: {family} chats need the token {spelling}")


def preamble_length(
    chat_format: ChatFormat, request: ChatRequest, prompt_ids: Sequence[int]
) -> int:
    """How many ids every chat with this system prompt and these tools starts with."""
    system = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, request.messages))
    if not system and not request.tools:
        return 0
    messages = [*system, _UNLIKELY_QUESTION]
    try:
        other = chat_format.render(
            replace(request, messages=messages, continue_final_message=False)
        )
    except InputError:  # a template may refuse any conversation that it likes
        return 0
    return sum(1 for _ in takewhile(bool, map(operator.eq, prompt_ids, other)))
