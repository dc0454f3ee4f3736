"""What colibri's containers add to safetensors files and to config.json: see docs/formats.md.

Users keep these files, so a name or a meaning here changes only with a new version.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colibri_py._native import CHECKSUM_BLOCK, Format, MatrixLayout, format_info
from colibri_py.errors import CheckpointError
from colibri_py.files import parse_json
from colibri_py.weights.sources import container_sums

VERSION = 1
CONFIG_KEY = container_sums.CONFIG_KEY
PADDING_SUFFIX = ".padding"  # safetensors allows no gap between tensors
QUANTIZED_FORMATS = {format.name: format for format in Format if not format_info(format).is_float}

_VERSION_KEY = "colibri.version"
_MATRICES_KEY = "colibri.matrices"
_ORIGIN_KEY = "colibri.origin"
_CHECKSUM_BYTES = 4


def metadata_for(matrices: Mapping[str, MatrixLayout], origin: str | None = None) -> dict[str, str]:
    """A file's `__metadata__`, given its quantized matrices by tensor name.

    Args:
        origin: For a file with checksums, a name that no file with other weights has.
    """
    kinds = defaultdict(list)
    for name, layout in matrices.items():
        kinds[layout.format.name, layout.group, layout.rows, layout.cols].append(name)
    records = [
        {"format": format_name, "group": group, "shape": [rows, cols], "tensors": names}
        for (format_name, group, rows, cols), names in kinds.items()
    ]
    metadata = {_VERSION_KEY: str(VERSION), _MATRICES_KEY: json.dumps(records)}
    return metadata if origin is None else metadata | {_ORIGIN_KEY: origin}


def origin_of(metadata: object) -> str | None:
    """None for a file without checksums."""
    if not isinstance(metadata, dict) or _ORIGIN_KEY not in metadata:
        return None
    return str(metadata[_ORIGIN_KEY])


def checksum_table_name(origin: str) -> str:
    return f"{origin}.checksums"


def table_bytes(covered_bytes: int) -> int:
    return covered_bytes // CHECKSUM_BLOCK * _CHECKSUM_BYTES


def recorded_matrices(path: Path, metadata: object) -> dict[str, MatrixLayout] | None:
    """The quantized matrices of a container's file by tensor name, or None for any other file."""
    if not isinstance(metadata, dict) or _VERSION_KEY not in metadata:
        return None
    _check_version(path, metadata[_VERSION_KEY])
    matrices: dict[str, MatrixLayout] = {}
    try:
        for record in parse_json(path, metadata[_MATRICES_KEY]):
            matrices |= dict.fromkeys(record["tensors"], _layout_of(path, record))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path} is damaged: its {_MATRICES_KEY} cannot be read") from None
    return matrices


def check_usable(path: Path, config: Mapping[str, Any]) -> None:
    """Refuse the config.json of a container that is unfinished, damaged, or of another version."""
    record = config.get(CONFIG_KEY)
    if not isinstance(record, dict):
        return
    _check_version(path, record.get("version"))
    if "unfinished" in record:
        raise CheckpointError(
            f"{path.parent} is an unfinished conversion: finish it with `{record['unfinished']}`"
        )
    container_sums.check_config(path, config)


def _check_version(path: Path, version: object) -> None:
    if str(version) != str(VERSION):
        raise CheckpointError(
            f"{path} belongs to a container of version {version}, but this colibri reads "
            f"version {VERSION}: upgrade colibri"
        )


def _layout_of(path: Path, record: Mapping[str, Any]) -> MatrixLayout:
    format_name, group = record["format"], record["group"]
    rows, cols = record["shape"]
    if format_name in QUANTIZED_FORMATS:
        layout = MatrixLayout.packed(QUANTIZED_FORMATS[format_name], rows, cols, group)
        if layout.group == group:
            return layout
    raise CheckpointError(f"{path} has the unknown format {format_name} with groups of {group}")
