"""Kimi K3's chat format. The wording of the instructions is Moonshot AI's, and must not change."""

import json
from collections.abc import Sequence
from pathlib import Path

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.conversation import UNKNOWN_TOOL, Conversation, Message, PastCall
from colibri_py.text.chat.length import check_length, count_tokens
from colibri_py.text.chat.reading import read_conversation
from colibri_py.text.chat.request import ChatFormat, ChatRequest, require_tokens
from colibri_py.text.chat.xtml import CLOSE, END_OF_MESSAGE, OPEN, SEP, XtmlWriter
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.json_text import scan_members
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.replies.xtml_parser import XtmlParser
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig

_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
_MORE_TOOLS = (
    "## New Tools Available\n"
    "The system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICES = {
    "required": (
        "The system is invoked with `tool_choice=required`.\n"
        "You MUST call tools in the next message."
    ),
    "none": (
        "The system is invoked with `tool_choice=none`.\n"
        "You MUST NOT call any tools in the next message."
    ),
}
_RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any "
    "additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n"

_ARGUMENT_TYPES = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
}


def load_format(
    family: ChatFacts, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> ChatFormat:
    """Chats are written in XTML, whatever template the folder has."""
    require_tokens((OPEN, CLOSE, SEP, END_OF_MESSAGE), tokenizer, config.path, family.name)
    return XtmlFormat(tokenizer)


class XtmlFormat:
    """The `ChatFormat` of Kimi K3. It thinks at `max` by default."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = tokenizer.stop_ids | {tokenizer.control_ids[END_OF_MESSAGE]}

    def render(self, request: ChatRequest) -> list[int]:
        writer = self._write(request)
        size = sum(len(part) if isinstance(part, str) else 1 for part in writer.segments)
        check_length(writer.segments, size, self._tokenizer, request.context)
        return writer.ids

    def count(self, request: ChatRequest) -> int:
        return count_tokens(self._write(request).segments, self._tokenizer)

    def _write(self, request: ChatRequest) -> XtmlWriter:
        conversation = read_conversation(request, self._tokenizer, thinks=True)
        thinking = conversation.think != "off"
        writer = XtmlWriter(self._tokenizer)
        if conversation.tools:
            _write_instruction(writer, "tool-declare", _TOOLS + _json_block(conversation.tools))
        if thinking:
            effort = "high" if conversation.think == "medium" else conversation.think or "max"
            _write_instruction(writer, "thinking-effort", _EFFORT.format(effort))
        _write_messages(writer, conversation.messages, thinking)
        _write_constraints(writer, conversation)
        writer.open("message", role="assistant")
        _write_opening(writer, conversation.unfinished, thinking)
        return writer

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        may_call = request.tool_choice != "none"
        return XtmlParser(self._tokenizer, self._first_channel(request), may_call=may_call)

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.enforce.xtml_turn import XtmlTurn

        chat = read_conversation(request, self._tokenizer, thinks=True)
        tools = [*chat.tools, *(tool for message in chat.messages for tool in message.tools)]
        return XtmlTurn(self._tokenizer, Demands.of(chat, tools), self._first_channel(request))

    def _first_channel(self, request: ChatRequest) -> str:
        if request.continue_final_message:
            unfinished = read_conversation(request, self._tokenizer, thinks=True).unfinished
            if unfinished and unfinished.text:
                return "response"
        return "response" if request.think == "off" else "think"


def _write_opening(writer: XtmlWriter, unfinished: Message | None, thinking: bool) -> None:
    """As much of the reply as is given. One that has no answer yet is still thinking."""
    given = unfinished or Message("assistant", [])
    thought = [given.reasoning] if given.reasoning else []
    if thinking and not given.text:
        writer.open("think")
        writer.text(*thought)
        return
    if thinking:
        with writer.element("think"):
            writer.text(*thought)
    writer.open("response")
    writer.text(*given.parts)


def _json_block(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return f"```json\n{text}\n```"


def _write_instruction(writer: XtmlWriter, kind: str, text: str) -> None:
    with writer.message(role="system", type=kind):
        writer.text(text)


def _write_constraints(writer: XtmlWriter, conversation: Conversation) -> None:
    if conversation.tool_choice != "auto":
        text = _TOOL_CHOICES[conversation.tool_choice]
        if conversation.required_tool:  # The format has no words of its own for this.
            text += f"\nYou MUST call `{conversation.required_tool}`, and no other tool."
        _write_instruction(writer, "tool-choice", text)
    if (wanted := conversation.response_format) and wanted.is_json:
        text = _RESPONSE_FORMAT.format(wanted.type)
        if wanted.schema is not None:
            text += _SCHEMA + _json_block(wanted.schema)
        _write_instruction(writer, "response-format", text)


def _write_messages(writer: XtmlWriter, messages: list[Message], thinking: bool) -> None:
    calls: Sequence[PastCall] = ()  # of the latest assistant message
    results = 0  # tool messages since then
    for message in messages:
        if message.role == "tool":
            name = message.name or (calls[results].name if results < len(calls) else UNKNOWN_TOOL)
            results += 1
            with writer.message(role="tool", tool=name, index=str(results)):
                writer.text(*message.parts)
            continue
        _write_turn(writer, message, thinking)
        if message.role == "assistant":
            calls, results = message.calls, 0


def _write_turn(writer: XtmlWriter, message: Message, thinking: bool) -> None:
    if message.tools:
        _write_instruction(writer, "tool-declare", _MORE_TOOLS + _json_block(message.tools))
        if not message.text:
            return
    name = {"name": message.name} if message.name else {}
    with writer.message(role=message.role, **name):
        if message.role == "assistant":
            _write_reply(writer, message, thinking)
        else:
            writer.text(*message.parts)


def _write_reply(writer: XtmlWriter, message: Message, thinking: bool) -> None:
    if thinking:
        with writer.element("think"):
            if message.reasoning.strip():
                writer.text(message.reasoning)
    with writer.element("response"):
        writer.text(*message.parts)
    if message.calls:
        with writer.element("tools"):
            for index, call in enumerate(message.calls, start=1):
                with writer.element("call", tool=call.name, index=str(index)):
                    _write_arguments(writer, call)


def _write_arguments(writer: XtmlWriter, call: PastCall) -> None:
    if call.parsed_arguments() is None:
        with writer.element("json", type="object"):
            writer.text(call.arguments)
        return
    # Values keep their spelling (1e2 stays 1e2), so a replayed call is what the model wrote.
    members = list(scan_members(call.arguments))
    for (key, _), (value, spelling) in zip(members[::2], members[1::2], strict=True):
        with writer.element("argument", key=key, type=_ARGUMENT_TYPES[type(value)]):
            writer.text(value if isinstance(value, str) else spelling)
