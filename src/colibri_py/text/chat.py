"""A chat request, and what every chat format offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from colibri_py.text.reply import ReplyParser

Think = Literal["off", "low", "high", "max"]


@dataclass(frozen=True)
class ChatRequest:
    """A conversation to answer, in the shapes of OpenAI's chat API. Rendering checks it."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    think: Think | None = None  # None is the format's default
    tool_choice: str | Mapping[str, Any] | None = None
    response_format: Mapping[str, Any] | None = None


class ChatFormat(Protocol):
    """How a model's conversations are written as tokens, and its replies read."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a reply."""

    def render(self, request: ChatRequest) -> list[int]:
        """The prompt for the next reply. Nothing in the request becomes a control token."""

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        """A parser for the reply to `request`, which was rendered as `prompt_ids`."""
