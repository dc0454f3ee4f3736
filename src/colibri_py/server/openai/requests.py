"""The requests of OpenAI's API."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator

from colibri_py.errors import InputError
from colibri_py.server.body import Json
from colibri_py.server.effort import Effort
from colibri_py.server.fields import FewStopCharacters, only_supported
from colibri_py.server.openai.replies import ChatReply, CompletionReply
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.json_text import described
from colibri_py.text.schema import Each, Schema, needed

# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "echo": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "audio": (),
    "functions": ([],),
    "web_search_options": (),
}


def read_chat(body: Json, model: ServedModel) -> ChatReply:
    request = _Chat.read(body)
    options = sampling_options(body, model.context, stop=request.stop)
    return ChatReply(
        model.chat(request.chat(), options),
        model.name,
        streamed=request.stream,
        single_call=not request.parallel_tool_calls,
        with_usage=request.wants_usage,
    )


def read_completion(body: Json, model: ServedModel) -> CompletionReply:
    request = _Completion.read(body)
    options = sampling_options(body, model.context, stop=request.stop)
    return CompletionReply(
        model.complete(request.prompt, options),
        model.name,
        streamed=request.stream,
        with_usage=request.wants_usage,
    )


class _StreamOptions(Schema):
    include_usage: bool = False


class _Request(Schema):
    stop: Annotated[Any, FewStopCharacters] = None
    stream: bool = False
    stream_options: _StreamOptions | None = None

    @property
    def wants_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage


def _function_tool(tool: Json) -> Json:
    if (kind := tool.get("type", "function")) != "function":
        raise InputError(f"tools of type {described(kind)} are not supported, only functions")
    return tool


class _Chat(_Request, Effort):
    """A `ChatRequest` has this API's shapes, so rendering checks what is passed on as it came."""

    messages: list[Any]
    tools: Each[Annotated[Json, AfterValidator(_function_tool)]] = []
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    response_format: Json | None = None

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        return only_supported(fields, _UNSUPPORTED)

    def chat(self) -> ChatRequest:
        return ChatRequest(
            messages=self.messages,
            tools=self.tools,
            think=self.think_level(),
            tool_choice=self.tool_choice,
            response_format=self.response_format,
            template_variables=self.template_variables(),
        )


def _one_prompt(value: object) -> str | list[int]:
    match value:
        case [str() | list(), _, *_]:
            raise InputError("several prompts in one request are not supported")
        case [str() | list() as prompt] | (str() | list() as prompt):
            return prompt
    raise needed("a string or a list of token ids")


class _Completion(_Request):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        # Here logprobs is a count, and 0 still asks for those of the chosen tokens.
        return only_supported(fields, _UNSUPPORTED | {"logprobs": ()})
