"""Typed, checked access to a model's config.json."""

import json
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, Final, Self

from colibri_py.errors import CheckpointError
from colibri_py.files import is_present, read_json
from colibri_py.weights.family_keys import FAMILY_KEYS, NO_KEYS, FamilyKeys
from colibri_py.weights.sources.container import check_usable
from colibri_py.weights.sources.foreign import refuse_foreign_config, refuse_gguf_folder


class _Default(Enum):
    REQUIRED = "required"


REQUIRED: Final = _Default.REQUIRED

MOST_SIZE: Final = 2**22  # of a size in the config, and of a matrix's rows or columns
_MOST_LIST_ITEMS = 4096
# Planning takes time for each layer and expert. A context costs nothing until it is used.
_MOST_BY_KEY = {
    "num_hidden_layers": 512,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8192),
    "max_position_embeddings": 2**31 - 1,
}


class Config:
    """A model's settings. A key is looked up in `text_config`, then at the top level.

    The family's other spellings and its defaults apply. Null counts as absent. Every getter raises
    CheckpointError for a value of the wrong kind, and for an absent one unless it is given a
    default.
    """

    def __init__(
        self,
        path: Path,
        levels: Sequence[Mapping[str, Any]],
        prefix: str = "",
        keys: FamilyKeys = NO_KEYS,
    ) -> None:
        self.path = path
        self._levels = levels  # innermost first
        self._prefix = prefix  # what messages put before a key of this section
        self._keys = keys

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / "config.json"
        refuse_gguf_folder(folder)
        top = read_json(path)
        refuse_foreign_config(folder, top)
        check_usable(path, top)
        config = cls(path, [top])
        if config.has("text_config"):
            config = cls(path, [*config.section("text_config")._levels, top])
        if type(top.get("model_type")) is str:
            config._keys = FAMILY_KEYS.get(config.model_type, NO_KEYS)
        return config

    @property
    def model_type(self) -> str:
        """The top level's type. Kimi K3's `text_config` bears the name of its ancestor."""
        named = Config(self.path, self._levels[-1:], self._prefix).text("model_type")
        if named == "kimi_linear" and self.has("attn_res_block_size"):  # flattened into the top
            return "kimi_k31" if self.has("dsa_config") else "kimi_k3"
        return named

    def has(self, key: str) -> bool:
        return self._find(key) is not None

    def size(self, key: str, default: int | _Default = REQUIRED, *, minimum: int = 1) -> int:
        def accepts(value: Any) -> bool:
            return _is_integer(value) and value >= minimum

        size = int(self._get(key, default, accepts, f"an integer of at least {minimum}"))
        most = _MOST_BY_KEY.get(key, MOST_SIZE)
        if size > most and self.has(key):
            raise self.refuse(key, f"the limit is {most:,}")
        return size

    def number(self, key: str, default: float | _Default = REQUIRED) -> float:
        return float(self._get(key, default, _is_finite, "a finite number"))

    def bound(self, key: str, unbounded: float) -> float:
        """A number, or the infinity `unbounded`, which is also what an absent key means."""
        value = self._find(key)
        # JSON has no infinity, so transformers writes one as an object.
        if value in (unbounded, {"__float__": json.dumps(unbounded)}):
            return unbounded
        return self.number(key, unbounded)

    def flag(self, key: str, default: bool | _Default = REQUIRED) -> bool:
        return bool(self._get(key, default, lambda value: type(value) is bool, "true or false"))

    def text(self, key: str, default: str | _Default = REQUIRED) -> str:
        return str(self._get(key, default, lambda value: type(value) is str, "a string"))

    def integers(self, key: str, default: Sequence[int] | _Default = REQUIRED) -> list[int]:
        return list(map(int, self._get(key, default, _is_integer_list, "a list of integers")))

    def texts(self, key: str) -> list[str]:
        """A string counts as the list of its letters."""
        return list(self._get(key, REQUIRED, _is_text_list, "a list of strings"))

    def is_filled(self, key: str) -> bool:
        """Whether the value is other than null, false, zero or empty."""
        return bool(self._find(key))

    def section_keys(self) -> list[str]:
        """The keys that hold objects."""
        return [key for level in self._levels for key in level if type(level[key]) is dict]

    def section(self, key: str) -> "Config":
        """The object under `key`. Its keys do not fall back on the levels around it."""
        values = self._get(key, REQUIRED, lambda value: type(value) is dict, "an object")
        return Config(self.path, [values], f"{self._prefix}{key}.")

    def refuse(self, key: str, reason: str) -> CheckpointError:
        """An error, for the caller to raise, that names the file, the key and its value."""
        name, value = self._entry(key)
        shown = "missing"
        if value is not None:
            shown = textwrap.shorten(json.dumps(value)[:1000], width=200, placeholder=" ...")
        return CheckpointError(f"{self.path}: {self._prefix}{name} is {shown}: {reason}")

    def _find(self, key: str) -> Any:
        return self._entry(key)[1]

    def _entry(self, key: str) -> tuple[str, Any]:
        """The key as the file spells it, and its value."""
        for level in self._levels:
            for name in self._keys.spellings.get(key, (key,)):
                if level.get(name) is not None:
                    return name, level[name]
        return key, self._keys.defaults.get(key)

    def _get(self, key: str, default: object, accepts: Callable[[Any], bool], kind: str) -> Any:
        value = self._find(key)
        if value is None and default is not REQUIRED:
            return default
        if isinstance(value, list) and len(value) > _MOST_LIST_ITEMS:
            raise self.refuse(key, f"the limit is {_MOST_LIST_ITEMS:,} items")
        if not accepts(value):
            raise self.refuse(key, f"need {kind}")
        return value


def stop_ids(folder: Path) -> frozenset[int]:
    """Every `eos_token_id` of config.json, at both levels, and of generation_config.json."""
    config = Config.read(folder)
    sources = [Config(config.path, [level]) for level in config._levels]
    generation = folder / "generation_config.json"
    if is_present(generation):
        sources.append(Config(generation, [read_json(generation)]))
    elif not any("eos_token_id" in level for level in config._levels):
        sources = [config]  # the family's default

    ids: set[int] = set()
    for source in sources:
        value = source._get("eos_token_id", [], _is_token_ids, "a token id or a list of them")
        ids.update(map(int, _as_list(value)))
    return frozenset(ids)


def _is_integer(value: Any) -> bool:
    """isinstance would let true and false through."""
    return type(value) is int or (type(value) is float and value.is_integer())


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_integer_list(value: Any) -> bool:
    return type(value) is list and all(map(_is_integer, value))


def _is_text_list(value: Any) -> bool:
    return type(value) in (list, str) and all(type(item) is str for item in value)


def _is_token_ids(value: Any) -> bool:
    return all(_is_integer(item) and 0 <= item < 2**31 for item in _as_list(value))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
