"""Vocabularies in SentencePiece's style, as Gemma's and Llama 2's are.

A space is spelled `▁`, and a character with no token of its own is spelled in byte tokens. Llama 2
also puts a space before a text, so that its first word has the same token as anywhere else.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

Description = dict[str, Any]  # the contents of a `tokenizer.json`

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")


def spelled_bytes(spelling: str) -> bytes:
    if single_byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(single_byte[1])
    return spelling.replace(SPACE, " ").encode()


def with_configured_spaces(description: Description, settings: Mapping[str, Any]) -> Description:
    """For Llama's class, transformers takes the rule from the settings and not from the file."""
    has_bytes = description["model"].get("byte_fallback")
    if settings.get("tokenizer_class") not in _LLAMA_CLASSES or not has_bytes:
        return description
    scheme = "always" if settings.get("legacy") else "first"
    step = {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": "never" if settings.get("add_prefix_space") is False else scheme,
        "split": False,
    }
    return description | {"normalizer": None, "pre_tokenizer": step}


class OpeningSpace:
    """The space that a tokenizer puts before a text, and perhaps after each control token."""

    def __init__(self, description: Description) -> None:
        self._is_unconditional = any(_space_steps(description))
        self._schemes = {step.get("prepend_scheme", "always") for step in _metaspaces(description)}

    def before(self, text: str, *, is_first: bool) -> str:
        is_wanted = "always" in self._schemes or (is_first and "first" in self._schemes)
        is_missing = is_wanted and not text.startswith((" ", SPACE))
        return " " if text and (self._is_unconditional or is_missing) else ""


def remove_opening_space(description: Description) -> None:
    for step in _space_steps(description):
        step.clear()
        step.update(type="Sequence", normalizers=[])
    for step in _metaspaces(description):
        step["prepend_scheme"] = "never"


def _space_steps(description: Description) -> Iterator[dict[str, Any]]:
    steps = _steps(description.get("normalizer"), "normalizers")
    return (step for step in steps if step.get("prepend") == SPACE)


def _metaspaces(description: Description) -> Iterator[dict[str, Any]]:
    steps = _steps(description.get("pre_tokenizer"), "pretokenizers")
    return (step for step in steps if step.get("type") == "Metaspace")


def _steps(stage: dict[str, Any] | None, sequence_key: str) -> Iterator[dict[str, Any]]:
    if stage and sequence_key in stage:
        for step in stage[sequence_key]:
            yield from _steps(step, sequence_key)
    elif stage:
        yield stage
