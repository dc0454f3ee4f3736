"""Reading the requests of OpenAI's API."""

from colibri_py.errors import InputError
from colibri_py.server.body import Json, objects, optional, refuse_unsupported, required
from colibri_py.server.openai_replies import ChatReply, CompletionReply
from colibri_py.server.served_model import (
    ServedModel,
    decoding_options,
    only_tool,
    think_of_effort,
)
from colibri_py.text.chat import ChatRequest, Think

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
    tools, tool_choice = _tools_and_choice(body)
    chat = ChatRequest(
        messages=required(body, "messages", list),
        tools=tools,
        think=_think(body),
        tool_choice=tool_choice,
        response_format=optional(body, "response_format", dict),
    )
    max_tokens = body.get("max_completion_tokens")
    if max_tokens is None:
        max_tokens = body.get("max_tokens")
    options = decoding_options(body, max_tokens=max_tokens, stop=body.get("stop"))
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
    options = decoding_options(body, max_tokens=body.get("max_tokens"), stop=body.get("stop"))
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


def _tools_and_choice(body: Json) -> tuple[list[Json], str | None]:
    tools = objects(body, "tools")
    for tool in tools:
        if tool.get("type", "function") != "function":
            raise InputError(f"tools of type {tool['type']!r} are not supported, only functions")
    match body.get("tool_choice"):
        case {"function": {"name": str(name)}}:
            return only_tool(tools, name), "required"
        case str() | None as choice:
            return tools, choice
    raise InputError("tool_choice must be auto, none, required or a function's name in an object")


def _think(body: Json) -> Think | None:
    """OpenAI's effort, and the switches that clients of other servers send."""
    switch = optional(body, "enable_thinking", bool)
    match body:
        case {"thinking": {"type": str(kind)}}:
            switch = kind != "disabled"
        case {"thinking": bool(wanted)} | {
            "chat_template_kwargs": {"enable_thinking": bool(wanted)}
        }:
            switch = wanted
    if switch is False:
        return "off"
    if effort := optional(body, "reasoning_effort", str):
        return think_of_effort(effort)
    return "max" if switch else None
