"""A line of a batch, read as a request."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colibri_py.cli.text_files import numbered_lines, parse_object
from colibri_py.errors import InputError
from colibri_py.options import Sampling, SamplingOptions, options_of
from colibri_py.text.chat.request import ChatRequest, Think
from colibri_py.text.json_text import described, is_writable

Json = dict[str, Any]

HASH_BYTES = 8

_LABELS = ("id", "custom_id", "metadata")  # copied into the answer
_FOR_A_CHAT = (
    *("tools", "tool_choice", "parallel_tool_calls", "think"),
    *("chat_template_kwargs", "continue_final_message"),
)
_SAMPLING = [name for name in options_of(Sampling) if name != "owner"]
_FIELDS = ("prompt", "messages", "response_format", *_FOR_A_CHAT, *_SAMPLING, *_LABELS)
# OpenAI's fields that cannot change an answer
_IDLE = ("model", "user", "store", "stream", "stream_options", "service_tier", "prompt_cache_key")
_URLS = ("/v1/chat/completions", "/v1/completions")
_THINK_OF_EFFORT = {"none": "off", "minimal": "low", "xhigh": "max"}


@dataclass(frozen=True)
class Defaults:
    """What the command line says for every request."""

    model: str
    is_chat: bool | None  # for a `prompt`; None leaves it to whether the model has a chat format
    system: str | None
    think: Think | None
    response_format: Json | None
    sampling: SamplingOptions


@dataclass(frozen=True)
class BatchRequest:
    """It has a `prompt`, a `chat`, or both if the model is to decide."""

    line: int
    labels: Json
    hash: bytes  # of all that was asked, so that an answer can be matched with it later
    prompt: str | list[int] | None
    chat: ChatRequest | None
    response_format: Json | None
    sampling: SamplingOptions


def read_requests(path: Path, defaults: Defaults) -> Iterator[BatchRequest]:
    for number, text in numbered_lines(path):
        with blaming_line(path, number):
            request = _request(number, parse_object(text), defaults)
        yield request


@contextmanager
def blaming_line(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, line {number}: {error}") from None


def _request(number: int, line: Json, defaults: Defaults) -> BatchRequest:
    fields = _in_our_spelling(_unwrapped(line))
    for name in fields:
        if name not in _FIELDS:
            raise InputError(
                f"there is no field {described(name)}: the fields are {', '.join(_FIELDS)}"
            )
    labels = {name: fields[name] for name in _LABELS if name in fields}
    if not is_writable(labels):
        raise InputError(f"{' or '.join(labels)} cannot be written as JSON again")
    sampling = defaults.sampling | {name: fields[name] for name in _SAMPLING if name in fields}
    Sampling.of(sampling)
    response_format = fields.get("response_format", defaults.response_format)
    if not isinstance(response_format, dict | None):
        raise InputError(f"response_format must be an object, got {described(response_format)}")

    prompt, messages = _prompt_and_messages(fields, False if "body" in line else defaults.is_chat)
    chat = None if messages is None else _chat(messages, fields, response_format, defaults)
    asked = json.dumps([line, vars(defaults)], sort_keys=True)
    digest = hashlib.sha256(asked.encode()).digest()[:HASH_BYTES]
    return BatchRequest(number, labels, digest, prompt, chat, response_format, sampling)


def _unwrapped(line: Json) -> Json:
    """OpenAI's batch files put each request in an envelope."""
    if "body" not in line:
        return line
    if not isinstance(line["body"], dict):
        raise InputError(f"body must be an object, got {described(line['body'])}")
    if line.get("url", _URLS[0]) not in _URLS:
        raise InputError(f"url must be {' or '.join(_URLS)}, got {described(line['url'])}")
    beside = {name: line[name] for name in line if name not in ("body", "method", "url")}
    return beside | line["body"]


def _in_our_spelling(given: Json) -> Json:
    """Null is the same as leaving a field out."""
    fields = {name: given[name] for name in given if given[name] is not None and name not in _IDLE}
    if fields.pop("n", 1) != 1:
        raise InputError("n must be 1: repeat the line for more answers")
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if (effort := fields.pop("reasoning_effort", None)) is not None:
        fields.setdefault("think", _THINK_OF_EFFORT.get(str(effort), effort))
    likeliest = fields.pop("top_logprobs", 0)
    if fields.get("logprobs") is False:
        del fields["logprobs"]
    if fields.get("logprobs") is True or likeliest:
        fields["logprobs"] = likeliest
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON's keys are strings
        fields["logit_bias"] = {_as_id(key): number for key, number in bias.items()}
    return fields


def _as_id(key: str) -> int:
    try:
        return int(key)
    except ValueError:
        raise InputError(f"logit_bias must have token ids as keys, got {described(key)}") from None


def _prompt_and_messages(fields: Json, is_chat: bool | None) -> tuple[Any, Any]:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if (prompt is None) == (messages is None):
        raise InputError("a request needs either prompt or messages")
    if prompt is None:
        return None, messages
    is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
    if not (is_ids or isinstance(prompt, str)):
        raise InputError(f"prompt must be a string or a list of token ids, got {described(prompt)}")
    if not prompt:
        raise InputError("the prompt is empty")
    chat_fields = [name for name in _FOR_A_CHAT if name in fields]
    if is_ids or is_chat is False:
        if chat_fields:
            raise InputError(f"{chat_fields[0]} is for a chat, but this prompt is plain text")
        return prompt, None
    return None if is_chat or chat_fields else prompt, [{"role": "user", "content": prompt}]


def _chat(
    messages: Any, fields: Json, response_format: Json | None, defaults: Defaults
) -> ChatRequest:
    match messages:
        case [{"role": "system" | "developer"}, *_]:
            pass
        case [_, *_] if defaults.system is not None:
            messages = [{"role": "system", "content": defaults.system}, *messages]
    switches = {}
    for name in "parallel_tool_calls", "continue_final_message":
        if name in fields:
            if not isinstance(fields[name], bool):
                raise InputError(f"{name} must be true or false, got {described(fields[name])}")
            switches[name] = fields[name]
    if not isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        raise InputError(f"chat_template_kwargs must be an object, got {described(variables)}")
    return ChatRequest(
        messages=messages,
        tools=fields.get("tools"),
        think=fields.get("think", defaults.think),
        tool_choice=fields.get("tool_choice"),
        response_format=response_format,
        template_variables=variables,
        **switches,
    )
