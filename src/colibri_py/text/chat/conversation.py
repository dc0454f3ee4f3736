"""A conversation, in the one shape that the formats render."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from colibri_py.text.chat.request import Think
from colibri_py.text.json_text import is_writable, parse_object

UNKNOWN_TOOL = "unknown"  # the name in a call or a result that has none


@dataclass(frozen=True, slots=True)
class PastCall:
    """A tool call in an earlier reply."""

    id: str
    name: str
    arguments: str  # as the model wrote them, so perhaps not valid JSON

    def parsed_arguments(self) -> dict[str, Any] | None:
        parsed = parse_object(self.arguments)
        return parsed if is_writable(parsed) else None


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. What the request left out is empty."""

    role: str  # system, user, assistant or tool
    parts: Sequence[str]
    name: str = ""
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    tool_call_id: str = ""
    tools: Sequence[dict[str, Any]] = ()  # those that a system message declares

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True)
class ResponseFormat:
    """What an answer must look like."""

    type: str  # json_object, json_schema, regex or grammar
    schema: dict[str, Any] | None = None
    source: str = ""  # of the pattern or the grammar

    @property
    def is_json(self) -> bool:
        return self.type in ("json_object", "json_schema")


@dataclass(frozen=True)
class Conversation:
    """A request that is known to be well formed."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    think: Think | None
    tool_choice: str
    required_tool: str  # the one that `tool_choice` names, if it names one
    response_format: ResponseFormat | None
    template_variables: dict[str, Any] = field(default_factory=dict)
    unfinished: Message | None = None  # what the reply goes on from, which is not among `messages`
    parallel_tool_calls: bool = True
