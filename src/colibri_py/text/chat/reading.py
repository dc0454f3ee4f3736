"""Checks a chat request and puts it into the one shape that the formats render.

Requests that differ only in how a client spelled them come out the same, and so share a prompt.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, get_args

from colibri_py.errors import InputError
from colibri_py.text.chat.content import (
    mended,
    part_text,
    refuse_media,
    split_reasoning,
    strict_json,
    without_billing_line,
)
from colibri_py.text.chat.conversation import Conversation, Message, PastCall, ResponseFormat
from colibri_py.text.chat.length import Gauge
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.chat.tools import read_tools
from colibri_py.text.json_text import described
from colibri_py.text.tokenizers.base import Tokenizer, require_unicode

_TOOL_CHOICES = ("auto", "none", "required")


def read_conversation(request: ChatRequest, tokenizer: Tokenizer, *, thinks: bool) -> Conversation:
    """Check every part of the request. An error says which part is wrong.

    For a model that `thinks`, the `<think>` span that opens an earlier reply is its reasoning.
    """
    entries = request.messages
    if not isinstance(entries, list | tuple):
        raise InputError(f"messages must be a list, got {described(entries)}")
    if not entries:
        raise InputError("messages is empty: a chat needs at least one")
    if request.think is not None:
        _one_of(request.think, get_args(Think), "think")
    for name in ("continue_final_message", "parallel_tool_calls"):
        if not isinstance(switch := getattr(request, name), bool):
            raise InputError(f"{name} must be true or false, got {described(switch)}")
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
    unfinished = _take_unfinished(messages) if request.continue_final_message else None
    variables = strict_json(request.template_variables, "chat_template_kwargs")
    return Conversation(
        messages=_with_results_in_order([message for message in messages if message.role]),
        tools=tools,
        think=request.think,
        tool_choice=tool_choice,
        required_tool=required_tool,
        response_format=read_response_format(request.response_format),
        template_variables=json.loads(variables),
        unfinished=unfinished,
        parallel_tool_calls=request.parallel_tool_calls,
    )


def _read_message(entry: Any, where: str, gauge: Gauge, thinks: bool) -> Message:
    match entry:
        # A role and a text leave nothing to check, so a plain chat never waits for pydantic.
        case {"role": "system" | "user" | "assistant", "content": str(text)} if len(entry) == 2:
            message = Message(entry["role"], [mended(text)])
        case _:
            from colibri_py.text.chat.message_schemas import read_message

            message = read_message(entry, where, gauge)
    if message.role == "system":
        message = _without_billing_line(message)
    elif message.role == "assistant" and thinks:
        message = _with_opening_thought(message)
    gauge.add_text(message.text)
    return message


def _without_billing_line(message: Message) -> Message:
    """A message that held nothing else comes out with no role."""
    kept = list(filter(None, map(without_billing_line, message.parts)))
    is_spent = any(message.parts) and not kept and not message.tools
    return replace(message, role="" if is_spent else "system", parts=kept)


def _with_opening_thought(message: Message) -> Message:
    split = split_reasoning(message.text)
    if split is None:
        return message
    thought, answer = split
    if message.reasoning and thought.strip() not in ("", message.reasoning.strip()):
        return message  # The turn opened with other reasoning, so this is part of the answer.
    return replace(message, parts=[answer], reasoning=message.reasoning or thought)


def _check_question(content: Any, where: str) -> None:
    """What a history is forgiven is refused in the newest message, whose author can mend it."""
    parts = content if isinstance(content, list | tuple) else [content or ""]
    refuse_media(parts)
    for part in parts:
        require_unicode(part if isinstance(part, str) else part_text(part), where)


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
            if any(tool.get("function", tool)["name"] == name for tool in tools):
                return "required", name
            raise InputError(f"tool_choice names {described(name)}, which is not among the tools")
    return _one_of(choice, _TOOL_CHOICES, "tool_choice"), ""


def read_response_format(value: object) -> ResponseFormat | None:
    """None for free text."""
    match json.loads(strict_json(value, "response_format")):
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)}}:
            return ResponseFormat("json_schema", schema)
        case {"type": "json_object", "schema": dict(schema)}:
            return ResponseFormat("json_schema", schema)
        case {"type": "json_object", **beside}:
            for name in "json_schema", "schema":
                if beside.get(name):
                    raise InputError(f"response_format.{name} holds no schema")
            return ResponseFormat("json_object")
        case {"type": "json_schema"}:
            raise InputError("response_format.json_schema must be an object that holds a schema")
        case {"type": "regex" as kind, "pattern": str(source)}:
            return ResponseFormat(kind, source=source)
        case {"type": "grammar" as kind, "grammar": str(source)}:
            return ResponseFormat(kind, source=source)
        case {"type": "regex" | "grammar" as kind}:
            key = "pattern" if kind == "regex" else kind
            raise InputError(f"response_format.{key} must be a string")
    raise InputError(
        "response_format must be an object of type text, json_object, json_schema, regex or grammar"
    )


def _take_unfinished(messages: list[Message]) -> Message | None:
    """Removes the message to continue. An empty one leaves the whole turn to the model."""
    last = messages.pop()
    if last.role != "assistant":
        raise InputError("continue_final_message needs a last message that is the assistant's")
    if last.calls:
        raise InputError("a message with tool calls cannot be continued: add their results")
    if not messages:
        raise InputError("the message to continue needs another message before it")
    return last if last.text or last.reasoning else None


def _one_of(value: object, choices: tuple[str, ...], where: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{where} must be one of {', '.join(choices)}, got {described(value)}")
    return value
