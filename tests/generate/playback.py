"""A model that writes whatever it is asked to, which one of the real reply parsers then reads."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from colibri_py import Model
from colibri_py.text.replies.template_parser import TemplateParser
from colibri_py.text.replies.xtml_parser import XtmlParser
from tests.generate.scripted import ScriptedEngine
from tests.support.marked_bytes import TEMPLATE_MARKS, XTML_MARKS, MarkedBytes

STOP, VOCAB_SIZE = 0xFF, 256
_TYPES = {"path": "string", "content": "string", "size": "number", "lines": "array"}
PARAMETERS = {"type": "object", "properties": {key: {"type": _TYPES[key]} for key in _TYPES}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": PARAMETERS}}]


@dataclass(frozen=True)
class Format:
    name: str
    tokenizer: MarkedBytes
    calls: Callable[..., str]  # spells calls of `write`, given the arguments of each

    def encode(self, text):
        return self.tokenizer.encode(text, allow_control=True)

    def parser(self, think, may_call):
        if self.name == "k3":
            channel = "response" if think == "off" else "think"
            return XtmlParser(self.tokenizer, channel, may_call=may_call)
        prompt = "<think></think>" if think == "off" else "<think>"
        prompt_ids = self.encode(prompt) if self.name == "glm" else []
        return TemplateParser(self.tokenizer, prompt_ids, TOOLS, may_call=may_call)


def k3_element(header, content):
    return f"<|open|>{header}<|sep|>{content}<|close|>{header.split()[0]}<|sep|>"


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def _k3_call(values):
    arguments = (
        k3_element(f'argument key="{key}" type="{_TYPES.get(key, "string")}"', _bare(value))
        for key, value in values.items()
    )
    return k3_element('call tool="write"', "".join(arguments))


def _glm_call(values):
    pairs = (f"<arg_key>{k}</arg_key><arg_value>{_bare(v)}</arg_value>" for k, v in values.items())
    return f"<tool_call>write{''.join(pairs)}</tool_call>"


def _json_call(values):
    return json.dumps({"name": "write", "arguments": values}, ensure_ascii=False)


def _hermes_calls(*calls):
    return "\n".join(f"<tool_call>\n{_json_call(values)}\n</tool_call>" for values in calls)


def _granite_calls(*calls):
    return f"<tool_call>[{', '.join(map(_json_call, calls))}]"


FORMATS = K3, GLM, HERMES, GRANITE = (
    Format(
        "k3", MarkedBytes(XTML_MARKS), lambda *c: k3_element("tools", "".join(map(_k3_call, c)))
    ),
    Format("glm", MarkedBytes(TEMPLATE_MARKS), lambda *calls: "".join(map(_glm_call, calls))),
    Format("hermes", MarkedBytes(["<tool_call>", "</tool_call>"]), _hermes_calls),
    Format("granite", MarkedBytes(["<|tool_call|>"]), _granite_calls),
)


def asking(form, written):
    """The messages that make the model write this, and then end its turn."""
    return [{"role": "user", "content": f"{form.name}:{written}"}]


class _PlaybackEngine(ScriptedEngine):
    """Writes its prompt again. Where a token is forbidden, it writes a space."""

    vocab_size = VOCAB_SIZE
    stop_ids = frozenset({STOP})

    def script_for(self, prompt, progress):
        return prompt


class _PlaybackText:
    """The tokenizer and the chat format, as far as a `Model` needs them."""

    vocab_size = VOCAB_SIZE
    stop_ids = frozenset()

    def render(self, request):
        form, written = self._read(request)
        return [*form.encode(written), STOP]

    def parser(self, request, prompt_ids):
        return self._read(request)[0].parser(request.think, request.tool_choice != "none")

    def _read(self, request):
        content = request.messages[-1]["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        name, _, written = text.partition(":")
        return next((form for form in FORMATS if form.name == name), GLM), written


def playback_model():
    return Model(Path("playback"), _PlaybackEngine([], 10**6), _PlaybackText(), _PlaybackText())
