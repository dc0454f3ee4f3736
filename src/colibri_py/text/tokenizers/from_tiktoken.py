"""Kimi's tokenizer. The pattern and the cutting of long texts are fixed by Moonshot AI's format."""

import base64
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import tiktoken

from colibri_py.errors import CheckpointError
from colibri_py.files import read_file
from colibri_py.text.tokenizers.base import require_unicode
from colibri_py.text.tokenizers.config import TokenizerConfig, token_spelling

_CONTROL_TOKENS = 256  # they follow the ordinary tokens
_WINDOW = 400_000  # code points
_LONGEST_RUN = 25_000  # code points, of whitespace or of anything else

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class TiktokenTokenizer:
    """The `Tokenizer` of tiktoken's ranks. With the control tokens, they leave out no id."""

    def __init__(
        self,
        ranks: dict[bytes, int],
        control_ids: dict[str, int],
        path: Path,
        config: TokenizerConfig,
    ) -> None:
        for value in range(256):
            if bytes([value]) not in ranks:
                raise CheckpointError(f"{path}: there is no token for the byte 0x{value:02x}")
        self.vocab_size = len(ranks) + len(control_ids)
        self.control_ids = control_ids
        self._control_tokens = frozenset(control_ids.values())
        self.stop_ids = frozenset(config.ids_named("eos_token", self.control_ids.get))
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=self.control_ids
        )

    def encode(self, text: str, *, allow_control: bool) -> list[int]:
        return list(chain.from_iterable(self._encode_parts(text, allow_control)))

    def opening_space(self, text: str, *, is_first: bool) -> str:
        return ""

    def count_in_steps(self, text: str, *, allow_control: bool = False) -> Iterator[int]:
        return map(len, self._encode_parts(text, allow_control))

    def encode_prompt(self, text: str) -> list[int]:
        return self.encode(text, allow_control=True)

    def token_bytes(self, token: int) -> bytes:
        if token >= self.vocab_size:
            return b""
        return self._encoding.decode_single_token_bytes(token)

    def is_control(self, token: int) -> bool:
        return token in self._control_tokens

    def _encode_parts(self, text: str, allow_control: bool) -> Iterator[list[int]]:
        for part in _cut_long_text(text):
            require_unicode(part)
            if allow_control:
                yield self._encoding.encode(part, allowed_special="all")
            else:
                yield self._encoding.encode_ordinary(part)


def read_tiktoken(path: Path, config: TokenizerConfig) -> TiktokenTokenizer:
    """The tokenizer of a `tiktoken.model` file."""
    ranks = _read_ranks(path)
    control_range = range(len(ranks), len(ranks) + _CONTROL_TOKENS)
    return TiktokenTokenizer(ranks, _name_control_tokens(control_range, config, path), path, config)


def _read_ranks(path: Path) -> dict[bytes, int]:
    # tiktoken's own reader may leave a cached copy of the file, and goes on serving that copy.
    lines = read_file(path).rstrip().splitlines()

    ranks = {}
    for number, line in enumerate(lines, start=1):
        try:
            spelling, rank = line.split()
            ranks[base64.b64decode(spelling, validate=True)] = int(rank)
        except ValueError:
            raise CheckpointError(
                f"{path}: line {number} is not a token in base64 followed by its id"
            ) from None

    if sorted(ranks.values()) != list(range(len(lines))):
        raise CheckpointError(f"{path}: a token or an id is repeated or missing")
    return ranks


def _name_control_tokens(ids: range, config: TokenizerConfig, vocabulary: Path) -> dict[str, int]:
    named = config.settings.get("added_tokens_decoder")
    if not isinstance(named, dict):
        raise CheckpointError(
            f"{config.path} is missing or has no added_tokens_decoder to name the control tokens"
        )
    spellings = {token: f"<|reserved_token_{token}|>" for token in ids}
    for key, entry in named.items():
        if not re.fullmatch(r"\d{1,9}", key) or int(key) not in ids:
            raise CheckpointError(
                f"{config.path} names the control token {key}, but those of {vocabulary} are "
                f"{ids[0]} to {ids[-1]}: one of the files is incomplete or from another model"
            )
        spellings[int(key)] = token_spelling(entry, f"{config.path}: added token {key}")

    control_ids = {spelling: token for token, spelling in spellings.items()}
    if len(control_ids) != len(ids):
        raise CheckpointError(f"{config.path}: two control tokens have the same spelling")
    return control_ids


def _cut_long_text(text: str) -> Iterator[str]:
    """Yield the parts that are encoded independently. The cuts decide ids, so they are exact."""
    if len(text) <= _LONGEST_RUN:
        yield text
        return
    for window_start in range(0, len(text), _WINDOW):
        window = text[window_start : window_start + _WINDOW]
        start = 0
        for run in re.finditer(r"\s+|\S+", window):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield window[start:cut]
                start = cut
        yield window[start:]
