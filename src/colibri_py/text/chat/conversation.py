"""Checks a chat request and puts it into the one shape that the formats render.

Requests that differ only in how a client spelled them come out the same, and so share a prompt.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, get_args

from colibri_py.errors import InputError
from colibri_py.text.chat.content import (
    data_text,
    mapping_to_dict,
    mended,
    part_text,
    refuse_media,
    split_reasoning,
    without_billing_line,
)
from colibri_py.text.chat.length import Gauge
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.chat.tool_order import in_usual_order
from colibri_py.text.json_text import is_writable, parse_object
from colibri_py.text.tokenizers.base import Tokenizer, require_unicode

UNKNOWN_TOOL = "unknown"  # the name in a call or a result that has none

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_NEWER_ROLES = {"developer": "system", "function": "tool"}
_TOOL_CHOICES = ("auto", "none", "required")
_RESPONSE_TYPES = ("text", "json_object", "json_schema")
_THOUGHT_TYPES = ("thinking", "reasoning", "redacted_thinking")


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
class Conversation:
    """A request that is known to be well formed."""

    messages: list[Message]
    tools: list[dict[str, Any]]
    think: Think | None
    tool_choice: str
    required_tool: str  # the one that `tool_choice` names, if it names one
    response_type: str
    response_schema: dict[str, Any] | None
    template_variables: dict[str, Any] = field(default_factory=dict)


def read_conversation(request: ChatRequest, tokenizer: Tokenizer, *, thinks: bool) -> Conversation:
    """Check every part of the request. An error says which part is wrong.

    For a model that `thinks`, the `<think>` span that opens an earlier reply is its reasoning.
    """
    entries = _list(request.messages, "messages")
    if not entries:
        raise InputError("messages is empty: a chat needs at least one")
    if request.think is not None:
        _one_of(request.think, get_args(Think), "think")
    gauge = Gauge(tokenizer, request.context)
    gauge.add_entries(len(entries))
    tools = read_tools(request.tools, "tools", gauge)
    messages = [
        _read_message(entry, f"messages[{index}]", gauge, thinks)
        for index, entry in enumerate(entries)
    ]
    # An agent passes on a tool's screenshot in a user's message, right after the tool's result.
    if messages[-1].role == "user" and not (messages[1:] and messages[-2].role == "tool"):
        _check_question(entries[-1]["content"], f"messages[{len(entries) - 1}]")

    tool_choice, required_tool = _read_tool_choice(request.tool_choice, tools)
    response_type, response_schema = _read_response_format(request.response_format)
    return Conversation(
        messages=_with_results_in_order([message for message in messages if message.role]),
        tools=tools,
        think=request.think,
        tool_choice=tool_choice,
        required_tool=required_tool,
        response_type=response_type,
        response_schema=response_schema,
        template_variables=json.loads(_json(request.template_variables, "chat_template_kwargs")),
    )


def read_tools(value: object, where: str, gauge: Gauge | None = None) -> list[dict[str, Any]]:
    entries = _list(value, where)
    if gauge:
        gauge.add_entries(len(entries))
    tools = []
    for index, entry in enumerate(entries):
        place = f"{where}[{index}]"
        text = _json(_object(entry, place), place)
        if gauge:
            gauge.add_text(text)
        tool = json.loads(text, object_hook=in_usual_order)
        function = _function(tool, place)
        if not _text(function, "name", place):
            raise InputError(f"{place} has no function name")
        for fields in (tool, tool.get("function", tool)):
            fields.pop("cache_control", None)  # which clients move from request to request
        tools.append(tool)
    return tools


def _read_message(entry: object, where: str, gauge: Gauge, thinks: bool) -> Message:
    """A message that held only a billing line comes out with no role."""
    fields = _object(entry, where)
    role = _one_of(fields.get("role"), _ROLES, f"{where}.role")
    role = _NEWER_ROLES.get(role, role)
    for key, owner in (("tool_calls", "assistant"), ("tools", "system")):
        if fields.get(key) and role != owner:
            raise InputError(f"{where}: only the {owner} role can have {key}")
    if "content" not in fields and role in ("system", "user") and not fields.get("tools"):
        raise InputError(f"{where} has no content")

    parts, thought = _read_content(fields.get("content"), role, f"{where}.content")
    message = Message(role, parts, _text(fields, "name", where))
    if role == "assistant":
        message = _read_reply(message, fields, thought, where, gauge)
        message = _with_opening_thought(message) if thinks else message
    elif role == "tool":
        name = _text(fields, "tool", where) or message.name
        message = replace(message, name=name, tool_call_id=_text(fields, "tool_call_id", where))
    elif role == "system":
        tools = read_tools(fields.get("tools"), f"{where}.tools", gauge)
        kept = list(filter(None, map(without_billing_line, parts)))
        is_spent = any(parts) and not kept and not tools
        message = replace(message, role="" if is_spent else role, parts=kept, tools=tools)
    gauge.add_text(message.text)
    return message


def _read_content(content: object, role: str, where: str) -> tuple[list[str], str]:
    """The texts, and the reasoning that some clients keep among a reply's parts."""
    if isinstance(content, str):
        return [mended(content)], ""
    if role != "tool" and not isinstance(content, list | tuple | None):
        raise InputError(f"{where} must be a string or a list of parts, got {_kind(content)}")
    texts, thoughts = [], []
    try:
        if role == "tool" and not _is_parts(content):
            return [mended(data_text(content))], ""
        for part in _list(content, "it"):
            if isinstance(part, str):
                texts.append(mended(part))
            elif _object(part, "a part").get("type") in _THOUGHT_TYPES and role == "assistant":
                thoughts += _read_content(part.get("thinking") or part.get("text"), "", "it")[0]
            else:
                texts.append(mended(part_text(part)))
    except (InputError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from None
    return texts, "".join(thoughts)


def _is_parts(result: object) -> bool:
    """A tool's result may also be any data, such as a list of rows."""
    if not isinstance(result, list | tuple):
        return result is None
    return all(
        isinstance(part, Mapping)
        and isinstance(kind := part.get("type", "text"), str)
        and (not kind.endswith("text") or isinstance(part.get("text"), str))
        for part in result
    )


def _check_question(content: Any, where: str) -> None:
    """What a history is forgiven is refused in the newest message, whose author can mend it."""
    parts = content if isinstance(content, list | tuple) else [content or ""]
    refuse_media(parts)
    for part in parts:
        require_unicode(part if isinstance(part, str) else part_text(part), where)


def _read_reply(
    message: Message, fields: Mapping[str, Any], thought: str, where: str, gauge: Gauge
) -> Message:
    entries = _list(fields.get("tool_calls"), f"{where}.tool_calls")
    if not entries and fields.get("function_call"):  # OpenAI's older spelling
        entries = [fields["function_call"]]
    gauge.add_entries(len(entries))
    calls = [_read_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(entries)]
    for call in calls:
        gauge.add_text(call.name + call.arguments)
    reasoning = _text(fields, "reasoning_content", where) or _text(fields, "reasoning", where)
    refusal = _text(fields, "refusal", where)
    parts = [*message.parts, refusal] if refusal else message.parts
    return Message(message.role, parts, message.name, reasoning or thought, calls)


def _with_opening_thought(message: Message) -> Message:
    split = split_reasoning(message.text)
    if split is None:
        return message
    thought, answer = split
    if message.reasoning and thought.strip() not in ("", message.reasoning.strip()):
        return message  # The turn opened with other reasoning, so this is part of the answer.
    return replace(message, parts=[answer], reasoning=message.reasoning or thought)


def _read_call(entry: object, where: str) -> PastCall:
    call = _object(entry, where)
    function = _object(call["custom"], where) if call.get("custom") else _function(call, where)
    arguments = function.get("arguments", function.get("input"))
    if not isinstance(arguments, str | None):
        try:
            arguments = data_text(arguments)
        except InputError as error:
            raise InputError(f"{where}.arguments: {error}") from None
    name = _text(function, "name", where) or UNKNOWN_TOOL
    return PastCall(_text(call, "id", where), name, mended(arguments or "{}"))


def _with_results_in_order(messages: list[Message]) -> list[Message]:
    """Results arrive as tools finish, but a prompt ties them to their calls by position alone."""
    ordered: list[Message] = []
    calls: Sequence[PastCall] = ()
    places: dict[str, int] = {}
    for role, group in groupby(messages, key=lambda message: message.role):
        run = list(group)
        if role == "assistant":
            calls = run[-1].calls
            places = {call.id: place for place, call in enumerate(calls) if call.id}
            places = places if len(places) == len(calls) else {}  # or else ids tell nothing
        elif role == "tool" and all(result.tool_call_id in places for result in run):
            run.sort(key=lambda result: places[result.tool_call_id])
            run = [replace(result, name=calls[places[result.tool_call_id]].name) for result in run]
        ordered += run
    if not ordered:
        raise InputError("messages holds nothing but a billing line")
    return ordered


def _read_tool_choice(choice: object, tools: list[dict[str, Any]]) -> tuple[str, str]:
    match choice:
        case None:
            return "auto", ""
        case {"function": {"name": str(name)}}:
            if not any(tool.get("function", tool)["name"] == name for tool in tools):
                raise InputError(f"tool_choice names {name!r}, which is not among the tools")
            return "required", name
    return _one_of(choice, _TOOL_CHOICES, "tool_choice"), ""


def _read_response_format(value: object) -> tuple[str, dict[str, Any] | None]:
    if value is None:
        return "text", None
    fields = _object(json.loads(_json(value, "response_format")), "response_format")
    kind = _one_of(fields.get("type"), _RESPONSE_TYPES, "response_format.type")
    if kind != "json_schema":
        return kind, None
    wrapper = _object(fields.get("json_schema"), "response_format.json_schema")
    return kind, dict(_object(wrapper.get("schema"), "response_format.json_schema.schema"))


def _function(entry: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """The function of a tool or of a call, with or without OpenAI's wrapper around it."""
    return _object(entry.get("function", entry), f"{where}.function")


def _json(value: object, where: str) -> str:
    """Data goes through JSON, so that a template is handed no live object."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=mapping_to_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{where} cannot be written as JSON: {error}") from None
    return mended(text)


def _one_of(value: object, choices: tuple[str, ...], where: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{where} must be one of {', '.join(choices)}, got {value!r}")
    return value


def _object(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, dict) and not isinstance(value, Mapping):  # the first is quicker
        raise InputError(f"{where} must be an object, got {_kind(value)}")
    return value


def _list(value: object, where: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple | None):
        raise InputError(f"{where} must be a list, got {_kind(value)}")
    return value or []


def _text(fields: Mapping[str, Any], key: str, where: str) -> str:
    value = fields.get(key)
    if value is None:
        return ""
    if not isinstance(value, str):
        raise InputError(f"{where}.{key} must be a string, got {_kind(value)}")
    return mended(value)


def _kind(value: object) -> str:
    return "nothing" if value is None else type(value).__name__
