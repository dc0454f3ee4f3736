"""The requests of Anthropic's API."""

from collections.abc import Mapping
from itertools import chain
from typing import Annotated, Any, Literal

from colibri_py.errors import InputError
from colibri_py.server.anthropic.messages import Texts, Turn, blocks_of, system_messages
from colibri_py.server.anthropic.replies import MessageReply
from colibri_py.server.body import Json
from colibri_py.server.effort import Effort
from colibri_py.server.fields import FewStopCharacters, only_supported
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.content import refuse_media
from colibri_py.text.chat.length import check_entries
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.schema import Each, Schema

_UNSUPPORTED: dict[str, tuple[object, ...]] = {"mcp_servers": ([],), "container": ()}


def read_message(body: Json, model: ServedModel) -> MessageReply:
    lists = body.get("messages"), body.get("tools")
    check_entries(sum(len(each) for each in lists if isinstance(each, list)), model.context)
    request = _Message.read(body)
    chat, last = request.chat(model.think), body["messages"][-1]
    if last["role"] == "assistant":
        raise InputError("continuing a last message of the assistant's is not supported")
    if last["role"] == "user" and "tool" not in (m["role"] for m in chat.messages[-2:]):
        refuse_media(blocks_of(last["content"]))
    options = sampling_options(body, model.context, stop=request.stop_sequences)
    choice = request.tool_choice
    return MessageReply(
        model.chat(chat, options),
        model.name,
        streamed=request.stream,
        single_call=choice is not None and choice.disable_parallel_tool_use,
    )


def count_message_tokens(body: Json, model: ServedModel) -> int:
    return model.count_tokens(_Prompt.read(body).chat(model.think))


class _Tool(Schema):
    type: Literal["custom"] = "custom"  # The others are built into Anthropic's servers.
    name: str
    description: str = ""
    input_schema: Json

    def tool(self) -> Json:
        description = {"description": self.description} if self.description else {}
        function = {"name": self.name, **description, "parameters": self.input_schema}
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


class _Prompt(Effort):
    """The fields that make the prompt, which are all that counting its tokens takes."""

    messages: Each[Turn]
    system: Texts = []
    tools: Each[_Tool] = []
    tool_choice: _ToolChoice | None = None
    output_config: _OutputConfig | None = None
    output_format: Json = {}  # the older place of `output_config.format`

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return only_supported(fields, _UNSUPPORTED)

    def chat(self, default_think: Think | None) -> ChatRequest:
        if not self.messages:
            raise InputError("messages is empty: a chat needs at least one")
        output = self.output_config or _OutputConfig.read({})
        return ChatRequest(
            messages=[*system_messages(self.system), *chain.from_iterable(self.messages)],
            tools=[tool.tool() for tool in self.tools],
            think=self.think_level(output.effort) or default_think or "off",
            tool_choice=self.tool_choice.choice() if self.tool_choice else "auto",
            response_format=_response_format(output.format or self.output_format),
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
