"""Writes a conversation for Inkling. The fixed words and the efforts are its makers'."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from colibri_py.errors import InputError
from colibri_py.text.chat.conversation import Conversation, Message, PastCall
from colibri_py.text.chat.instructions import closing_instructions
from colibri_py.text.syntaxes.inkling.tokens import (
    CALL,
    DECLARATION,
    END_MESSAGE,
    END_TURN,
    MODEL,
    SYSTEM,
    TEXT,
    THINKING,
    TOOL,
    USER,
)
from colibri_py.text.tokenizers.base import Segment, Tokenizer

_AUTHORS = {"system": SYSTEM, "user": USER, "assistant": MODEL, "tool": TOOL}
_EFFORTS = {"off": 0, "minimal": 0.1, "low": 0.2, "medium": 0.7, "high": 0.9, "max": 0.99}


class _Block(NamedTuple):
    """What the format calls a message. One turn is several."""

    author: str
    kind: str
    content: str
    name: str = ""


def effort_of(chat: Conversation) -> float:
    """The model takes any effort in its range, and so a request may be finer than our levels."""
    wish = chat.template_variables.get("reasoning_effort")
    if chat.think == "off":
        return 0
    if isinstance(wish, int | float):
        if isinstance(wish, bool) or not 0 <= wish <= _EFFORTS["max"]:
            raise InputError("chat_template_kwargs.reasoning_effort must be from 0 to 0.99")
        return wish or 0  # which is written without a point
    return _EFFORTS[wish if wish in ("minimal", "medium") else chat.think or "high"]


def open_kind(chat: Conversation) -> str | None:
    """The kind of content in which the prompt ends, or None if the model is to choose."""
    if chat.unfinished is None:
        return None
    return TEXT if chat.unfinished.text else THINKING


def write_prompt(chat: Conversation, tokenizer: Tokenizer) -> list[Segment]:
    ids = tokenizer.control_ids
    segments: list[Segment] = []
    for block in _history(chat):
        if block is None:
            segments.append(ids[END_TURN])
        else:
            author, kind, content, name = block
            segments += ids[author], name, ids[kind], content, ids[END_MESSAGE]
    segments.append(ids[MODEL])
    if given := chat.unfinished:
        if given.reasoning:
            segments += ids[THINKING], given.reasoning
        if given.reasoning and given.text:
            segments += ids[END_MESSAGE], ids[MODEL]
        if given.text:
            segments += ids[TEXT], given.text
    return segments


def call_opening(name: str) -> str:
    """All of a call's JSON that comes before its arguments."""
    return f'{{"name":{compact_json(name)},"args":'


def compact_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _history(chat: Conversation) -> Iterator[_Block | None]:
    """None stands where the model ended a turn."""
    if chat.tools:
        yield _declaration(chat.tools)
    opening = list(takewhile(lambda message: message.role == "system", chat.messages))
    effort = Message("system", [f"Thinking effort level: {effort_of(chat)}"])
    called: dict[str, str] = {}  # each tool's name, by the id of its call
    for message in (*opening, effort, *chat.messages[len(opening) :]):
        called |= {call.id: call.name for call in message.calls if call.id}
        is_result = message.role == "tool"
        name = message.name or called.get(message.tool_call_id, "") if is_result else ""
        yield from _blocks(message, name)
        if message.role == "assistant":
            yield None
    has_tools = bool(chat.tools) or any(message.tools for message in chat.messages)
    for instruction in closing_instructions(chat, has_tools=has_tools):
        yield _Block(SYSTEM, TEXT, instruction)


def _blocks(message: Message, name: str) -> Iterator[_Block]:
    if message.tools:
        yield _declaration(message.tools)
    if message.reasoning:
        yield _Block(MODEL, THINKING, message.reasoning)
    texts = list(filter(None, message.parts))
    if not (texts or message.tools or message.reasoning or message.calls):
        texts = [""]
    for text in texts:
        yield _Block(_AUTHORS[message.role], TEXT, text, name)
    yield from map(_call, message.calls)


def _declaration(tools: Sequence[dict[str, Any]]) -> _Block:
    def spec(tool: dict[str, Any]) -> dict[str, Any]:
        function = tool.get("function", tool)
        return {
            "name": function["name"],
            "description": function.get("description") or "",
            "parameters": function.get("parameters") or {},
            "type": tool.get("type") or "function",
        }

    return _Block(SYSTEM, DECLARATION, compact_json([*map(spec, tools)]), "tool_declare")


def _call(call: PastCall) -> _Block:
    """Arguments are always an object, so those that are none are put inside one."""
    parsed = call.parsed_arguments()
    arguments = compact_json({"input": call.arguments} if parsed is None else parsed)
    return _Block(MODEL, CALL, f"{call_opening(call.name)}{arguments}}}", call.name)
