"""The grammar of a Llama 3 reply. Its templates allow one call in a turn."""

from colibri_py.text.enforce.demands import Demands
from colibri_py.text.enforce.grammar import ANY_TEXT, Grammar, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.json_text import to_json
from colibri_py.text.syntaxes.llama3.parser import PYTHON_TAG
from colibri_py.text.tokenizers.base import Tokenizer

_SPACE = r"[ \t\r\n]*"


class Llama3Turn:
    def __init__(self, tokenizer: Tokenizer, demands: Demands) -> None:
        self._tag = token(tokenizer.control_ids[PYTHON_TAG])
        self._grammar = Grammar()
        self.written = demands.written
        self.reasoning: Reasoning | None = None
        self.grammar = self._grammar.starting_with(self._whole(demands))

    def _whole(self, demands: Demands) -> str:
        grammar = self._grammar
        answer = grammar.answer(demands.answer) if demands.answer else None
        if not demands.functions:
            return answer or ANY_TEXT
        names = [literal(to_json(function.name)) for function in demands.functions]
        choices = []
        for name, function in zip(names, demands.functions, strict=True):
            # All up to the arguments is one terminal, which a free answer may start like.
            head = rf'/\{{("type": ?"function", ?)?"name": ?/ {name} /, ?"parameters": ?/'
            arguments = grammar.json(function.parameters, is_strict=function.is_strict)
            choices.append(f"{grammar.terminal(head)} {arguments}")
        call = grammar.rule(f'{either(choices)} "}}"')
        if demands.must_call:
            return f"{self._tag}{'' if demands.is_continued else '?'} {call}"
        if answer:
            return either([answer, f"{self._tag} {call}"])
        # A free answer is all that the parser would not take for a call.
        colon = f"{_SPACE}:{_SPACE}"
        others = f'/"(arguments|parameters|function)"|"type"{colon}"function"/'
        untagged = rf'/{_SPACE}\{{{_SPACE}/ (/"name"{colon}/ {either(names)} | {others}) {ANY_TEXT}'
        text = grammar.terminal(f"{ANY_TEXT} & ~({untagged})")
        return either([f"{text} ({self._tag} {call})?", call])
