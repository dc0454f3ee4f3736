"""The ids that end a text, as a model's configs give them."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from colibri_py.files import is_present, read_json
from colibri_py.models.families import family_of
from colibri_py.weights.config import Config
from colibri_py.weights.config_schema import ConfigSchema, Integer, Items
from colibri_py.weights.sources.gguf.header import is_gguf
from colibri_py.weights.sources.gguf.vocabulary import GgufVocabulary

_TokenId = Annotated[Integer, Field(ge=0, le=2**31 - 1)]
_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class _Stops(ConfigSchema):
    eos_token_id: Annotated[Items[_TokenId], _ONE_OR_MANY] = Field(default_factory=list)


def stop_ids(folder: Path) -> frozenset[int]:
    """Every `eos_token_id` of config.json, at both levels, and of generation_config.json.

    For a GGUF file, they are its end tokens.
    """
    if is_gguf(folder):
        return GgufVocabulary(folder).end_ids()
    config = Config.read(folder)
    files = [Config(config.path, [level]) for level in config.levels]
    generation = folder / "generation_config.json"
    if is_present(generation):
        files.append(Config(generation, [read_json(generation)]))
    elif not any("eos_token_id" in level for level in config.levels):
        default = family_of(config).eos_token_id
        return frozenset(() if default is None else (default,))
    ids = frozenset(token for file in files for token in _Stops.of(file).eos_token_id)
    return ids - {family_of(config).stray_eos_token_id} or ids
