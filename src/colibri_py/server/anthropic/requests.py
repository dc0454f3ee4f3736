"""The requests of Anthropic's API."""

import json
from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal

from colibri_py.errors import InputError
from colibri_py.server.anthropic.messages import Texts, Turn, blocks_of, system_messages
from colibri_py.server.anthropic.replies import MessageReply
from colibri_py.server.body import Json
from colibri_py.server.effort import Effort
from colibri_py.server.fields import FewStopCharacters, only_supported
from colibri_py.server.formats import wanted_format
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.content import refuse_media
from colibri_py.text.chat.length import check_entries
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.schema import Each, Schema

# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "mcp_servers": ([],),
    **dict.fromkeys(("container", "compaction", "thread", "resumption"), ()),
    "n": (1,),
    "stop": ([], ""),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "response_format": ({"type": "text"},),
}


def read_message(body: Json, model: ServedModel) -> MessageReply:
    lists = body.get("messages"), body.get("tools")
    check_entries(sum(len(each) for each in lists if isinstance(each, list)), model.context)
    request = _Message.read(body)
    chat, last = request.chat(model.think), body["messages"][-1]
    if last["role"] == "user" and "tool" not in (m["role"] for m in chat.messages[-2:]):
        refuse_media(blocks_of(last["content"]))
    options = sampling_options(body, model, stop=request.stop_sequences)
    return MessageReply(model.chat(chat, options), model.name, streamed=request.stream)


def count_message_tokens(body: Json, model: ServedModel) -> int:
    return model.count_tokens(_Prompt.read(body).chat(model.think))


class _Tool(Schema):
    type: Literal["custom"] = "custom"  # The others are built into Anthropic's servers.
    name: str
    description: str = ""
    input_schema: Json
    input_examples: list[Any] = []
    strict: bool = False

    def tool(self) -> Json:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        text = "\n".join(filter(None, (self.description, *examples)))
        description = {"description": text} if text else {}
        function: Json = {"name": self.name, **description, "parameters": self.input_schema}
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


class _ToolChoice(Schema):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return fields or {"type": "auto"}

    def choice(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InputError("tool_choice.name is missing")
        return {"function": {"name": self.name}}


class _OutputConfig(Schema):
    effort: str | None = None
    format: Json = {}


class _ContextManagement(Schema):
    edits: Each[Json] = []

    def check(self) -> None:
        """The history is never edited. Claude Code asks for an edit that keeps everything."""
        for index, edit in enumerate(self.edits):
            if edit.get("keep") not in ("all", {"type": "all"}):
                raise InputError(
                    f"context_management.edits[{index}] is not supported: leave it out"
                )


class _Prompt(Effort):
    """The fields that make the prompt, which are all that counting its tokens takes."""

    messages: Each[Turn]
    system: Texts = []
    tools: Each[_Tool] = []
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Json = {}  # the older place of `output_config.format`
    context_management: _ContextManagement | None = None

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return only_supported(fields, _UNSUPPORTED)

    def chat(self, default_think: Think | None) -> ChatRequest:
        if not self.messages:
            raise InputError("messages is empty: a chat needs at least one")
        if self.context_management:
            self.context_management.check()
        output = self.output_config or _OutputConfig.read({})
        own_format = _response_format(output.format or self.output_format)
        choice = self.tool_choice or _ToolChoice.read({})
        messages = [*system_messages(self.system), *chain.from_iterable(self.messages)]
        return ChatRequest(
            messages=messages,
            tools=[tool.tool() for tool in self.tools],
            think=self.think_level(output.effort) or default_think or "off",
            tool_choice=choice.choice(),
            response_format=wanted_format(dict(self), own_format, "output_config.format"),
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_variables=self.template_variables(),
        )


class _Message(_Prompt):
    stop_sequences: Annotated[list[Any], FewStopCharacters] = []
    stream: bool = False


def _response_format(wanted: Json) -> Json | None:
    if not wanted:
        return None
    if not isinstance(schema := wanted.get("schema"), dict):
        raise InputError("output_config.format.schema must be an object")
    return {"type": "json_schema", "json_schema": {"schema": schema}}
