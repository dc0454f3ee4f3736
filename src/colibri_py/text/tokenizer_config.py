"""The settings that a model folder keeps beside its vocabulary."""

from collections.abc import Callable
from pathlib import Path

from colibri_py.checkpoint.files import is_present, read_json
from colibri_py.errors import CheckpointError
from colibri_py.text.json_text import is_writable

_TOKEN_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizerConfig:
    """`tokenizer_config.json`, with `special_tokens_map.json` behind it. Both may be absent."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer_config.json"
        self.settings = read_json(self.path) if is_present(self.path) else {}
        self.named_tokens: dict[str, str] = {}  # such as "eos_token": "[EOS]"
        self._sources: dict[str, Path] = {}

        token_map = folder / "special_tokens_map.json"
        if is_present(token_map):
            for key, entry in read_json(token_map).items():
                self._name_token(key, entry, token_map)
        for key, entry in self.settings.items():
            self._name_token(key, entry, self.path)

    def ids_named(self, key: str, look_up: Callable[[str], int | None]) -> list[int]:
        """The id of the token that `key` names, or nothing if it names none."""
        if key not in self.named_tokens:
            return []
        spelling = self.named_tokens[key]
        token = look_up(spelling)
        if token is None:
            raise CheckpointError(
                f"{self._sources[key]}: {key} {spelling!r} is not in the vocabulary"
            )
        return [token]

    def _name_token(self, key: str, entry: object, path: Path) -> None:
        if key in _TOKEN_KEYS and entry is not None:
            self.named_tokens[key] = token_spelling(entry, f"{path}: {key}")
            self._sources[key] = path


def token_spelling(entry: object, where: str) -> str:
    """A token is given either as its spelling or as an object with the spelling as `content`."""
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    if not isinstance(spelling, str) or not spelling or not is_writable(spelling):
        raise CheckpointError(f"{where} must spell a token, got {entry!r}")
    return spelling
