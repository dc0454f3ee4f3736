"""A model as its config alone describes it, for planning and checking before any download."""

import math
from collections.abc import Container, Sequence
from typing import Annotated, NamedTuple, NoReturn

from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.runtime.slots import Slot
from colibri_py.weights.config import Config
from colibri_py.weights.config_schema import (
    EMPTY_IS_ABSENT,
    ConfigSchema,
    Integer,
    Items,
    Section,
    spelled,
)
from colibri_py.weights.experts import ExpertGroup
from colibri_py.weights.loading import Loading
from colibri_py.weights.manifest import Array, Entry, ExpertsEntry, Manifest, MatrixEntry
from colibri_py.weights.matrices import Part, Precision, held_layout
from colibri_py.weights.source import LazyFloats
from colibri_py.weights.sources.mlx.names import possible_places, renamed
from colibri_py.weights.sources.upstream import FP8_BLOCK

_DTYPES = {"bfloat16": Format.BF16, "float16": Format.F16, "float32": Format.F32}
_FP8_BLOCK_SHAPE = [FP8_BLOCK, FP8_BLOCK]


class _Quantization(Section):
    format: str = ""
    quant_method: str = ""
    weight_block_size: Items[Integer] = _FP8_BLOCK_SHAPE


class _Storage(ConfigSchema):
    dtype: Annotated[str, spelled("dtype", "torch_dtype")] = "bfloat16"
    quantization_config: Annotated[_Quantization | None, EMPTY_IS_ABSENT] = None

    def quantized_format(self) -> Format | None:
        """That of a release's experts and, if it is FP8, of its layers' other large matrices."""
        if (record := self.quantization_config) is None:
            return None
        if "mxfp4" in record.format or record.quant_method == "mxfp4":
            return Format.MXFP4
        if record.quant_method != "fp8":
            raise self.refuse(
                "quantization_config", "only MXFP4 and FP8 in blocks of 128 by 128 are supported"
            )
        if record.weight_block_size != _FP8_BLOCK_SHAPE:
            reason = f"only {_FP8_BLOCK_SHAPE} is supported"
            raise self.refuse("quantization_config.weight_block_size", reason)
        return Format.FP8


def _no_weights() -> NoReturn:
    raise CheckpointError("a config describes a model, but has no weights")


class _Implied(NamedTuple):
    layout: MatrixLayout

    def fill(self, target: Matrix, loading: Loading) -> None:
        _no_weights()


class _ImpliedExperts(ExpertGroup):
    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        _no_weights()


class ConfigSource:
    """A `Source` with the formats that a release would have, and no values.

    Args:
        listed: The names of the tensors, if an index gives them.
    """

    can_stream = True
    can_stream_trunk = True

    def __init__(self, config: Config, listed: Container[str] | None = None) -> None:
        self.name = str(config.path.parent)
        self.config = config
        self._listed = listed
        storage = _Storage.of(config)
        self._float_format = _DTYPES.get(storage.dtype, Format.BF16)
        self._float_bytes = 4 if self._float_format == Format.F32 else 2
        self._mlx = config.mlx_quantization()
        self._quantized = None if self._mlx else storage.quantized_format()

    def has(self, name: str) -> bool:
        if self._listed is not None:
            return name in self._listed or renamed(name) in self._listed
        if self._mlx and name.endswith(".kv_b_proj.weight"):  # mlx-lm parts it
            return False
        return not name.startswith("lm_head.")  # all that the config implies, and so no tied head

    def rows_of(self, name: str) -> None:
        return None

    def find(self, part: Part, entry: Entry) -> _Implied:
        if mlx := self._mlx_layout(part):
            return _Implied(mlx)
        return _Implied(MatrixLayout.packed(self._format_of(entry), part.rows, part.cols))

    def floats(self, array: Array) -> LazyFloats:
        return _no_weights

    def experts(self, entry: ExpertsEntry, bits: int) -> ExpertGroup:
        stored = [self.find(part, entry) for part in entry.parts(0)]
        packed = [held_layout([matrix], bits, Precision.ORDINARY) for matrix in stored]
        return _ImpliedExperts(entry.count, packed)

    def open_reader(self) -> NoReturn:
        _no_weights()

    def release_bytes(self, manifest: Manifest) -> int:
        """About the size of a release's files."""
        total = sum(self._matrix_bytes(*stored) for stored in manifest.stored_parts())
        for (name, shape, _), entry in manifest.arrays().items():
            if len(shape) == 2:
                total += self._matrix_bytes(Part(name, shape[0], shape[1]), entry)
            else:
                total += math.prod(shape) * self._float_bytes
        for entry in manifest.experts:
            total += entry.count * sum(self._matrix_bytes(part, entry) for part in entry.parts(0))
        return total + sum(copies * self.release_bytes(rest) for rest, copies in manifest.apart)

    def _mlx_layout(self, part: Part) -> MatrixLayout | None:
        """None for a matrix that mlx-lm leaves as floats."""
        if self._mlx is None:
            return None
        default, overrides = self._mlx
        modules = [part.name, *(place.name for place in possible_places(part))]
        if self._listed and not any(f"{module}.scales" in self._listed for module in modules):
            return None
        scheme = next((overrides[module] for module in modules if module in overrides), default)
        if scheme is None or part.cols % scheme.group:
            return None
        return scheme.layout(part.rows, part.cols, self._float_format.name)

    def _format_of(self, entry: Entry) -> Format:
        if isinstance(entry, ExpertsEntry):
            return self._quantized or self._float_format
        is_small = isinstance(entry, MatrixEntry) and entry.precision is Precision.FULL
        if self._quantized == Format.FP8 and entry.layer is not None and not is_small:
            return Format.FP8
        return self._float_format

    def _matrix_bytes(self, part: Part, entry: Entry) -> int:
        if mlx := self._mlx_layout(part):
            return mlx.end
        stored = self._format_of(entry)
        if stored == self._float_format:
            return part.rows * part.cols * self._float_bytes
        if stored == Format.FP8:
            blocks = math.ceil(part.rows / FP8_BLOCK) * math.ceil(part.cols / FP8_BLOCK)
            return part.rows * part.cols + 4 * blocks
        return self.find(part, entry).layout.end
