"""The grammar of a Kimi K3 reply."""

from colibri_py.text.chat.xtml import CLOSE, OPEN, SEP, escaped_attribute
from colibri_py.text.enforce.bare_values import BareValues
from colibri_py.text.enforce.demands import Demands, Function
from colibri_py.text.enforce.grammar import ANY_TEXT, Grammar, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.tokenizers.base import Tokenizer


class XtmlTurn:
    """The `Turn` that starts inside `channel`."""

    def __init__(self, tokenizer: Tokenizer, demands: Demands, channel: str) -> None:
        ids = tokenizer.control_ids
        self._open, self._close, self._sep = (token(ids[mark]) for mark in (OPEN, CLOSE, SEP))
        self._grammar = Grammar()
        self.written = demands.written
        self.reasoning = None
        start = ""
        if channel == "think":
            self.reasoning = Reasoning(ids[CLOSE], forbidden=(ids[OPEN],))
            start = f'{self._closing("think")} {self._open} "response" {self._sep}'
        self.grammar = self._grammar.starting_with(
            f"{start} {self._body(demands)} {self._closing('message')}"
        )

    def _body(self, demands: Demands) -> str:
        answered = self._closing("response")
        calls = ""
        if demands.functions:
            call = either([*map(self._call, demands.functions)])
            calls = self._element("tools", "", call + "+" * demands.may_call_several)
        if demands.must_call:
            return f"{answered} {calls}"
        if demands.answer is None:
            return f"{ANY_TEXT} {answered} {calls and f'({calls})?'}"
        answer = f"{self._grammar.answer(demands.answer)} {answered}"
        return either([answer, f"{answered} {calls}"]) if calls else answer

    def _call(self, function: Function) -> str:
        values = BareValues(self._grammar, function, names_types=True)
        name = literal(f' tool="{escaped_attribute(function.name)}" index="')
        arguments = values.arguments(self._argument, escaped_attribute)
        header = f'{name} /[1-9][0-9]{{0,2}}"/'
        return self._grammar.rule(self._element("call", header, arguments))

    def _argument(self, key: str, value: str, types: list[str]) -> str:
        names = sorted({"number" if name == "integer" else name for name in types})
        endings = either([literal(f'" type="{name}"') for name in names])
        header = self._grammar.terminal(f"""{literal(' key="')} {key} {endings}""")
        return self._element("argument", header, value)

    def _element(self, tag: str, header: str, content: str) -> str:
        return f"{self._open} {literal(tag)} {header} {self._sep} {content} {self._closing(tag)}"

    def _closing(self, tag: str) -> str:
        return f"{self._close} {literal(tag)} {self._sep}"
