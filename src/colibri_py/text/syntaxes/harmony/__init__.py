"""OpenAI's harmony format, in which gpt-oss chats. The folder's template writes the prompt."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from colibri_py.models.chat_facts import ChatFacts
from colibri_py.text.chat.conversation import Conversation, Message
from colibri_py.text.chat.request import ChatFormat, ChatRequest, Think
from colibri_py.text.chat.reshaping import one_call_at_a_time
from colibri_py.text.chat.templates.choice import load_template_format
from colibri_py.text.chat.templates.effort import EFFORT, Variables
from colibri_py.text.chat.templates.files import TemplateSource
from colibri_py.text.chat.templates.format import TemplateFormat
from colibri_py.text.chat.templates.layout import TemplateLayout
from colibri_py.text.chat.tools import read_tools
from colibri_py.text.enforce.enforcer import Turn
from colibri_py.text.json_text import to_json
from colibri_py.text.replies.pieces import ReplyParser
from colibri_py.text.syntaxes.harmony.parser import (
    ANALYSIS,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END_MESSAGE,
    FINAL,
    MESSAGE,
    START,
    HarmonyParser,
)
from colibri_py.text.tokenizers.base import Tokenizer, decode
from colibri_py.text.tokenizers.config import TokenizerConfig

# The format has no level for `off`, so the prompt then skips the analysis itself.
_EFFORTS = {"off": "low", "low": "low", "medium": "medium", "high": "high", "max": "high"}
_NEXT_HEADER = f"{END_MESSAGE}{START}assistant"
# For each call, the published template searches all later messages for an answer. A long chat
# would take many seconds, so the search is given just one answer, if there is any to find.
_SEARCH = "for future_message in loop_messages[loop.index:]"
_SHORT_SEARCH = "for future_message in message.later_answers"


def load_format(
    family: ChatFacts, folder: Path, config: TokenizerConfig, tokenizer: Tokenizer
) -> ChatFormat | None:
    return load_template_format(family, folder, config, tokenizer, HarmonyFormat)


class HarmonyLayout(TemplateLayout):
    def __init__(self, source: TemplateSource, *rest: Any) -> None:
        super().__init__(replace(source, text=source.text.replace(_SEARCH, _SHORT_SEARCH)), *rest)

    def write(self, conversation: Conversation) -> str:
        messages = one_call_at_a_time([*map(self._with_preamble, conversation.messages)])
        tools = [*map(_printable, conversation.tools)]
        history = replace(conversation, messages=messages, tools=tools, unfinished=None)
        return super().write(history) + self._start_of_reply(conversation)

    def _start_of_reply(self, chat: Conversation) -> str:
        given = chat.unfinished or Message("assistant", [])
        thought = self._opening(ANALYSIS) + given.reasoning
        closed_thought = thought + self._marks.mark(_NEXT_HEADER)
        if given.text:
            channel = COMMENTARY if chat.tool_choice == "required" else FINAL
            return (closed_thought if given.reasoning else "") + self._opening(channel) + given.text
        if chat.think != "off":
            return thought if given.reasoning else ""
        has_tools = chat.tools or any(message.tools for message in chat.messages)
        if has_tools and chat.tool_choice != "none":
            return closed_thought  # The model has yet to choose between a call and an answer.
        return self._opening(FINAL)

    def _opening(self, channel: str) -> str:
        return self._marks.mark(f"{CHANNEL}{channel}{MESSAGE}")

    def _with_preamble(self, message: Message) -> Message:
        """The template has one place before a call, for reasoning or text, and refuses both."""
        if not (message.calls and message.text):
            return message
        between = self._marks.mark(_NEXT_HEADER) + self._opening(COMMENTARY)
        before = between.join(filter(None, [message.reasoning, message.text]))
        return replace(message, parts=[], reasoning=before)

    def _think_variables(self, think: Think | None) -> Variables:
        return {EFFORT: _EFFORTS[think]} if think else {}

    def _described(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        answers = (n for n, m in enumerate(messages) if m.role == "assistant" and not m.calls)
        last_answer = max(answers, default=-1)
        for place, described in enumerate(super()._described(messages)):
            described["later_answers"] = [{"role": "assistant"}] if place < last_answer else []
            if "reasoning_content" in described:
                described["thinking"] = described.pop("reasoning_content")
            yield described


class HarmonyFormat(TemplateFormat):
    layout_type = HarmonyLayout
    needed_tokens = (START, CHANNEL, CONSTRAIN, MESSAGE, END_MESSAGE)

    def parser(self, request: ChatRequest, prompt_ids: Sequence[int]) -> ReplyParser:
        names = [tool.get("function", tool)["name"] for tool in read_tools(request.tools, "tools")]
        may_call = request.tool_choice != "none"
        return HarmonyParser(self._tokenizer, self._channel(prompt_ids), names, may_call=may_call)

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        from colibri_py.text.enforce.demands import Demands
        from colibri_py.text.syntaxes.harmony.turn import HarmonyTurn

        chat = self._read(request)
        demands, channel = Demands.of(chat, chat.tools), self._channel(prompt_ids)
        return HarmonyTurn(self._tokenizer, demands, channel, may_think=chat.think != "off")

    def _channel(self, prompt_ids: Sequence[int]) -> str | None:
        """That of the body which the prompt ends in, or None if it ends in a header."""
        tokenizer = self._tokenizer
        backwards = reversed(range(len(prompt_ids)))
        controls = (place for place in backwards if tokenizer.is_control(prompt_ids[place]))
        last, before = next(controls, 0), next(controls, 0)
        if prompt_ids[last] != tokenizer.control_ids[MESSAGE]:
            return None
        return decode(tokenizer, prompt_ids[before + 1 : last])


def _printable(tool: dict[str, Any]) -> dict[str, Any]:
    """The template fails without OpenAI's wrapper or a description, and on some defaults."""
    function = json.loads(to_json(tool.get("function", tool)))
    function["description"] = function.get("description") or ""
    match function:
        case {"parameters": {"properties": dict(properties)}}:
            for schema in properties.values():
                has_choices = isinstance(schema, dict) and (
                    schema.get("enum") or schema.get("oneOf")
                )
                if has_choices and not isinstance(schema.get("default", ""), str):
                    schema["default"] = to_json(schema["default"])
    return {"type": "function", "function": function}
