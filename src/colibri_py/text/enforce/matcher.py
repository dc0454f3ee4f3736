"""Follows a reply through its grammar, and says which tokens may come next."""

from collections.abc import Set
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from colibri_py.errors import InputError
from colibri_py.text.enforce.grammar import LIMITS, brief
from colibri_py.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Reasoning:
    """Where a reply thinks. The grammar sees the tokens around that, and none between them.

    Attributes:
        end: The token that closes it.
        start: The token that opens it, or None if the prompt has done so.
        forbidden: Tokens that would leave it by another way.
    """

    end: int
    start: int | None = None
    forbidden: tuple[int, ...] = ()


class Vocabulary:
    """The first `size` tokens, as llguidance needs them. No text matches a control token."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Set[int]) -> None:
        self.size = size
        self.encode = _Spellings(tokenizer, size, stop_ids)
        self.table = LLTokenizer(TokenizerWrapper(self.encode))


class _Spellings:
    """What `TokenizerWrapper` reads. A model has several stop ids, so one is added for them all."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Set[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = size
        self.tokens = [*map(tokenizer.token_bytes, range(size)), b""]
        self.special_token_ids = [
            token
            for token, spelling in enumerate(self.tokens)
            if not spelling or token in stop_ids or tokenizer.is_control(token)
        ]
        for token in self.special_token_ids:
            self.tokens[token] = f"<[{token}]>".encode()
        self._byte_ids = {text[0]: at for at, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, though a tokenizer may normalize or add a space."""
        ids = self._tokenizer.encode(text, allow_control=False)
        is_known = max(ids, default=0) < self.eos_token_id
        if is_known and b"".join(self.tokens[token] for token in ids) == text.encode():
            return ids
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]


class GrammarConstraint:
    """The `Constraint` of one reply, whose text so far is `written`."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        grammar: str,
        stop_ids: Set[int],
        reasoning: Reasoning | None = None,
        written: str = "",
    ) -> None:
        self._size = vocabulary.size
        self._stop_ids = [token for token in stop_ids if token < self._size]
        if not self._stop_ids:
            raise InputError("output cannot be enforced: this model has no token that ends a reply")
        self._reasoning = reasoning
        self._is_thinking = reasoning is not None and reasoning.start is None
        self._matcher = LLMatcher(vocabulary.table, grammar, log_level=0, limits=LIMITS)
        self._check()
        if written and not self._matcher.consume_tokens(vocabulary.encode(written)):
            raise InputError("the message to continue does not start as response_format demands")
        self._grammar_mask()  # Some grammars fail only now, and that is still before any work.

    def mask(self) -> NDArray[np.bool_]:
        if not (self._reasoning and self._is_thinking):
            return self._grammar_mask()
        # A turn that ended here would have its reasoning for an answer.
        allowed = np.ones(self._size, np.bool_)
        allowed[[*self._stop_ids, *self._reasoning.forbidden]] = False
        return allowed

    def push(self, token: int) -> None:
        if token in self._stop_ids:
            return
        if self._reasoning:
            if self._is_thinking and token != self._reasoning.end:
                return
            self._is_thinking = token == self._reasoning.start
        self._matcher.consume_token(token)

    def count_allowed(self, tokens: list[int]) -> int:
        if self._reasoning and self._is_thinking:
            return len(tokens)
        return self._matcher.validate_tokens(tokens)

    def _grammar_mask(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._size + 1, bitorder="little").view(np.bool_)
        allowed[self._stop_ids] = allowed[self._size]
        return allowed[: self._size]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"the output cannot be enforced: {brief(self._matcher.get_error())}")
