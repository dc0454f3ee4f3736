"""Makes the constraint of a request. llguidance is loaded by the first request that has one."""

import threading
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from colibri_py.errors import InputError
from colibri_py.text.chat.reading import read_response_format
from colibri_py.text.chat.request import ChatFormat, ChatRequest
from colibri_py.text.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from colibri_py.text.enforce.matcher import GrammarConstraint, Reasoning, Vocabulary


class Turn(Protocol):
    """A reply in one family's syntax: its grammar, and how much of that the prompt has written."""

    grammar: str
    reasoning: "Reasoning | None"
    written: str


@runtime_checkable
class TurnSyntax(Protocol):
    """A chat format that can say what its replies look like."""

    def turn(self, request: ChatRequest, prompt_ids: Sequence[int]) -> Turn:
        """The replies that meet `request`, which was rendered as `prompt_ids`."""


class Enforcer:
    """For one model, which has `size` ids in common with its tokenizer.

    Its methods return None if nothing is demanded, and raise `InputError` for what cannot be met.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._stop_ids = stop_ids
        self._building = threading.Lock()
        self._vocabulary: Vocabulary | None = None

    def for_text(self, response_format: object) -> "GrammarConstraint | None":
        wanted = read_response_format(response_format)
        if wanted is None:
            return None
        from colibri_py.text.enforce.grammar import Grammar
        from colibri_py.text.enforce.matcher import GrammarConstraint

        grammar = Grammar()
        whole = grammar.starting_with(grammar.answer(wanted))
        return GrammarConstraint(self._built_vocabulary(), whole, self._stop_ids)

    def for_chat(
        self, chat_format: ChatFormat, request: ChatRequest, prompt_ids: Sequence[int]
    ) -> "GrammarConstraint | None":
        """For a request that has been rendered, and so is known to be well formed."""
        if not (_has_demands(request) and isinstance(chat_format, TurnSyntax)):
            return None
        from colibri_py.text.enforce.matcher import GrammarConstraint

        try:
            turn = chat_format.turn(request, prompt_ids)
        except RecursionError:
            raise InputError("a schema is nested too deeply to be enforced") from None
        stop_ids = self._stop_ids | chat_format.stop_ids
        vocabulary = self._built_vocabulary()
        return GrammarConstraint(vocabulary, turn.grammar, stop_ids, turn.reasoning, turn.written)

    def _built_vocabulary(self) -> "Vocabulary":
        from colibri_py.text.enforce.matcher import Vocabulary

        with self._building:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._size, self._stop_ids)
            return self._vocabulary


def _has_demands(request: ChatRequest) -> bool:
    if read_response_format(request.response_format):
        return True
    if request.tool_choice in (None, "auto"):
        return any(tool.get("function", tool).get("strict") is True for tool in request.tools or ())
    return request.tool_choice != "none"
