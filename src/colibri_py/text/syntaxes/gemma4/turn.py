"""The grammar of Gemma 4's replies."""

from colibri_py.text.enforce.demands import Demands
from colibri_py.text.enforce.grammar import ANY_TEXT, either, literal, token
from colibri_py.text.enforce.matcher import Reasoning
from colibri_py.text.syntaxes.gemma4.marks import (
    CALL,
    CLOSE_CALL,
    CLOSE_CHANNEL,
    OPEN_CALL,
    OPEN_CHANNEL,
    QUOTE,
    THOUGHT,
)
from colibri_py.text.syntaxes.gemma4.values import RecursiveGrammar, Values
from colibri_py.text.tokenizers.base import Tokenizer


class GemmaTurn:
    """The `Turn` of Gemma 4.

    Args:
        is_thinking: The prompt has opened the thought.
        is_past_thought: The prompt has closed it, or begun the answer.
        thinks: Thinking is on. With it off, the model still likes to write an empty thought.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        demands: Demands,
        *,
        is_thinking: bool,
        is_past_thought: bool,
        thinks: bool,
    ) -> None:
        self._ids = tokenizer.control_ids
        self._demands = demands
        self._grammar = RecursiveGrammar()
        self.written = demands.written
        self.reasoning: Reasoning | None = None
        opening, closing = self._ids[OPEN_CHANNEL], self._ids[CLOSE_CHANNEL]
        calls = (self._ids[OPEN_CALL],)
        if is_thinking:
            self.reasoning = Reasoning(closing, forbidden=calls)
            thought = token(closing)
        elif is_past_thought:
            thought = ""
        elif thinks:
            self.reasoning = Reasoning(closing, opening, calls)
            thought = f"({token(opening)} {token(closing)})?"
        else:
            thought = f"({token(opening)} {literal(THOUGHT)} {token(closing)})?"
        self.grammar = self._grammar.starting_with(f"{thought} {self._body()}")

    def _body(self) -> str:
        grammar, demands = self._grammar, self._demands
        answer = grammar.answer(demands.answer) if demands.answer else None
        if not demands.functions:
            return answer or ANY_TEXT
        quote = token(self._ids[QUOTE])
        functions = [
            f"{literal(CALL + function.name)} {Values(grammar, function, quote).of_call()}"
            for function in demands.functions
        ]
        opening, closing = token(self._ids[OPEN_CALL]), token(self._ids[CLOSE_CALL])
        call = grammar.rule(f"{opening} {either(functions)} {closing}")
        calls = f"{call}+" if demands.may_call_several else call
        if demands.must_call:
            return calls
        return either([answer, calls]) if answer else f"{ANY_TEXT} ({calls})?"
