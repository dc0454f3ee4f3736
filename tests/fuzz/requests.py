"""The fuzz target for the server's request bodies. It opens no socket and generates nothing."""

import colibri_py
from colibri_py.errors import InputError
from colibri_py.server.anthropic.requests import count_message_tokens, read_message
from colibri_py.server.body import parse_body
from colibri_py.server.openai.requests import read_chat, read_completion
from colibri_py.server.served_model import ServedModel
from tests.fuzz.replies import PARAMETERS, TOOLS
from tests.fuzz.target import Target, encoded
from tests.support.tiny_models import write_granite, write_k3

SAMPLING = {"max_tokens": 4, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1}
QUESTION = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": [1]}'}}
COMPLETION = {"prompt": [1, 2], "stop": ["x"], "stream_options": {"include_usage": True}}
CHAT = {
    "messages": [
        {"role": "system", "content": "s", "name": "n"},
        QUESTION,
        {"role": "assistant", "content": None, "reasoning_content": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "1"},
    ],
    "tools": TOOLS,
    "tool_choice": "auto",
    "reasoning_effort": "low",
    "stream": True,
    "n": 1,
}
CONSTRAINED_CHAT = {
    "messages": [QUESTION],
    "tools": TOOLS,
    "tool_choice": {"function": {"name": "f"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}},
}
THOUGHT = {"type": "thinking", "thinking": "r"}
USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
MESSAGE = {
    "system": "s",
    "messages": [
        QUESTION,
        {"role": "assistant", "content": [THOUGHT, USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
    ],
    "tools": [{"name": "f", "description": "d", "input_schema": PARAMETERS}],
    "tool_choice": {"type": "auto"},
    "thinking": {"type": "enabled"},
    "output_config": {"effort": "high"},
    "stop_sequences": ["x"],
}
RETURNED = [
    {"type": "image", "source": {"type": "base64", "data": "AA=="}},
    {"type": "document", "title": "t", "source": {"type": "text", "data": "d"}},
    {"type": "tool_reference", "tool_name": "f"},
]
AGENT = {
    "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}],
    "messages": [
        QUESTION,
        {"role": "assistant", "content": [{"type": "server_tool_use", "input": {}}, USE]},
        {"role": "user", "content": [{"type": "tool_result", "content": RETURNED}]},
    ],
    "reasoning": {"effort": "low", "max_tokens": 9},
    "chat_template_kwargs": {"clear_thinking": False},
    "n_predict": -1,
}


class RequestBody(Target):
    """Each body goes to every route, of a model with XTML and of one with a template."""

    refusals = (InputError,)  # any other error would be a status of 500
    seeds = encoded(
        *(body | SAMPLING for body in (COMPLETION, CHAT, CONSTRAINED_CHAT, MESSAGE, AGENT))
    )

    def __init__(self, folder):
        super().__init__(folder)
        self._models = [
            ServedModel(colibri_py.load(path, backend="cpu", ctx=4096), "tiny")
            for path in (write_k3(folder / "k3"), write_granite(folder / "granite"))
        ]

    def read(self, data):
        body = parse_body(bytearray(data), self._models[0].context)
        replies = []
        for model in self._models:
            for reader in (read_chat, read_completion, read_message, count_message_tokens):
                try:
                    replies.append(reader(body, model))
                except InputError:
                    continue
        if not replies:
            raise InputError("every route refuses this body")
