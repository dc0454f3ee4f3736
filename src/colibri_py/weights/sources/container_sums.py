"""The checksums in a container's config.json, which tie its files together: see docs/formats.md."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from colibri_py._native import File, crc32c
from colibri_py.errors import CheckpointError
from colibri_py.files import MOST_TABLE_BYTES, read_file, read_json

CONFIG_FILE = "config.json"
CONFIG_KEY = "colibri_container"
CHECKED_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "added_tokens.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
_SUMS_KEY = "checksums"
_SHARD_SUFFIX = ".safetensors"


def with_sums(config: Mapping[str, Any], sums: Mapping[str, int]) -> dict[str, Any]:
    """A container's config that lists these checksums of other files, and its own."""
    listed = {name: _text(value) for name, value in sums.items()}
    listed[CONFIG_FILE] = _config_sum(config, listed)
    return {**config, CONFIG_KEY: config[CONFIG_KEY] | {_SUMS_KEY: listed}}


def check_config(path: Path, config: Mapping[str, Any]) -> None:
    listed = _listed_sums(path, config)
    if listed and CONFIG_FILE in listed and listed[CONFIG_FILE] != _config_sum(config, listed):
        raise _changed(path)


def folder_problems(folder: Path, shards: Iterable[File]) -> list[str]:
    """A line for each file that is not as `convert` wrote it. A release has no such record."""
    path = folder / CONFIG_FILE
    listed = _listed_sums(path, read_json(path)) if path.exists() else None
    problems = []
    for shard in shards:
        seed = shard.checksum_seed
        if listed is None and seed is not None:
            return [f"{path} is not the one that {shard.path} was written with: it lists no shard"]
        if listed is not None and (seed is None or listed.get(shard.path.name) != _text(seed)):
            problems.append(f"{shard.path} is damaged, or is not the shard that {path} lists")
    for name in CHECKED_FILES:
        if listed and name in listed:
            try:
                if _text(crc32c(read_file(folder / name, MOST_TABLE_BYTES))) != listed[name]:
                    raise _changed(folder / name)
            except CheckpointError as error:
                problems.append(str(error))
    return problems


def listed_shards(folder: Path) -> list[str]:
    """The names of a container's shards. Any other folder has none."""
    path = folder / CONFIG_FILE
    listed = _listed_sums(path, read_json(path)) if path.exists() else None
    return [name for name in listed or () if name.endswith(_SHARD_SUFFIX)]


def _listed_sums(path: Path, config: Mapping[str, Any]) -> dict[str, object] | None:
    record = config.get(CONFIG_KEY)
    if not isinstance(record, dict) or _SUMS_KEY not in record:
        return None
    listed = record[_SUMS_KEY]
    if not isinstance(listed, dict) or not all(map(_may_be_listed, listed)):
        raise CheckpointError(f"{path} is damaged: its {_SUMS_KEY} cannot be read")
    return listed


def _may_be_listed(name: str) -> bool:
    is_shard = name.endswith(_SHARD_SUFFIX) and name.isprintable() and "/" not in name
    return is_shard or name in (CONFIG_FILE, *CHECKED_FILES)


def _config_sum(config: Mapping[str, Any], listed: Mapping[str, object]) -> str:
    """Of its values, so that white space does not count, nor do the sums that a user may drop."""
    of_shards = {name: value for name, value in listed.items() if name.endswith(_SHARD_SUFFIX)}
    counted = {**config, CONFIG_KEY: config[CONFIG_KEY] | {_SUMS_KEY: of_shards}}
    return _text(crc32c(json.dumps(counted, sort_keys=True).encode()))


def _text(checksum: int) -> str:
    return f"{checksum:08x}"


def _changed(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is damaged: it does not match its checksum. If you changed it on purpose, "
        f'remove "{path.name}" from {_SUMS_KEY} in {path.with_name(CONFIG_FILE)}'
    )
