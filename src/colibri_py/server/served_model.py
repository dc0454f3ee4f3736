"""The loaded model as the APIs see it."""

import copy
import logging
import random
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Self

from colibri_py.api import Model
from colibri_py.errors import ContextError, InputError
from colibri_py.generate.stream import Stream
from colibri_py.options import SamplingOptions, sampling_fields
from colibri_py.server.body import Json
from colibri_py.server.fields import OTHER_SERVERS, only_supported
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.json_text import described

_log = logging.getLogger(__name__)

# OpenAI's names, and then those of llama.cpp, Ollama and SGLang.
_LIMITS = ("max_completion_tokens", "max_tokens", "n_predict", "num_predict", "max_new_tokens")
_UNLIMITED = (-1, -2)
_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
_MOST_ID_DIGITS = 10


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

    def complete(
        self, prompt: str | list[int], options: SamplingOptions, response_format: Json | None = None
    ) -> Stream:
        return self._model.stream(prompt, response_format=response_format, **self._options(options))

    def chat(self, chat: ChatRequest, options: SamplingOptions) -> Stream:
        return self._model.answer(self._feasible(chat), **self._options(options))

    def count_tokens(self, chat: ChatRequest) -> int:
        return self._model.count_tokens(self._feasible(chat))

    def token_bytes(self, token: int) -> bytes:
        return self._model.token_bytes(token)

    def for_choices(self, options: SamplingOptions, count: int) -> Iterator[SamplingOptions]:
        """The options of each choice. Those after the first get seeds that follow from its seed."""
        yield options  # Making its stream checks the seed.
        seed = self._options(options).get("seed")
        seeds = random.Random(seed)
        for _ in range(1, count):
            yield options if seed is None else options | {"seed": seeds.getrandbits(64)}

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


def sampling_options(body: Json, model: ServedModel, *, stop: object) -> SamplingOptions:
    """The options that the request gives. The model checks them.

    Each API asks for logprobs in its own way, so they are left to the caller.
    """
    only_supported(body, OTHER_SERVERS)
    options = sampling_fields(
        body
        | {
            "max_tokens": _max_tokens(body, model),
            "stop": stop or None,
            "repetition_penalty": _repetition_penalty(body),
        }
    )
    if body.get("logit_bias") is not None:
        options["logit_bias"] = _logit_bias(body["logit_bias"])
    if any(options.get(name, none) != none for name, none in _NO_PENALTIES.items()):
        only_supported(body, {"repeat_last_n": (-1,)})  # Penalties have no window.
    for name, none in (("top_k", 0), ("seed", None)):
        if options.get(name) == -1:  # how clients of other local servers say "none"
            options[name] = none
    if isinstance(options.get("seed"), int) and options["seed"] < 0:
        options["seed"] %= 2**64
    return options


def _repetition_penalty(body: Json) -> object:
    """Some front ends send vLLM's name and llama.cpp's, with only one of them set."""
    ours, other = body.get("repetition_penalty"), body.get("repeat_penalty")
    if ours in (None, 1):
        return ours if other is None else other
    if other not in (None, 1, ours):
        raise InputError("repetition_penalty and repeat_penalty differ: give only one")
    return ours


def _logit_bias(biases: object) -> dict[int, object]:
    if biases == []:  # llama.cpp's clients
        return {}
    if not isinstance(biases, dict):
        raise InputError(f"logit_bias must be an object, got {described(biases)}")
    for key in biases:
        if not key.isdecimal() or len(key) > _MOST_ID_DIGITS:
            raise InputError(f"the keys of logit_bias must be token ids, got {described(key)}")
    return {int(key): bias for key, bias in biases.items()}


def _max_tokens(body: Json, model: ServedModel) -> object:
    """-1 or -2 asks for all the room that is left. So does null, unless the server has a limit."""
    limits = [body[name] for name in _LIMITS if name in body]
    for limit in limits:
        if limit is not None and limit not in _UNLIMITED:
            return int(limit) if isinstance(limit, float) and limit.is_integer() else limit
    is_null = all(limit is None for limit in limits)
    if not limits or (is_null and model.sampling.get("max_tokens") is not None):
        return None
    return model.context
