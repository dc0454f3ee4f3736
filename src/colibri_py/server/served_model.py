"""The loaded model as the APIs see it."""

import copy
import logging
import time
from dataclasses import replace
from typing import Self

from colibri_py.api import Model
from colibri_py.errors import ContextError, InputError
from colibri_py.generate.stream import Stream
from colibri_py.options import SamplingOptions, sampling_fields
from colibri_py.server.body import Json
from colibri_py.text.chat.request import ChatRequest, Think

_log = logging.getLogger(__name__)

# OpenAI's names, and then those of llama.cpp, Ollama and SGLang.
_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_new_tokens")
_UNLIMITED = (-1, -2)


class ServedModel:
    """Makes streams, which are checked and tokenized but have not started.

    `sampling` and `think` are the server's defaults, which a request overrides.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        sampling: SamplingOptions | None = None,
        think: Think | None = None,
    ) -> None:
        if not model.has_tokenizer:
            raise InputError(f"serving needs a tokenizer, and {model.folder} has none")
        self.name = name
        self.context = model.context
        self.loaded_at = int(time.time())
        self.think = think
        self.sampling = sampling or {}
        self._model = model
        self._owner = ""
        self._thinks = self._can_think()
        if think not in (None, "off") and not self._thinks:
            _log.warning("think has no effect, since this model cannot think")

    def for_owner(self, owner: str) -> Self:
        """The same model, for a client who shares no snapshot with those of another owner."""
        view = copy.copy(self)
        view._owner = owner
        return view

    def complete(self, prompt: str | list[int], options: SamplingOptions) -> Stream:
        return self._model.stream(prompt, **self._options(options))

    def chat(self, chat: ChatRequest, options: SamplingOptions) -> Stream:
        return self._model.answer(self._feasible(chat), **self._options(options))

    def count_tokens(self, chat: ChatRequest) -> int:
        return self._model.count_tokens(self._feasible(chat))

    def _options(self, options: SamplingOptions) -> SamplingOptions:
        return {**self.sampling, **options, "owner": self._owner}

    def _feasible(self, chat: ChatRequest) -> ChatRequest:
        """Clients ask for an effort whatever the model, so it is no error if it cannot think."""
        return replace(chat, think=(chat.think or self.think) if self._thinks else None)

    def _can_think(self) -> bool:
        try:
            self._model.stream_chat([{"role": "user", "content": "?"}], think="max")
        except ContextError:
            return True
        except InputError:
            return False
        return True


def sampling_options(body: Json, context: int, *, stop: object) -> SamplingOptions:
    """The options that the request gives. The model checks them."""
    given = {**body, "max_tokens": _max_tokens(body, context), "stop": stop or None}
    options = sampling_fields(given)
    for name, none in (("top_k", 0), ("seed", None)):
        if options.get(name) == -1:  # how clients of other local servers say "none"
            options[name] = none
    if isinstance(options.get("seed"), int) and options["seed"] < 0:
        options["seed"] %= 2**64
    return options


def _max_tokens(body: Json, context: int) -> object:
    """A limit that is null, -1 or -2 asks for all the room that is left."""
    limits = [body[name] for name in _LIMITS if name in body]
    for limit in limits:
        if limit is not None and limit not in _UNLIMITED:
            return int(limit) if isinstance(limit, float) and limit.is_integer() else limit
    return context if limits else None
