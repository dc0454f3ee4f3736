"""Each family's chat format, with a writer that picks at random among the allowed tokens."""

import json

import numpy as np

from colibri_py.models.families import family_named
from colibri_py.text import ChatRequest, load_chat_format, load_tokenizer
from colibri_py.text.enforce.enforcer import Enforcer
from colibri_py.text.replies.pieces import joined
from tests.generate.playback import k3_element
from tests.text.chats import spell, user
from tests.text.test_glm import TEMPLATE, TOKENS
from tests.text.test_glm import argument as glm_argument
from tests.text.vocabularies import write_tiktoken_files, write_tokenizer_json_files

FAMILIES = ("k3", "glm", "granite", "hermes", "xml")
XML_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
XML_TEMPLATE = """\
{{ tools | tojson if tools }}
{% for m in messages %}
<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}
{% for call in m.tool_calls %}
<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}
<parameter={{ key }}>
{{ value if value is string else value | tojson }}
</parameter>
{% endfor %}
</function>
</tool_call>
{% endfor %}
{% endfor %}
<|start_of_role|>assistant<|end_of_role|>
{{- '<think>\\n' if enable_thinking else '<think></think>' }}"""


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def with_template(folder, template, tokens, facts):
    write_tokenizer_json_files(folder, template, tokens)
    return Family(facts.name, folder, facts=facts)


class Family:
    def __init__(self, name, folder, glm_template=TEMPLATE, facts=None):
        """Given `facts`, the folder has its files already."""
        self.name = name
        if name == "k3":
            write_tiktoken_files(folder)
        elif name == "glm":
            write_tokenizer_json_files(folder, glm_template, TOKENS)
        elif name == "xml":
            write_tokenizer_json_files(folder, XML_TEMPLATE, XML_TOKENS)
        elif not facts:
            tags = ["<tool_call>", "</tool_call>"] if name == "hermes" else []
            write_tokenizer_json_files(folder, added_tokens=tags)
        self.tokenizer = tokenizer = load_tokenizer(folder)
        facts = facts or family_named("kimi_k3" if name == "k3" else "granitemoe").chat
        self.format = load_chat_format(folder, facts, tokenizer)
        self.enforcer = Enforcer(tokenizer, tokenizer.vocab_size, self.format.stop_ids)
        # What closes something is made likelier, so that replies end.
        self._weights = np.array(
            [
                25 if tokenizer.is_control(token) or tokenizer.token_bytes(token) in b'"]},' else 1
                for token in range(tokenizer.vocab_size)
            ]
        )

    def start(self, messages=None, **fields):
        request = ChatRequest(messages or [user("Hi")], **fields)
        prompt = self.format.render(request)
        constraint = self.enforcer.for_chat(self.format, request, prompt)
        return constraint, self.format.parser(request, prompt)

    def random_reply(self, seed, **fields):
        constraint, parser = self.start(**fields)
        generator, pieces = np.random.default_rng(seed), []
        planned = []
        for _ in range(5000):
            mask = constraint.mask()
            if self.name == "xml" and not planned and generator.random() < 0.2:
                planned = self.tokenizer.encode_prompt("\n</parameter>")  # Chance never spells it.
            if planned and mask[planned[0]]:
                token = planned.pop(0)
            else:
                planned, bounds = [], np.cumsum(self._weights * mask)
                token = int(np.searchsorted(bounds, generator.integers(bounds[-1]), side="right"))
            if token in self.format.stop_ids:
                return joined([*pieces, parser.end_turn()])
            constraint.push(token)
            pieces.append(parser.push(token))
        raise AssertionError("the reply does not end")

    def allows(self, reply, **fields):
        """Whether the model may write this and then end its turn."""
        constraint, _ = self.start(**fields)
        for token in self.tokenizer.encode(reply, allow_control=True):
            if not constraint.mask()[token]:
                return False
            constraint.push(token)
        return bool(constraint.mask()[min(self.format.stop_ids)])

    def prompt(self, messages=None, **fields):
        ids = self.format.render(ChatRequest(messages or [user("Hi")], **fields))
        return spell(self.tokenizer, ids)

    def pieces(self, reply, *, is_cut=False, **fields):
        request = ChatRequest(**{"messages": [user("Hi")], **fields})
        parser = self.format.parser(request, self.format.render(request))
        pushed = [*map(parser.push, self.tokenizer.encode(reply, allow_control=True))]
        return [*pushed, parser.finish() if is_cut else parser.end_turn()]

    def read(self, reply, **fields):
        """The reasoning, the text and the calls."""
        whole = joined(self.pieces(reply, **fields))
        calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
        return whole.reasoning, whole.text, calls

    def answering(self, text, calls=()):
        """A reply with no reasoning, in the family's own syntax. A call is a name and arguments."""
        return _SPELLINGS[self.name](text, calls)


def _k3(text, calls):
    def argument(key, value):
        kind = "string" if isinstance(value, str) else "number"
        return k3_element(f'argument key="{key}" type="{kind}"', value)

    written = "".join(
        k3_element(
            f'call tool="{name}" index="{index}"', "".join(map(argument, args, args.values()))
        )
        for index, (name, args) in enumerate(calls, 1)
    )
    tools = k3_element("tools", written) if calls else ""
    return f"{text}<|close|>response<|sep|>{tools}<|close|>message<|sep|>"


def _glm(text, calls):
    for name, arguments in calls:
        pairs = "".join(map(glm_argument, arguments, arguments.values()))
        text += f"<tool_call>{name}{pairs}</tool_call>"
    return text


def _in_json(calls):
    return [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]


def _granite(text, calls):
    return text + f"<tool_call>[{', '.join(_in_json(calls))}]" * bool(calls)


def _hermes(text, calls):
    return text + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _in_json(calls))


def xml_call(name, arguments):
    inside = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def _xml(text, calls):
    return text + "\n".join(xml_call(*call) for call in calls)


_SPELLINGS = {"k3": _k3, "glm": _glm, "granite": _granite, "hermes": _hermes, "xml": _xml}
