"""The settings that a model keeps beside its vocabulary."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError
from colibri_py.files import is_present, read_json
from colibri_py.text.json_text import is_writable
from colibri_py.text.tokenizers.gguf.settings import settings_of
from colibri_py.weights.sources.gguf.header import is_gguf
from colibri_py.weights.sources.gguf.vocabulary import GgufVocabulary

_TOKEN_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token")
_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")


class TokenizerConfig:
    """`tokenizer_config.json`, and the older files beside it. All may be absent.

    For a GGUF file, it is what the metadata says. No file beside that one counts.
    """

    def __init__(self, folder: Path, vocabulary: GgufVocabulary | None = None) -> None:
        """A caller that has the file's `vocabulary` passes it, so that it is not decoded again."""
        self.has_folder = not is_gguf(folder)
        if self.has_folder:
            self.path = folder / "tokenizer_config.json"
            self.settings = read_json(self.path) if is_present(self.path) else {}
        else:
            self.path = folder
            self.settings = settings_of(vocabulary or GgufVocabulary(folder))
        self.named_tokens: dict[str, str] = {}  # such as "eos_token": "[EOS]"
        self._sources: dict[str, Path] = {}

        self._unnamed_tokens: list[str] = []

        files = [(self.path, self.settings)]
        if self.has_folder and is_present(token_map := folder / "special_tokens_map.json"):
            # The later file wins. A config that lists its added tokens supersedes the map.
            place = 0 if "added_tokens_decoder" in self.settings else 1
            files.insert(place, (token_map, read_json(token_map)))
        for path, settings in files:
            for key, entry in settings.items():
                self._name_token(key, entry, path)

    def added_tokens(self) -> list[dict[str, Any]]:
        """Those that these files list, in the order of their ids, each with its `content`."""
        listed = self.settings.get("added_tokens_decoder")
        path = self.path.with_name("added_tokens.json")
        if listed is None and self.has_folder and is_present(path):
            listed = {token: {"content": text} for text, token in read_json(path).items()}
        return [listed[token] for token in sorted(listed, key=int)] if listed else []

    def special_spellings(self) -> list[str]:
        return [*self.named_tokens.values(), *self._unnamed_tokens]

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
        if key in _LIST_KEYS and isinstance(entry, dict):
            for name, token in entry.items():
                if name not in _LIST_KEYS:
                    self._name_token(name, token, path)
        elif key in _LIST_KEYS and isinstance(entry, list):
            self._unnamed_tokens += [
                token_spelling(token, f"{path}: {key}") for token in entry if token
            ]
        elif entry not in (None, "") and (
            key in _TOKEN_KEYS or (key.endswith("_token") and isinstance(entry, str | dict))
        ):
            self.named_tokens[key] = token_spelling(entry, f"{path}: {key}")
            self._sources[key] = path


def token_spelling(entry: object, where: str) -> str:
    """A token is given either as its spelling or as an object with the spelling as `content`."""
    spelling = entry.get("content") if isinstance(entry, dict) else entry
    if not isinstance(spelling, str) or not spelling or not is_writable(spelling):
        raise CheckpointError(f"{where} must spell a token, got {entry!r}")
    return spelling
