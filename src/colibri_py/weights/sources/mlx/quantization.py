"""The `quantization` of an MLX config. It serves to plan and to refuse: the tensors decide."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from colibri_py._native import Format, MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.shards import text_name

_BITS = (2, 3, 4, 5, 6, 8)
_GROUPS = (32, 64, 128)
_DEFAULTS = {"affine": (4, 64), "mxfp4": (4, 32)}  # bits and group, by mode
_UNKNOWN_FAMILIES = ("inkling_mm_model", "inkling_text", "kimi_k31")


class Scheme(NamedTuple):
    mode: str
    bits: int
    group: int

    def require_supported(self, where: str) -> None:
        if self.mode == "affine":
            if self.bits not in _BITS or self.group not in _GROUPS:
                raise CheckpointError(
                    f"{where} has {self.bits} bits in groups of {self.group}, but MLX's affine "
                    "weights must have 2 to 6 or 8 bits in groups of 32, 64 or 128"
                )
        elif self != ("mxfp4", *_DEFAULTS["mxfp4"]):
            raise CheckpointError(
                f"{where} is in MLX's mode {self.mode}, with {self.bits} bits in groups of "
                f"{self.group}: colibri reads only affine, and mxfp4 with 4 bits in groups of 32"
            )

    def layout(self, rows: int, cols: int, dtype: str) -> MatrixLayout:
        """`dtype` is that of an affine matrix's scales."""
        if self.mode == "mxfp4":
            return MatrixLayout.packed(Format.MXFP4, rows, cols)
        return MatrixLayout.packed(Format[f"AFFINE{self.bits}_{dtype}"], rows, cols, self.group)


class Quantization(NamedTuple):
    """`overrides` are by module, and have None for one that was left as floats."""

    default: Scheme
    overrides: Mapping[str, Scheme | None]

    @property
    def types(self) -> list[str]:
        schemes = filter(None, (self.default, *self.overrides.values()))
        names = ("MXFP4" if mode == "mxfp4" else f"MLX {bits}-bit" for mode, bits, _ in schemes)
        return [*dict.fromkeys(names)]


def read_quantization(path: Path, config: Mapping[str, Any]) -> Quantization | None:
    """Refuses a model that cannot be run. `config` has the values of all levels."""
    record = config.get("quantization")
    if not isinstance(record, dict):
        return None
    if (family := config.get("model_type")) in _UNKNOWN_FAMILIES:
        raise CheckpointError(
            f"{path} is an MLX conversion of {family}, which mlx-lm does not define, so its "
            "tensors may have been changed in unknown ways: use the original release"
        )
    for key in "model_file", "rope_traditional", "quantize_activations":
        if config.get(key):
            raise CheckpointError(f"{path} sets MLX's {key}, which colibri does not support")
    default = _scheme(f"{path}: quantization", record)
    overrides: dict[str, Scheme | None] = {}
    for module, own in record.items():
        name = text_name(f"{module}.weight").removesuffix(".weight")
        if isinstance(own, dict):
            overrides[name] = _scheme(f"{path}: the quantization of {module[:200]}", own)
        elif own is False:
            overrides[name] = None
    return Quantization(default, overrides)


def _scheme(where: str, record: Mapping[str, Any]) -> Scheme:
    mode = str(record.get("mode") or "affine")[:40]
    bits, group = _DEFAULTS.get(mode, (0, 0))
    bits, group = record.get("bits") or bits, record.get("group_size") or group
    if type(bits) is not int or type(group) is not int:
        raise CheckpointError(f"{where} needs integers as its bits and group_size")
    scheme = Scheme(mode, bits, group)
    scheme.require_supported(where)
    return scheme
