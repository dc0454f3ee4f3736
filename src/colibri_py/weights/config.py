"""A model's config.json, or what a GGUF has for it. `config_schema.py` gives the values types."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final, Self

from colibri_py.errors import CheckpointError
from colibri_py.files import read_json
from colibri_py.weights.sources.container import check_usable
from colibri_py.weights.sources.foreign import refuse_foreign_config
from colibri_py.weights.sources.gguf.families import translate
from colibri_py.weights.sources.gguf.tensors import GgufTensors
from colibri_py.weights.sources.mlx.quantization import Quantization, read_quantization

MOST_SIZE: Final = 2**22  # of a size in the config, and of a matrix's rows or columns
_QUANT_METHODS = ("fp8", "mxfp4", "compressed-tensors")  # Kimi K3's MXFP4 goes by the last


class Config:
    """Null counts as absent.

    Attributes:
        levels: `text_config`, if there is one, and then the top level.
        values: Each key's value in the first level that has it.
        quantized_types: Those of a model that was quantized as a whole for another engine.
    """

    def __init__(
        self, path: Path, levels: Sequence[Mapping[str, Any]], quantized_types: Sequence[str] = ()
    ) -> None:
        self.quantized_types = quantized_types
        self.path = path
        self.levels = levels
        self.values = {
            key: value
            for level in reversed(levels)
            for key, value in level.items()
            if value is not None
        }

    @classmethod
    def read(cls, folder: Path) -> Self:
        """`folder` may also be a GGUF file, whose later parts need not be there."""
        if names_gguf(folder):
            tensors = GgufTensors(folder)
            return cls(folder, [translate(tensors).config()], tensors.quantized_types())
        path = folder / "config.json"
        top = read_json(path)
        refuse_foreign_config(folder, top)
        check_usable(path, top)
        inner = top.get("text_config")
        if not isinstance(inner, dict | None):
            raise wrong_value(path, "text_config", inner, "need an object")
        config = cls(path, [top] if inner is None else [inner, top])
        if mlx := config.mlx_quantization():
            config.quantized_types = mlx.types
        else:
            config._refuse_other_quantization()
        return config

    def mlx_quantization(self) -> Quantization | None:
        return read_quantization(self.path, {**self.values, **self.levels[-1]})

    def _refuse_other_quantization(self) -> None:
        """Or else GPTQ, AWQ and their like would show only as tensors that are missing."""
        record = self.values.get("quantization_config")
        method = record.get("quant_method") if isinstance(record, dict) else None
        if method and method not in _QUANT_METHODS:
            reason = "only MXFP4 and FP8 are supported: use the original release, with --bits"
            raise wrong_value(self.path, "quantization_config", record, reason)

    @property
    def model_type(self) -> str:
        """The top level's, since a `text_config` may bear the name of an ancestor."""
        named = self.levels[-1].get("model_type")
        if not isinstance(named, str):
            raise wrong_value(self.path, "model_type", named, "need a string")
        return named

    def has(self, key: str) -> bool:
        return key in self.values


def names_gguf(model: Path) -> bool:
    """Whether a model's path is to be read as a GGUF file, which it may then prove not to be."""
    return model.is_file() or (model.suffix.lower() == ".gguf" and not model.is_dir())


def wrong_value(path: Path, key: str, value: object, reason: str) -> CheckpointError:
    shown = "missing"
    if value is not None:
        shown = textwrap.shorten(json.dumps(value)[:1000], width=200, placeholder=" ...")
    return CheckpointError(f"{path}: {key} is {shown}: {reason}")
