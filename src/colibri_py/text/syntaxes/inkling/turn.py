"""The grammar of an Inkling reply."""

import json

from colibri_py.text.enforce.demands import Demands, Function
from colibri_py.text.enforce.grammar import ANY_TEXT, Grammar, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.syntaxes.inkling.prompt import call_opening, compact_json
from colibri_py.text.syntaxes.inkling.tokens import CALL, END_MESSAGE, MODEL, TEXT, THINKING
from colibri_py.text.tokenizers.base import Tokenizer


class InklingTurn:
    """The `Turn` that starts inside content of `open_kind`, or else at a message's header."""

    def __init__(
        self, tokenizer: Tokenizer, demands: Demands, open_kind: str | None, *, may_think: bool
    ) -> None:
        ids = tokenizer.control_ids
        self._model, self._text, self._call, self._end = (
            token(ids[spelling]) for spelling in (MODEL, TEXT, CALL, END_MESSAGE)
        )
        self._grammar = Grammar()
        self.written = demands.written
        self.reasoning = None
        start = ""
        if open_kind == THINKING or (open_kind is None and may_think):
            others = tuple(each for each in ids.values() if each != ids[END_MESSAGE])
            opening = None if open_kind else ids[THINKING]
            self.reasoning = Reasoning(ids[END_MESSAGE], opening, forbidden=others)
            start = f"{self._end} {self._model}"
            start = start if open_kind else f"({token(ids[THINKING])} {start})?"
        body = self._body(demands, is_answering=open_kind == TEXT)
        self.grammar = self._grammar.starting_with(f"{start} {body}")

    def _body(self, demands: Demands, *, is_answering: bool) -> str:
        content = self._grammar.answer(demands.answer) if demands.answer else ANY_TEXT
        answer = f"{'' if is_answering else self._text} {content} {self._end}"
        if not demands.functions:
            return answer
        call = self._grammar.rule(either([*map(self._function, demands.functions)]))
        calls = f"{call} ({self._model} {call})*" if demands.may_call_several else call
        only_calls = f"{self._end} {self._model} {calls}" if is_answering else calls
        if demands.must_call:
            return only_calls
        more = "" if demands.answer else f"({self._model} {calls})?"
        return either([f"{answer} {more}", only_calls])

    def _function(self, function: Function) -> str:
        # A grammar fixes the order of the arguments, and the model is used to a sorted one.
        schema = json.loads(compact_json(function.parameters))
        arguments = self._grammar.json(schema, is_strict=function.is_strict)
        opening = literal(call_opening(function.name))
        return f'{literal(function.name)} {self._call} {opening} {arguments} "}}" {self._end}'
