"""How long a prompt is, found without tokenizing more of it than the answer needs.

A tokenizer takes a hundred times a text's size in memory, so a long text is counted in steps, and
is encoded only once it is known to be near the context or within it.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain

from colibri_py.errors import ContextError
from colibri_py.text.tokenizers.base import Segment, Tokenizer

SHORT_PROMPT = 65_536  # characters, which are encoded with no more ado
_COUNTED_EXCESS = 65_536  # tokens beyond the context, up to which a refusal gives the length
_COUNTED_ENTRIES = 4096  # and likewise messages, calls and tools, however small the context
_SPARSE = 6  # characters to a token: more than prose or code have
_WORD = 64  # characters of a text that is likely to recur, such as a role or a tag


def count_tokens(segments: Iterable[Segment], tokenizer: Tokenizer) -> int:
    return sum(_counts(segments, tokenizer))


def check_length(
    segments: Iterable[Segment], characters: int, tokenizer: Tokenizer, context: int | None
) -> None:
    """Raises `ContextError` for a prompt that is too long to be worth encoding."""
    if context is not None and _is_long(characters, context):
        _check_counts(_counts(segments, tokenizer), context)


def check_raw_length(text: str, tokenizer: Tokenizer, context: int) -> None:
    """`check_length` for a raw prompt, in which control spellings count."""
    if _is_long(len(text), context):
        start = len(tokenizer.encode_prompt(""))
        _check_counts(chain([start], tokenizer.count_in_steps(text, allow_control=True)), context)


def check_entries(entries: int, context: int | None) -> None:
    """Each message, call and tool takes a token at least."""
    if context is not None and entries > max(context, _COUNTED_ENTRIES):
        raise ContextError(entries, context, is_exact=False)


class Gauge:
    """Is shown a request as it is read, and stops one that is far too long before it is laid out.

    It tokenizes nothing until it has seen more text than any ordinary prompt that fits.
    """

    def __init__(self, tokenizer: Tokenizer, context: int | None) -> None:
        self._tokenizer = tokenizer
        self._context = context
        self._entries = 0
        self._tokens = 0
        self._uncounted: list[str] = []
        self._uncounted_characters = 0

    def add_entries(self, entries: int) -> None:
        self._entries += entries
        check_entries(self._entries, self._context)

    def add_text(self, text: str) -> None:
        if self._context is None:
            return
        self._uncounted.append(text.strip())  # as a template may
        self._uncounted_characters += len(self._uncounted[-1])
        most = _near(self._context) + _COUNTED_EXCESS
        if self._uncounted_characters <= _SPARSE * (most - self._tokens):
            return
        joined = "".join(self._uncounted)
        self._uncounted, self._uncounted_characters = [], 0
        for count in self._tokenizer.count_in_steps(joined):
            self._tokens += count
            if self._tokens > most:
                raise ContextError(self._tokens, self._context, is_exact=False)


def _is_long(characters: int, context: int) -> bool:
    return characters > max(SHORT_PROMPT, _SPARSE * context)


def _check_counts(counts: Iterable[int], context: int) -> None:
    tokens = 0
    for count in counts:
        if tokens > _near(context) + _COUNTED_EXCESS:
            raise ContextError(tokens, context, is_exact=False)
        tokens += count
    if tokens > _near(context):
        raise ContextError(tokens, context)


def _near(context: int) -> int:
    """Counting in steps may be off by a token at a seam, so a close call is left to encoding."""
    return context + context // 8 + 64


def _counts(segments: Iterable[Segment], tokenizer: Tokenizer) -> Iterator[int]:
    count_word = lru_cache(1024)(lambda word: len(tokenizer.encode(word, allow_control=False)))
    for segment in segments:
        if isinstance(segment, int):
            yield 1
        elif len(segment) <= _WORD:
            yield count_word(segment)
        else:
            yield from tokenizer.count_in_steps(segment)
