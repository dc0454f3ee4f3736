"""What every tokenizer offers, and the decoding of a stream of ids."""

import codecs
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from colibri_py.errors import InputError

Segment = int | str  # a control token, or text that is encoded on its own


class Tokenizer(Protocol):
    """A vocabulary of ordinary tokens, which spell text, and control tokens, which structure it."""

    @property
    def vocab_size(self) -> int:
        """One more than the last id. A model's head may have rows beyond, as padding."""

    @property
    def stop_ids(self) -> frozenset[int]:
        """The end tokens that the tokenizer's files name."""

    @property
    def control_ids(self) -> Mapping[str, int]:
        """The id of each control token, by its spelling."""

    def encode(self, text: str, *, allow_control: bool) -> list[int]:
        """Encode, adding no control token.

        Without `allow_control`, the text is a part of something longer: a control spelling is
        plain text, and no `opening_space` is put before it.
        """

    def opening_space(self, text: str, *, is_first: bool) -> str:
        """What the vocabulary puts before a prompt's first text, or one after a control token."""

    def encode_prompt(self, text: str) -> list[int]:
        """Encode a raw prompt: control spellings count, and a BOS is added if the files say so."""

    def count_in_steps(self, text: str, *, allow_control: bool = False) -> Iterator[int]:
        """Numbers that add up to the length of `encode`. Each takes little time and memory."""

    def token_bytes(self, token: int, /) -> bytes:
        """The bytes of a token; none for an id that only pads the model's vocabulary."""

    def is_control(self, token: int, /) -> bool:
        """Whether the token is structure rather than text."""


class Detokenizer:
    """Turns ids into text as they come. Bytes that are not UTF-8 become U+FFFD."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """Return the characters that this token completes."""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def finish(self) -> str:
        """Return what is left of an unfinished character, and start afresh."""
        return self._decoder.decode(b"", final=True)


def encode_segments(segments: Iterable[Segment], tokenizer: Tokenizer) -> list[int]:
    ids: list[int] = []
    for segment in segments:
        if isinstance(segment, int):
            ids.append(segment)
        else:
            space = tokenizer.opening_space(segment, is_first=not ids)
            ids += tokenizer.encode(space + segment, allow_control=False)
    return ids


def decode(tokenizer: Tokenizer, ids: Iterable[int]) -> str:
    """The text of `ids`, all at once. Control tokens are spelled out."""
    return b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")


def require_unicode(text: str, what: str = "the text") -> None:
    """Refuse lone surrogates, which is how Python holds input that was not valid UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: it holds the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None
