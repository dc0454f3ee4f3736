"""Lays a conversation out with one template, so that the prompt shows all of its text."""

import re
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any

from colibri_py.errors import CheckpointError, InputError
from colibri_py.text.chat.control_marks import ControlMarks
from colibri_py.text.chat.conversation import Conversation, Message, PastCall
from colibri_py.text.chat.instructions import closing_instructions
from colibri_py.text.chat.request import Think
from colibri_py.text.chat.reshaping import shapes, with_tools_as_text
from colibri_py.text.chat.templates.effort import (
    EFFORT,
    SWITCHES,
    Variables,
    find_levels,
    nearest_level,
)
from colibri_py.text.chat.templates.files import TemplateSource
from colibri_py.text.chat.templates.template import GLOBALS, Template, TemplateOverrun
from colibri_py.text.json_text import to_json
from colibri_py.text.replies.template_parser import END_THINK, RESPONSE, THINK, TOOL_CALL
from colibri_py.text.tokenizers.base import Tokenizer
from colibri_py.text.tokenizers.config import TokenizerConfig

# Not for a request to set. A `role` may complete the spelling of a control token.
_RESERVED = {"messages", "tools", "add_generation_prompt", "role", EFFORT, *SWITCHES, *GLOBALS}
_QUESTION = [Message("user", ["?"])]
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "?",
        "parameters": {"type": "object", "properties": {}, "required": []},
    },
}


