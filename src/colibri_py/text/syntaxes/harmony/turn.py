"""The grammar of a reply in the harmony format. A call ends the turn, so there is at most one."""

from colibri_py.text.enforce.demands import Demands, Function
from colibri_py.text.enforce.grammar import ANY_TEXT, Grammar, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.syntaxes.harmony.parser import (
    ANALYSIS,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END_MESSAGE,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    START,
)
from colibri_py.text.tokenizers.base import Tokenizer


class HarmonyTurn:
    """The `Turn` that starts in a body on `channel`, or with None in a header."""

    def __init__(
        self, tokenizer: Tokenizer, demands: Demands, channel: str | None, *, may_think: bool
    ) -> None:
        ids = tokenizer.control_ids
        self._channel, self._message = token(ids[CHANNEL]), token(ids[MESSAGE])
        self._next_header = f'{token(ids[END_MESSAGE])} {token(ids[START])} "assistant"'
        self._json_type = f'(" json" | " "? {token(ids[CONSTRAIN])} "json")?'
        self._grammar = Grammar()
        self.written = demands.written
        self.reasoning: Reasoning | None = None
        self.grammar = self._grammar.starting_with(self._whole(demands, channel, may_think))

    def _whole(self, demands: Demands, channel: str | None, may_think: bool) -> str:
        grammar = self._grammar
        answer = grammar.answer(demands.answer) if demands.answer else ANY_TEXT
        call = demands.functions and grammar.rule(either([*map(self._call, demands.functions)]))
        free_body = f"{ANY_TEXT} {self._next_header}"
        if channel in (COMMENTARY, FINAL):
            if demands.must_call:
                return f"{self._next_header} {call}"
            return f"{answer} ({self._next_header} {call})?" if call else answer

        final = f'{self._channel} "{FINAL}" {self._json_type} {self._message} {answer}'
        body = either([final, call] if call else [final])
        if demands.must_call:
            body = f"{call}"
        elif demands.answer is None:  # A preamble would be a part of the answer's text.
            body = f'({self._channel} "{COMMENTARY}" {self._message} {free_body})? {body}'
        if channel == ANALYSIS:
            return f"{free_body} {body}"
        thought = f'({self._channel} "{ANALYSIS}" {self._message} {free_body})?'
        return f"{thought} {body}" if may_think else body

    def _call(self, function: Function) -> str:
        recipient = f" to={FUNCTIONS}{function.name}"
        before = f'{literal(recipient)} {self._channel} "{COMMENTARY}"'
        after = f"{self._channel} {literal(COMMENTARY + recipient)}"
        arguments = self._grammar.json(function.parameters, is_strict=function.is_strict)
        return f"{either([before, after])} {self._json_type} {self._message} {arguments}"
