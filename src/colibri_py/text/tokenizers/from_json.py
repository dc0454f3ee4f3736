"""The tokenizer of a Hugging Face `tokenizer.json`."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers

from colibri_py.errors import CheckpointError
from colibri_py.text.tokenizers import sentencepiece
from colibri_py.text.tokenizers.base import require_unicode
from colibri_py.text.tokenizers.config import TokenizerConfig
from colibri_py.text.tokenizers.guards import blaming_tokenizer, check_stages
from colibri_py.weights.config import MOST_SIZE

_MATCHING_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
_STEP = 24_576  # characters that are counted at once
_OVERLAP = 768  # characters, within which a tokenizer forgets where it started


class JsonTokenizer:
    """The `Tokenizer` of a byte-level or SentencePiece-style `tokenizer.json`."""

    def __init__(self, description: dict[str, Any], path: Path, config: TokenizerConfig) -> None:
        self._path = path
        with blaming_tokenizer(path):
            description = sentencepiece.with_configured_spaces(description, config.settings)
            self._with_control = _build(description)
            self._opening_space = sentencepiece.OpeningSpace(description)
        _add_configured_tokens(self._with_control, config)
        self._spelling_to_bytes = _choose_decoder(description.get("decoder"), path)
        self._added = self._with_control.get_added_tokens_decoder()
        self.vocab_size: int = max(self._with_control.get_vocab().values(), default=0) + 1
        if self.vocab_size > MOST_SIZE:
            raise CheckpointError(f"{path} has a token id of {MOST_SIZE:,} or more")
        self.control_ids = {
            added.content: token for token, added in self._added.items() if added.special
        }
        self._control_tokens = frozenset(self.control_ids.values())
        self.stop_ids = frozenset(config.ids_named("eos_token", self._with_control.token_to_id))
        self._prompt_start = self._find_prompt_start()

    def encode(self, text: str, *, allow_control: bool) -> list[int]:
        require_unicode(text)
        with blaming_tokenizer(self._path):
            tokenizer = self._with_control if allow_control else self._without_control
            if len(text) <= _OVERLAP + _STEP:
                encoding = tokenizer.encode(text, add_special_tokens=False)
            else:  # Only the call for a batch lets other threads run meanwhile.
                (encoding,) = tokenizer.encode_batch([text], add_special_tokens=False)
        if allow_control or self._control_tokens.isdisjoint(encoding.ids):
            return list(encoding.ids)

        ids: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if self.is_control(token) and end - start > 1:
                # Some vocabularies also reach a control token by ordinary merging.
                for character in text[start:end]:
                    ids += self.encode(character, allow_control=False)
            else:
                ids.append(token)
        return ids

    def opening_space(self, text: str, *, is_first: bool) -> str:
        return self._opening_space.before(text, is_first=is_first)

    def count_in_steps(self, text: str, *, allow_control: bool = False) -> Iterator[int]:
        # A cut changes the tokens beside it. So each step starts a little early, and counts what
        # it adds to that overlap: the effects of both cuts are in both terms, and cancel.
        for start in range(0, len(text), _STEP):
            overlap = text[max(0, start - _OVERLAP) : start]
            step = self.encode(overlap + text[start : start + _STEP], allow_control=allow_control)
            known = self.encode(overlap, allow_control=allow_control) if overlap else []
            yield len(step) - len(known)

    def encode_prompt(self, text: str) -> list[int]:
        return self._prompt_start + self.encode(text, allow_control=True)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            content: str = self._added[token].content
            if self.is_control(token) or self._spelling_to_bytes is _byte_level_bytes:
                return content.encode()
        spelling = self._with_control.id_to_token(token)
        return b"" if spelling is None else self._spelling_to_bytes(spelling)

    def is_control(self, token: int) -> bool:
        return token in self._control_tokens

    @cached_property
    def _without_control(self) -> tokenizers.Tokenizer:
        # A copy, because flipping the switch for each call would not be safe among threads.
        source = self._with_control.to_str()
        if self.opening_space("a", is_first=True):
            sentencepiece.remove_opening_space(description := json.loads(source))
            source = json.dumps(description)
        copy = tokenizers.Tokenizer.from_str(source)
        copy.encode_special_tokens = True
        return copy

    def _find_prompt_start(self) -> list[int]:
        """What the post-processor puts before a text. Beside it, `add_bos_token` means nothing."""
        with blaming_tokenizer(self._path):
            probe = self._with_control.encode("a")
        leading = len(list(takewhile(bool, probe.special_tokens_mask)))
        return list(probe.ids[:leading])


def _build(description: dict[str, Any]) -> tokenizers.Tokenizer:
    check_stages(description)
    description["added_tokens"] = description.get("added_tokens") or []
    for added in description["added_tokens"]:
        added["special"] = added["special"] or _is_marker(added["content"])
    whole_texts = description | {"truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_str(json.dumps(whole_texts))


def _is_marker(spelling: str) -> bool:
    """Such as <think>, which is structure even if it is not flagged as special.

    The letters, words and runs of whitespace that some vocabularies add are only text.
    """
    text = spelling.replace(sentencepiece.SPACE, " ")
    return not all(letter.isalnum() or letter.isspace() for letter in text)


def _add_configured_tokens(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """The other files may add tokens, or change how one takes the spaces beside it."""
    with blaming_tokenizer(config.path):
        present = {added.content: added for added in tokenizer.get_added_tokens_decoder().values()}
        wanted = {}
        for entry in config.added_tokens():
            spelling = entry["content"]
            flags = {flag: entry[flag] for flag in _MATCHING_FLAGS if flag in entry}
            known = present.get(spelling)
            if not known or any(getattr(known, flag) != value for flag, value in flags.items()):
                wanted[spelling] = flags
        for spelling in config.special_spellings():
            if spelling not in present and tokenizer.token_to_id(spelling) is not None:
                wanted.setdefault(spelling, {})
        named = {spelling for spelling in config.special_spellings() if not spelling.isspace()}
        tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    spelling, special=spelling in named or _is_marker(spelling), **flags
                )
                for spelling, flags in wanted.items()
            ]
        )


def _choose_decoder(decoder: dict[str, Any] | None, path: Path) -> Callable[[str], bytes]:
    """The library decodes only to text, which loses a token that holds part of a character."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    kinds = [step.get("type") for step in steps]
    if "ByteLevel" in kinds:
        return _byte_level_bytes
    if "ByteFallback" in kinds or "Metaspace" in kinds:
        return sentencepiece.spelled_bytes
    raise CheckpointError(
        f"{path}: need a ByteLevel, ByteFallback or Metaspace decoder, got {kinds or 'none'}"
    )


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's spelling of bytes: visible Latin-1 stands for itself, the rest counts from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [value for value in range(256) if value not in visible]
    alphabet = {chr(value): bytes([value]) for value in visible}
    return alphabet | {chr(0x100 + place): bytes([value]) for place, value in enumerate(hidden)}


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


def _byte_level_bytes(spelling: str) -> bytes:
    return b"".join(BYTE_LEVEL_ALPHABET.get(letter, letter.encode()) for letter in spelling)
