"""Conversions for other engines, which are refused by name before their weights are touched."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from colibri_py.errors import CheckpointError
from colibri_py.files import read_json

QUANTIZER_FILE = "hf_quant_config.json"  # where NVIDIA's tools record the format


def foreign_model(source: object, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{source} is in the {kind} format, which colibri cannot read: download the original "
        "safetensors release instead, such as moonshotai/Kimi-K3 or zai-org/GLM-5.2-FP8"
    )


def refuse_gguf(source: object, files: Iterable[str]) -> None:
    suffixes = {Path(file).suffix.lower() for file in files}
    if ".gguf" in suffixes and ".safetensors" not in suffixes:
        raise foreign_model(source, "GGUF")


def refuse_gguf_folder(folder: Path) -> None:
    """Large GGUF models keep each quantization in a folder of its own."""
    patterns = "*.safetensors", "*.gguf", "*/*.gguf"
    refuse_gguf(folder, (path.name for pattern in patterns for path in folder.glob(pattern)))


def refuse_foreign_config(folder: Path, config: Mapping[str, Any]) -> None:
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    records = [level.get("quantization_config") for level in levels]
    if (folder / QUANTIZER_FILE).is_file():
        records.append(read_json(folder / QUANTIZER_FILE))
    if any(isinstance(level.get("quantization"), dict) for level in levels):
        raise foreign_model(folder, "MLX")
    if "nvfp4" in json.dumps(records).lower():
        raise foreign_model(folder, "NVFP4")
