"""The requests of the Responses API."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from colibri_py.errors import InputError
from colibri_py.options import MOST_LOGPROBS
from colibri_py.server.body import Json
from colibri_py.server.effort import Effort
from colibri_py.server.fields import FewStopCharacters, only_supported
from colibri_py.server.formats import wanted_format
from colibri_py.server.responses.history import Input, messages_of
from colibri_py.server.responses.replies import ResponseReply
from colibri_py.server.responses.tools import Tool, Toolbox
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.content import refuse_media, strict_json
from colibri_py.text.chat.length import check_entries
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.schema import Each, Schema

_log = logging.getLogger(__name__)

_STORED = ("previous_response_id", "conversation", "prompt")
# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "context_management": ([],),
    "moderation": (),
    "image": (),
    # These belong to chat completions.
    "messages": (),
    "n": (1,),
    "logprobs": (False,),
    "response_format": (),
    "continue_final_message": (False,),
}
# The fields that a response repeats, with what it says where the request has none.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "reasoning", "temperature", "top_p")),
    "metadata": {},
    "parallel_tool_calls": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_logprobs": 0,
}


def read_response(body: Json, model: ServedModel) -> ResponseReply:
    lists = body.get("input"), body.get("tools")
    check_entries(sum(len(each) for each in lists if isinstance(each, list)), model.context)
    request = _Request.read(body)
    toolbox = Toolbox([*request.tools, *(tool for entry in request.input for tool in entry.tools)])
    text_format = request.text.response_format() if request.text else None
    chat = request.chat(toolbox, wanted_format(body, text_format, "text.format"))
    _check_question(body["input"], chat)
    limit = {"max_tokens": request.max_output_tokens} if request.max_output_tokens else {}
    options = sampling_options(body | limit, model, stop=request.stop)
    if request.top_logprobs or "message.output_text.logprobs" in request.include:
        options["logprobs"] = request.top_logprobs
    stream = model.chat(chat, options)
    for warning in request.warnings(toolbox):
        _warn_once(warning)
    return ResponseReply(
        stream,
        model.name,
        streamed=request.stream,
        callees=toolbox.callees,
        settings=_settings(body),
    )


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"]


class _Text(Schema):
    format: Json = {"type": "text"}
    verbosity: str = "medium"

    def response_format(self) -> Json:
        kind = _Format.read(self.format, "text.format").type
        if kind == "text" or (kind == "json_object" and self.format.get("schema") is None):
            return {"type": kind}
        if not isinstance(self.format.get("schema"), dict):
            raise InputError("text.format.schema must be an object")
        described = {k: v for k, v in self.format.items() if k != "type"}
        return {"type": "json_schema", "json_schema": described}


class _Request(Effort):
    input: Input
    instructions: str = ""
    tools: Each[Tool] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = {}
    text: _Text | None = None
    include: Each[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] = 0
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    stop: Annotated[Any, FewStopCharacters] = None
    stream: bool = False

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in _STORED:
            if fields.get(name) is not None:
                raise InputError(
                    f"{name} is not supported, as this server stores nothing: "
                    "send the whole conversation in input"
                )
        return only_supported(fields, _UNSUPPORTED)

    def chat(self, toolbox: Toolbox, response_format: Json | None) -> ChatRequest:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := [*system, *messages_of(self.input)]):
            raise InputError("input is empty: it needs at least one message")
        tools, tool_choice = toolbox.offer(self.tool_choice)
        return ChatRequest(
            messages=messages,
            tools=tools,
            think=self.think_level(),
            tool_choice=tool_choice,
            response_format=response_format,
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.template_variables(),
        )

    def warnings(self, toolbox: Toolbox) -> Iterator[str]:
        """What agents send unasked, so that a refusal would stop them. It quotes no client."""
        for kind in sorted(toolbox.left_out):
            yield f"a built-in tool ({kind}) is left out, as only the client's own can be offered"
        if toolbox.has_grammar:
            yield "a custom tool's grammar is shown to the model, but not enforced"
        if self.text and self.text.verbosity != "medium":
            yield "text.verbosity has no effect"
        if self.truncation == "auto":
            yield "truncation has no effect: an input beyond the context is refused"
        for name, usual in (("context", "auto"), ("mode", "standard"), ("experimental", {})):
            if self.reasoning.get(name) not in (None, usual):
                yield f"reasoning.{name} has no effect"


@cache
def _warn_once(warning: str) -> None:
    """An agent sends the same fields with every turn."""
    _log.warning("/v1/responses: %s", warning)


def _check_question(items: object, chat: ChatRequest) -> None:
    """An image in the newest question is refused, unless it passes on a tool's screenshot."""
    match items:
        case [*_, {"role": "user", "content": list(parts)}]:
            if all(message["role"] != "tool" for message in chat.messages[-2:]):
                refuse_media(parts)


def _settings(body: Json) -> str:
    given = {name: body[name] for name in _REPEATED if body.get(name) is not None}
    tools = [t for t in body.get("tools") or [] if t["type"] in ("function", "custom", "namespace")]
    fixed = {"store": False, "previous_response_id": None, "truncation": "disabled"}
    return strict_json(_REPEATED | given | {"tools": tools} | fixed, "the request")
