"""What a GGUF file's metadata says of its tokens, checked. `text/` makes a tokenizer of it."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.gguf.header import read_header

_T = TypeVar("_T", str, bool, int)
_PREFIX = "tokenizer.ggml."
_KINDS = {str: "a string", bool: "true or false", int: "an integer"}
_END_ROLES = ("eos", "eot", "eom")  # of a text, of a turn, and of a message that awaits a tool

# A converter keeps one of a model's end tokens, so the others are known only by their spelling.
_END_SPELLINGS = frozenset(
    {
        *("</s>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>"),
        *("<|eot_id|>", "<|eom_id|>"),  # Llama 3
        *("<|return|>", "<|call|>"),  # gpt-oss
        *("<eos>", "<turn|>", "<|tool_response>", "<end_of_turn>"),  # Gemma
        *("[EOS]", "[EOT]", "<|end_of_msg|>"),  # Kimi
        "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
    }
)


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufVocabulary:
    """The keys under `tokenizer.ggml`. Each is checked when it is first asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata = read_header(path).metadata

    @property
    def is_absent(self) -> bool:
        model = self.setting("model", str)
        return model in ("none", "no_vocab") or (model is None and not self._has("tokens"))

    @cached_property
    def spellings(self) -> list[str]:
        """By id, without those at the end that only pad the vocabulary to the head's rows."""
        spellings = list(self.strings("tokens"))
        while spellings and spellings[-1] == _padding(len(spellings) - 1):
            spellings.pop()
        return spellings

    @cached_property
    def added(self) -> dict[int, TokenType]:
        """The tokens that are found in a text as they are spelled, and are not made by merging."""
        spellings = self.spellings
        added = {}
        if self._has("token_type"):
            types = self.numbers("token_type")
            is_added = np.isin(
                types, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
            )
            for token in np.flatnonzero(is_added).tolist():
                if spellings[token] not in ("", _padding(token)):
                    added[token] = TokenType(types[token])

        # Files of fine-tuned models often have a marker down as an ordinary token.
        markers = [token for token in self._spelled_ends if spellings[token].startswith("<|")]
        for role in ("bos", *_END_ROLES):
            named = self.token_in_role(role)
            if named is not None and (named in added or _is_bracketed(spellings[named])):
                markers.append(named)
        return added | dict.fromkeys(markers, TokenType.CONTROL)

    def end_ids(self) -> frozenset[int]:
        """Every id that ends a text or a turn."""
        named = [self.setting(f"{role}_token_id", int) for role in _END_ROLES]
        ids = {token for token in named if token is not None}
        if self._has("eos_token_ids"):  # Ollama's
            ids.update(map(int, self._array("eos_token_ids")))
        if not self.is_absent:
            ends = {self.spellings[end]: end for end in self._spelled_ends if end in self.added}
            if "<|return|>" in ends:  # In harmony, a turn has several messages.
                ends.pop("<|end|>", None)
            ids.update(ends.values())
        return frozenset(token for token in ids if 0 <= token < 2**31)

    def token_in_role(self, role: str) -> int | None:
        """Such as the "bos". Converters write an id beyond the vocabulary where there is none."""
        token = self.setting(f"{role}_token_id", int)
        return token if token is not None and 0 <= token < len(self.spellings) else None

    def setting(self, key: str, kind: type[_T]) -> _T | None:
        value = self.metadata.get(_PREFIX + key)
        if value is None or isinstance(value, kind):
            return value
        raise self.refuse(key, f"must be {_KINDS[kind]}")

    def strings(self, key: str) -> Sequence[str]:
        value = self.metadata.get(_PREFIX + key)
        if value is None:
            raise self.refuse(key, "is missing")
        if isinstance(value, Sequence) and not isinstance(value, str):
            if all(isinstance(item, str) for item in value[:1]):  # An array has one type.
                return value
        elif isinstance(value, np.ndarray) and not value.size:
            return []
        raise self.refuse(key, "must be a list of strings")

    def numbers(self, key: str) -> np.ndarray:
        """One for each of `spellings`."""
        values, count = self._array(key), len(self.spellings)
        if len(values) < count:
            raise self.refuse(key, f"has {len(values):,} entries for {count:,} tokens")
        return values[:count]

    def refuse(self, key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {_PREFIX}{key} {reason}")

    @cached_property
    def _spelled_ends(self) -> list[int]:
        return [token for token, text in enumerate(self.spellings) if text in _END_SPELLINGS]

    def _has(self, key: str) -> bool:
        return _PREFIX + key in self.metadata

    def _array(self, key: str) -> np.ndarray:
        value = self.metadata.get(_PREFIX + key)
        if not isinstance(value, np.ndarray) or not np.isfinite(value).all():
            raise self.refuse(key, "is missing" if value is None else "must be a list of numbers")
        return value


def _padding(token: int) -> str:
    return f"[PAD{token}]"


def _is_bracketed(spelling: str) -> bool:
    return len(spelling) > 2 and spelling[0] + spelling[-1] in ("<>", "[]")
