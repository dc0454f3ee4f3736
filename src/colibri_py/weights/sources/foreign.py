"""Conversions for other engines, which are refused by name before their weights are touched."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError
from colibri_py.files import read_json

QUANTIZER_FILE = "hf_quant_config.json"  # where NVIDIA's tools record the format


def refuse_foreign_config(folder: Path, config: Mapping[str, Any]) -> None:
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    records = [level.get("quantization_config") for level in levels]
    if (folder / QUANTIZER_FILE).is_file():
        records.append(read_json(folder / QUANTIZER_FILE))
    if "nvfp4" in json.dumps(records).lower():
        raise CheckpointError(
            f"{folder} is in the NVFP4 format, which colibri cannot read: download the original "
            "release, or a GGUF or MLX conversion of it"
        )
