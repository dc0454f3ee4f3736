"""Checks a chat request and puts it into the one shape that the formats render."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from colibri_py.errors import InputError
from colibri_py.text.chat import ChatRequest, Think
from colibri_py.text.json_text import to_json
from colibri_py.text.tokenizer import require_unicode

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_CHOICES = ("auto", "none", "required")
_RESPONSE_TYPES = ("text", "json_object", "json_schema")


@dataclass(frozen=True)
class PastCall:
    """A tool call in an earlier reply."""

    id: str
    name: str
    arguments: str  # as the model wrote them, so perhaps not valid JSON


@dataclass(frozen=True)
class Message:
    """One turn. What the request left out is empty."""

    role: str  # system, user, assistant or tool
    parts: list[str]
    name: str
    reasoning: str
    calls: list[PastCall]
    tool_call_id: str
    tools: list[dict[str, Any]]  # those that a system message declares


@dataclass(frozen=True)
class Conversation:
    """A request that is known to be well formed."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    think: Think | None
    tool_choice: str
    response_type: str
    response_schema: dict[str, Any] | None


def read_conversation(request: ChatRequest) -> Conversation:
    """Check every part of the request. An error says which part is wrong."""
    messages = _list(_plain_data(request.messages, "messages"), "messages")
    if not messages:
        raise InputError("messages is empty: a chat needs at least one")
    if request.think is not None:
        _one_of(request.think, get_args(Think), "think")
    response_type, response_schema = _read_response_format(request.response_format)
    return Conversation(
        messages=[_read_message(entry, f"messages[{i}]") for i, entry in enumerate(messages)],
        tools=_read_tools(_plain_data(request.tools, "tools"), "tools"),
        think=request.think,
        tool_choice=_one_of(_or_auto(request.tool_choice), _TOOL_CHOICES, "tool_choice"),
        response_type=response_type,
        response_schema=response_schema,
    )


def _read_message(entry: object, where: str) -> Message:
    fields = _object(entry, where)
    role = _one_of(fields.get("role"), _ROLES, f"{where}.role")
    role = "system" if role == "developer" else role
    for key, owner in (("tool_calls", "assistant"), ("tools", "system")):
        if fields.get(key) and role != owner:
            raise InputError(f"{where}: only the {owner} role can have {key}")
    if "content" not in fields and role != "assistant" and not fields.get("tools"):
        raise InputError(f"{where} has no content")

    calls = _list(fields.get("tool_calls"), f"{where}.tool_calls")
    tool_name = _text(fields, "tool", where) if role == "tool" else ""
    return Message(
        role=role,
        parts=_read_content(fields.get("content"), f"{where}.content"),
        name=tool_name or _text(fields, "name", where),
        reasoning=_text(fields, "reasoning_content", where) or _text(fields, "reasoning", where),
        calls=[_read_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)],
        tool_call_id=_text(fields, "tool_call_id", where),
        tools=_read_tools(fields.get("tools"), f"{where}.tools"),
    )


def _read_content(content: object, where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | None):
        raise InputError(f"{where} must be a string or a list of parts, got {_kind(content)}")
    parts = []
    for index, entry in enumerate(content or []):
        part = _object(entry, f"{where}[{index}]")
        if part.get("type", "text") != "text":
            raise InputError(
                f"{where}[{index}] has type {part['type']!r}: only text is supported, "
                "not images, audio or files"
            )
        if not isinstance(part.get("text"), str):
            raise InputError(f"{where}[{index}].text must be a string")
        parts.append(part["text"])
    return parts


def _read_call(entry: object, where: str) -> PastCall:
    call = _object(entry, where)
    function = _function(call, where)
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        arguments = to_json(arguments)
    elif not isinstance(arguments, str | None):
        raise InputError(f"{where}: arguments must be an object or JSON, got {_kind(arguments)}")
    return PastCall(_text(call, "id", where), function["name"], arguments or "{}")


def _read_tools(value: object, where: str) -> list[dict[str, Any]]:
    tools = _list(value, where)
    for index, tool in enumerate(tools):
        _function(_object(tool, f"{where}[{index}]"), f"{where}[{index}]")
    return tools


def _read_response_format(value: object) -> tuple[str, dict[str, Any] | None]:
    if value is None:
        return "text", None
    fields = _object(_plain_data(value, "response_format"), "response_format")
    kind = _one_of(fields.get("type"), _RESPONSE_TYPES, "response_format.type")
    if kind != "json_schema":
        return kind, None
    wrapper = _object(fields.get("json_schema"), "response_format.json_schema")
    return kind, _object(wrapper.get("schema"), "response_format.json_schema.schema")


def _function(entry: dict[str, Any], where: str) -> dict[str, Any]:
    """The function of a tool or of a call, with or without OpenAI's wrapper around it."""
    function = _object(entry.get("function", entry), f"{where}.function")
    if not _text(function, "name", where):
        raise InputError(f"{where} has no function name")
    return function


def _plain_data(value: object, where: str) -> object:
    """A copy made of JSON's types alone, so that a template is handed no live object."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_mapping_to_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be written as JSON: {error}") from None
    require_unicode(text, where)
    return json.loads(text)


def _mapping_to_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a value of type {_kind(value)}")
    return dict(value)


def _or_auto(choice: object) -> object:
    return "auto" if choice is None else choice


def _one_of(value: object, choices: tuple[str, ...], where: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{where} must be one of {', '.join(choices)}, got {value!r}")
    return value


def _object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be an object, got {_kind(value)}")
    return value


def _list(value: object, where: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise InputError(f"{where} must be a list, got {_kind(value)}")
    return value or []


def _text(fields: dict[str, Any], key: str, where: str) -> str:
    value = fields.get(key)
    if not isinstance(value, str | None):
        raise InputError(f"{where}.{key} must be a string, got {_kind(value)}")
    return value or ""


def _kind(value: object) -> str:
    return "nothing" if value is None else type(value).__name__
