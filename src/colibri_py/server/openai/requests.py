"""The requests of OpenAI's API."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator

from colibri_py.errors import InputError
from colibri_py.generate.stream import Stream
from colibri_py.options import MOST_LOGPROBS
from colibri_py.server.body import Json
from colibri_py.server.effort import Effort
from colibri_py.server.fields import FewStopCharacters, only_supported
from colibri_py.server.formats import wanted_format
from colibri_py.server.openai.choices import ChatChoice, Choice, TextChoice
from colibri_py.server.openai.replies import Choices
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.request import ChatRequest
from colibri_py.text.json_text import described
from colibri_py.text.schema import Each, Schema, needed

_MOST_CHOICES = 128  # of a request: `n` times its prompts
_MOST_HELD_TOKENS = 250_000  # beside twice the context, for all the prompts of a request

# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "suffix": ("",),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    **dict.fromkeys(("audio", "web_search_options", "moderation"), ()),
    # These belong to Anthropic's API, the Responses API and Ollama's.
    "stop_sequences": ([],),
    "output_config": ({},),
    "max_output_tokens": (),
    "format": ("",),
}
_NOT_IN_CHATS = _UNSUPPORTED | {
    "echo": (False,),
    "add_special_tokens": (False,),
    "skip_special_tokens": (True,),
}
_NOT_IN_COMPLETIONS = _UNSUPPORTED | {
    "top_logprobs": (0,),
    "tools": ([],),
    "add_special_tokens": (True,),
    "skip_special_tokens": (False,),
}


def read_chat(body: Json, model: ServedModel) -> Choices:
    request = _Chat.read(body)
    options = sampling_options(body, model, stop=request.stop)
    if request.logprobs:
        options["logprobs"] = request.top_logprobs
    elif request.top_logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    chat = request.chat(wanted_format(body, request.response_format, "response_format"))
    made = (model.chat(chat, each) for each in model.for_choices(options, request.n))
    streams = _within_limit(made, model.context)
    choices = [ChatChoice(stream, with_logprobs=request.logprobs) for stream in streams]
    return request.reply(choices, model)


def read_completion(body: Json, model: ServedModel) -> Choices:
    request = _Completion.read(body)
    if (count := request.n * len(request.prompt)) > _MOST_CHOICES:
        raise InputError(f"n times the prompts must be at most {_MOST_CHOICES}, got {count}")
    options = sampling_options(body, model, stop=request.stop)
    wanted = wanted_format(body, request.response_format, "response_format")
    is_only_echo = request.echo and options.get("max_tokens") == 0
    if is_only_echo:
        options["max_tokens"] = 1  # The prompt's pass yields it at no cost, and it is left out.
    weight = 1
    if request.logprobs is not None:
        options |= {"logprobs": request.logprobs, "prompt_logprobs": request.echo}
        weight += request.logprobs if request.echo else 0
    made = (
        model.complete(prompt, each, wanted)
        for prompt in request.prompt
        for each in model.for_choices(options, request.n)
    )
    choices = [
        TextChoice(
            stream,
            model.token_bytes,
            echo=request.prompt[index // request.n] if request.echo else None,
            with_logprobs=request.logprobs is not None,
            is_only_echo=is_only_echo,
        )
        for index, stream in enumerate(_within_limit(made, model.context, weight))
    ]
    return request.reply(choices, model)


def _within_limit(made: Iterable[Stream], context: int, weight: int = 1) -> list[Stream]:
    """Each stream holds its own prompt, and `weight` entries for each token of it."""
    most, held, streams = _MOST_HELD_TOKENS + 2 * context, 0, []
    for stream in made:
        held += weight * len(stream.prompt_ids)
        if held > most:
            raise InputError(
                f"the prompts of all the choices, with their logprobs, come to more than {most} "
                "tokens: ask for a lower n, fewer prompts or fewer logprobs"
            )
        streams.append(stream)
    return streams


def _count(least: int, most: int) -> PlainValidator:
    def check(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            raise needed(f"an integer from {least} to {most}")
        return value

    return PlainValidator(check)


_TopCount = Annotated[int, _count(0, MOST_LOGPROBS)]


class _StreamOptions(Schema):
    include_usage: bool = False


class _Request(Schema):
    stop: Annotated[Any, FewStopCharacters] = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Annotated[int, _count(1, _MOST_CHOICES)] = 1
    response_format: Json | None = None

    def reply(self, choices: Sequence[Choice], model: ServedModel) -> Choices:
        with_usage = self.stream_options is not None and self.stream_options.include_usage
        return Choices(
            choices, model.name, per_prompt=self.n, streamed=self.stream, with_usage=with_usage
        )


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
    continue_final_message: bool = False
    logprobs: bool = False
    top_logprobs: _TopCount = 0

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        implied = {
            "best_of": (fields.get("n") or 1,),
            "add_generation_prompt": (not fields.get("continue_final_message"),),
        }
        if isinstance(text := fields.get("text"), dict):
            only_supported(text, {"format": ({"type": "text"},)}, "text.")
        return only_supported(fields, _NOT_IN_CHATS | implied)

    def chat(self, response_format: Json | None) -> ChatRequest:
        return ChatRequest(
            messages=self.messages,
            tools=self.tools,
            think=self.think_level(),
            tool_choice=self.tool_choice,
            response_format=response_format,
            continue_final_message=self.continue_final_message,
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.template_variables(),
        )


def _prompts(value: Any) -> list[str | list[int]]:
    """The model checks the ids."""
    are_several = isinstance(value, list) and value and isinstance(value[0], str | list)
    prompts = list(value) if are_several else [value]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise needed("a string, a list of token ids, or a list of either")
    return prompts


class _Completion(_Request):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    echo: bool = False
    logprobs: _TopCount | None = None  # 0 still asks for those of the chosen tokens

    @classmethod
    def prepare(cls, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        only_supported(fields, _NOT_IN_COMPLETIONS | {"best_of": (fields.get("n") or 1,)})
        return {**fields, "logprobs": None} if fields.get("logprobs") is False else fields
