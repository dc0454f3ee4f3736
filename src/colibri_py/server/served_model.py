"""The loaded model as both APIs see it."""

import copy
import time
from typing import Self, cast, get_args

from colibri_py.decoding import DecodingOptions
from colibri_py.errors import InputError
from colibri_py.generation import Stream
from colibri_py.model import Model
from colibri_py.server.body import Json
from colibri_py.text.chat import ChatRequest, Think

_THINK_OF_EFFORT: dict[str, Think] = {
    "none": "off",
    "off": "off",
    "minimal": "low",
    "low": "low",
    "medium": "high",
    "high": "high",
    "xhigh": "max",
    "max": "max",
}


class ServedModel:
    """Makes streams, which are checked and tokenized but have not started."""

    def __init__(self, model: Model, name: str) -> None:
        if not model.has_tokenizer:
            raise InputError(f"serving needs a tokenizer, and {model.folder} has none")
        self.name = name
        self.context = model.context
        self.loaded_at = int(time.time())
        self._model = model
        self._owner = ""
        self._think_levels = {think for think in get_args(Think) if self._can_think(think)}

    def for_owner(self, owner: str) -> Self:
        """The same model, for a client who shares no snapshot with those of another owner."""
        view = copy.copy(self)
        view._owner = owner
        return view

    def complete(self, prompt: str | list[int], options: DecodingOptions) -> Stream:
        return self._model.stream(prompt, **(options | {"owner": self._owner}))

    def chat(self, chat: ChatRequest, options: DecodingOptions) -> Stream:
        return self._model.stream_chat(
            chat.messages,
            chat.tools,
            think=self._nearest_level(chat.think),
            tool_choice=chat.tool_choice,
            response_format=chat.response_format,
            **(options | {"owner": self._owner}),
        )

    def _nearest_level(self, think: Think | None) -> Think | None:
        """Clients ask for an effort whatever the model, so one that it lacks is no error."""
        if think == "low" and think not in self._think_levels:
            think = "high"
        return think if think in self._think_levels else None

    def _can_think(self, think: Think) -> bool:
        try:
            self._model.stream_chat([{"role": "user", "content": "?"}], think=think)
        except InputError:
            return False
        return True


def think_of_effort(effort: str) -> Think:
    if effort not in _THINK_OF_EFFORT:
        raise InputError(f"the effort must be one of {', '.join(_THINK_OF_EFFORT)}, got {effort!r}")
    return _THINK_OF_EFFORT[effort]


def decoding_options(body: Json, *, max_tokens: object, stop: object) -> DecodingOptions:
    """The options that the request gives. The model checks them."""
    options = {name: body.get(name) for name in ("temperature", "top_k", "top_p", "min_p", "seed")}
    options |= {"max_tokens": max_tokens, "stop": stop or None}
    for name in ("top_k", "seed"):
        if options[name] == -1:  # how clients of other local servers say "none"
            options[name] = None
    if isinstance(options["seed"], int) and options["seed"] < 0:
        options["seed"] %= 2**64
    return cast(DecodingOptions, {key: val for key, val in options.items() if val is not None})


def only_tool(tools: list[Json], name: str) -> list[Json]:
    """No format can demand a tool by name, so a call is required and no other is offered."""
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and function.get("name") == name:
            return [tool]
    raise InputError(f"tool_choice names {name!r}, which is not among the tools")
