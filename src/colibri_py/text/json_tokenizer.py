"""The tokenizer of a Hugging Face `tokenizer.json`."""

import json
import re
from collections.abc import Callable
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import tokenizers

from colibri_py.checkpoint.config import MOST_SIZE
from colibri_py.checkpoint.files import read_json_table
from colibri_py.errors import CheckpointError
from colibri_py.text.tokenizer import require_unicode
from colibri_py.text.tokenizer_config import TokenizerConfig
from colibri_py.text.tokenizer_guards import blaming_tokenizer, check_stages


class JsonTokenizer:
    """The `Tokenizer` of a byte-level or SentencePiece-style `tokenizer.json`."""

    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        description = read_json_table(path)
        self._path = path
        with blaming_tokenizer(path):
            self._with_control = _build(description)
        self._spelling_to_bytes = _choose_decoder(description.get("decoder"), path)
        self._added = self._with_control.get_added_tokens_decoder()
        self.vocab_size: int = max(self._with_control.get_vocab().values(), default=0) + 1
        if self.vocab_size > MOST_SIZE:
            raise CheckpointError(f"{path} has a token id of {MOST_SIZE:,} or more")
        self.control_ids = {
            added.content: token for token, added in self._added.items() if added.special
        }
        self.stop_ids = frozenset(config.ids_named("eos_token", self._with_control.token_to_id))
        self._prompt_start = self._find_prompt_start(config)

    def encode(self, text: str, *, allow_control: bool) -> list[int]:
        require_unicode(text)
        with blaming_tokenizer(self._path):
            tokenizer = self._with_control if allow_control else self._without_control
            encoding = tokenizer.encode(text, add_special_tokens=False)
        if allow_control:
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

    def encode_prompt(self, text: str) -> list[int]:
        return self._prompt_start + self.encode(text, allow_control=True)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        spelling = self._with_control.id_to_token(token)
        return b"" if spelling is None else self._spelling_to_bytes(spelling)

    def is_control(self, token: int) -> bool:
        return token in self._added and bool(self._added[token].special)

    @cached_property
    def _without_control(self) -> tokenizers.Tokenizer:
        # A copy, because flipping the switch for each call would not be safe among threads.
        copy = tokenizers.Tokenizer.from_str(self._with_control.to_str())
        copy.encode_special_tokens = True
        return copy

    def _find_prompt_start(self, config: TokenizerConfig) -> list[int]:
        """What the post-processor puts before a text, or else the BOS that the config asks for."""
        with blaming_tokenizer(self._path):
            probe = self._with_control.encode("a")
        leading = len(list(takewhile(bool, probe.special_tokens_mask)))
        if not leading and config.settings.get("add_bos_token"):
            return config.ids_named("bos_token", self._with_control.token_to_id)
        return list(probe.ids[:leading])


def _build(description: dict[str, Any]) -> tokenizers.Tokenizer:
    check_stages(description)
    # Markers such as <think> are often not flagged as special, yet they are structure. The runs
    # of whitespace that some vocabularies add are only text.
    description["added_tokens"] = description.get("added_tokens") or []
    for added in description["added_tokens"]:
        added["special"] = added["special"] or not added["content"].isspace()
    whole_texts = description | {"truncation": None, "padding": None}
    return tokenizers.Tokenizer.from_str(json.dumps(whole_texts))


def _choose_decoder(decoder: dict[str, Any] | None, path: Path) -> Callable[[str], bytes]:
    """The library decodes only to text, which loses a token that holds part of a character."""
    steps = decoder.get("decoders", [decoder]) if decoder else []
    kinds = [step.get("type") for step in steps]
    if "ByteLevel" in kinds:
        return _byte_level_bytes
    if "ByteFallback" in kinds or "Metaspace" in kinds:
        return _sentencepiece_bytes
    raise CheckpointError(
        f"{path}: need a ByteLevel, ByteFallback or Metaspace decoder, got {kinds or 'none'}"
    )


def _byte_level_alphabet() -> dict[str, bytes]:
    """GPT-2's spelling of bytes: visible Latin-1 stands for itself, the rest counts from U+0100."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [value for value in range(256) if value not in visible]
    alphabet = {chr(value): bytes([value]) for value in visible}
    return alphabet | {chr(0x100 + place): bytes([value]) for place, value in enumerate(hidden)}


_BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


def _byte_level_bytes(spelling: str) -> bytes:
    return b"".join(_BYTE_LEVEL_ALPHABET.get(letter, letter.encode()) for letter in spelling)


def _sentencepiece_bytes(spelling: str) -> bytes:
    if single_byte := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", spelling):
        return bytes.fromhex(single_byte[1])
    return spelling.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
