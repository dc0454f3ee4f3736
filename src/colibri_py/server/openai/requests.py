"""Reading the requests of OpenAI's API."""

from colibri_py.errors import InputError
from colibri_py.server.body import Json, objects, optional, refuse_unsupported, required
from colibri_py.server.effort import read_template_variables, read_think
from colibri_py.server.openai.replies import ChatReply, CompletionReply
from colibri_py.server.served_model import ServedModel, sampling_options
from colibri_py.text.chat.request import ChatRequest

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
    refuse_unsupported(body, _UNSUPPORTED)
    chat = ChatRequest(
        messages=required(body, "messages", list),
        tools=_tools(body),
        think=read_think(body),
        tool_choice=body.get("tool_choice"),
        response_format=optional(body, "response_format", dict),
        template_variables=read_template_variables(body),
    )
    options = sampling_options(body, model.context, stop=body.get("stop"))
    return ChatReply(
        model.chat(chat, options),
        model.name,
        streamed=bool(optional(body, "stream", bool)),
        single_call=optional(body, "parallel_tool_calls", bool) is False,
        with_usage=_wants_usage(body),
    )


def read_completion(body: Json, model: ServedModel) -> CompletionReply:
    # Here logprobs is a count, and 0 still asks for those of the chosen tokens.
    refuse_unsupported(body, _UNSUPPORTED | {"logprobs": ()})
    options = sampling_options(body, model.context, stop=body.get("stop"))
    return CompletionReply(
        model.complete(_prompt(body), options),
        model.name,
        streamed=bool(optional(body, "stream", bool)),
        with_usage=_wants_usage(body),
    )


def _prompt(body: Json) -> str | list[int]:
    match body.get("prompt"):
        case [str() | list(), _, *_]:
            raise InputError("several prompts in one request are not supported")
        case [str() | list() as prompt] | (str() | list() as prompt):
            return prompt
    raise InputError("prompt must be a string or a list of token ids")


def _wants_usage(body: Json) -> bool:
    return bool(optional(optional(body, "stream_options", dict) or {}, "include_usage", bool))


def _tools(body: Json) -> list[Json]:
    tools = objects(body, "tools")
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise InputError(f"tools of type {tool['type']!r} are not supported, only functions")
    return tools