class TemplateLayout:
    """A template, and what trying it shows that it can do.

    Given a `no_tools` reason, it refuses tools, and shows the calls of a history as text.
    A family's own syntax may override `_think_variables`, `_described` and `_continued`.
    """

    def __init__(
        self,
        source: TemplateSource,
        config: TokenizerConfig,
        tokenizer: Tokenizer,
        marks: ControlMarks,
        name: str = "",
        no_tools: str = "",
    ) -> None:
        self._marks = marks
        self._template = Template(source.text, source.path, marks)
        self._name = name or f"the chat template in {source.path.name}"
        self._no_tools = no_tools
        self._named_tokens = {key: marks.mark(text) for key, text in config.named_tokens.items()}
        # Granite's template shows only the content, so calls go there as the model wrote them.
        self._calls_in_content = (
            "tool_calls" not in source.text and TOOL_CALL in tokenizer.control_ids
        )
        self._tracer = secrets.token_hex(8)
        # Granite 3.3 has no tokens for these tags, and writes them in plain letters.
        self.spells_thinking = THINK in source.text and THINK not in tokenizer.control_ids
        self.wraps_answer = self.spells_thinking and RESPONSE in source.text
        self.thinks = THINK in source.text or bool({EFFORT, *SWITCHES} & self._template.variables)

    def write(self, conversation: Conversation) -> str:
        """The prompt, with the template's own control tokens marked."""
        tools = self._offered_tools(conversation)
        messages = [_with_declared_tools(message) for message in conversation.messages]
        if self._no_tools:
            messages = with_tools_as_text(messages)
        instructions = closing_instructions(conversation, has_tools=bool(tools))
        messages += [Message("system", [text]) for text in instructions]
        wishes = {
            key: value
            for key, value in conversation.template_variables.items()
            if key in self._template.variables - _RESERVED and not key.endswith("_token")
        }
        variables = {"tools": tools or None, **self._think_variables(conversation.think)}
        try:
            prompt = self._write_whole(messages, wishes | variables)
        except CheckpointError as error:
            if wishes:
                raise InputError(f"with these chat_template_kwargs, {error}") from None
            raise
        return self._continued(prompt, conversation.unfinished)

    def _continued(self, prompt: str, unfinished: Message | None) -> str:
        """The template would trim that message and close it, so it is added here."""
        if unfinished is None:
            return prompt
        if not prompt.rstrip().endswith(self._marks.mark(THINK)):
            return prompt + unfinished.text
        closing = self._marks.mark(END_THINK) if unfinished.text else ""
        return prompt + unfinished.reasoning + closing + unfinished.text

    def _write_whole(self, messages: list[Message], variables: Variables) -> str:
        failure: Exception | None = None
        for shape in shapes(messages, keep_system=self._refuses_opening(messages)):
            try:
                if not self._shows_messages or self._shows_all(shape, variables):
                    return self._render(shape, variables)
            except TemplateOverrun:
                raise
            except (InputError, CheckpointError) as error:
                failure = failure or error
        raise failure or InputError(f"{self._name} leaves out a part of this conversation")

    def _refuses_opening(self, messages: list[Message]) -> bool:
        """A refusal of the system prompt stands: it comes at once, and the client can mend it."""
        if messages[0].role != "system":
            return False
        return self._try({}, [Message("system", ["?"]), *_QUESTION]) is None

    def _shows_all(self, messages: list[Message], variables: Variables) -> bool:
        """Renders with a numbered tracer in the place of each text and each call's name."""
        numbers = count()

        def tracer() -> str:
            return f"{self._tracer}{next(numbers)}x"

        traced = [
            Message(
                message.role,
                [tracer()] if any(map(str.strip, message.parts)) else [],
                message.name,
                message.reasoning[:1],
                [replace(call, name=tracer()) for call in message.calls],
                message.tool_call_id,
            )
            for message in messages
        ]
        shown = re.findall(rf"{self._tracer}(\d+)x", self._render(traced, variables))
        return len(set(shown)) == next(numbers)

    @cached_property
    def _shows_messages(self) -> bool:
        """Where even a lone question leaves no trace, tracers can tell nothing."""
        prompt = self._try({}, [Message("user", [self._tracer])])
        return prompt is None or self._tracer in prompt

    def _offered_tools(self, conversation: Conversation) -> list[dict[str, Any]]:
        """They stay whatever `tool_choice` says, since they come first in the prompt."""
        if conversation.tool_choice == "required" and not conversation.tools:
            raise InputError("tool_choice requires a call, but there are no tools")
        if not conversation.tools or (not self._no_tools and self._shows_tools):
            return conversation.tools
        if conversation.tool_choice == "none":
            return []
        raise InputError(self._no_tools or f"{self._name} does not support tools")

    @cached_property
    def _shows_tools(self) -> bool:
        with_tool = self._try({"tools": [_TOOL]})
        return with_tool is None or with_tool != self._try({"tools": None})

    def _think_variables(self, think: Think | None) -> Variables:
        if think is not None and self.thinks:
            return self._levels[nearest_level(think, self._levels.keys())]
        if think not in (None, "off"):
            raise InputError(f"{self._name} has no thinking mode, so think cannot be {think!r}")
        return {}

    @cached_property
    def _levels(self) -> dict[Think, Variables]:
        def try_with(variables: Variables) -> str | None:
            prompt = self._try(variables)
            return prompt and self._marks.unmark(prompt)

        return find_levels(self._template.variables, try_with)

    def _try(self, variables: Variables, messages: list[Message] = _QUESTION) -> str | None:
        """The prompt for a short chat, or None if it is refused both without a tool and with."""
        for tools in (None, [_TOOL]):
            try:
                return self._render(messages, {"tools": tools} | variables)
            except TemplateOverrun:
                raise
            except (InputError, CheckpointError):
                continue
        return None

    def _render(self, messages: list[Message], variables: Variables) -> str:
        fixed = {"messages": list(self._described(messages)), "add_generation_prompt": True}
        absent = {"tools": None, "documents": None}
        return self._template.render(absent | variables | self._named_tokens | fixed)

    def _described(self, messages: list[Message]) -> Iterator[dict[str, Any]]:
        """Messages as templates expect them: content is a string, and no other field is empty.

        Clients and proxies rewrite the ids of calls, so these are numbered afresh.
        """
        fresh_ids = (f"call{number:05}" for number in count(1))
        ids: dict[str, str] = {}
        for message in messages:
            described: dict[str, Any] = {"role": message.role, "content": message.text}
            if message.name:
                described["name"] = message.name
            if message.reasoning:
                described["reasoning_content"] = message.reasoning
            if message.tool_call_id:
                described["tool_call_id"] = ids.get(message.tool_call_id) or next(fresh_ids)
            calls = []
            for call in message.calls:
                ids[call.id] = next(fresh_ids)
                calls.append({"id": ids[call.id], "type": "function", "function": _function(call)})
            if calls:
                described["tool_calls"] = calls
            if calls and self._calls_in_content:
                written = to_json([call["function"] for call in calls])
                described["content"] += self._marks.mark(TOOL_CALL) + written
            yield described


def _function(call: PastCall) -> dict[str, Any]:
    """Templates walk through the arguments, so those that are no object are put inside one."""
    parsed = call.parsed_arguments()
    return {"name": call.name, "arguments": {"input": call.arguments} if parsed is None else parsed}


def _with_declared_tools(message: Message) -> Message:
    if not message.tools:
        return message
    texts = [message.text, f"These tools are available too: {to_json(message.tools)}"]
    return replace(message, parts=["\n\n".join(filter(None, texts))], tools=())
