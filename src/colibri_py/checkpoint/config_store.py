"""A model's weights as its config alone describes them, for planning without the files."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.loading import Loading
from colibri_py.checkpoint.matrices import Part, Precision, format_for_floats
from colibri_py.checkpoint.store import LazyFloats, WeightStore
from colibri_py.errors import CheckpointError
from colibri_py.experts.slots import Slot
from colibri_py.experts.source import ExpertGroup, ExpertParts

_DTYPES = {"bfloat16": Format.BF16, "float16": Format.F16, "float32": Format.F32}


class ConfigStore:
    """A `WeightStore` that has no values, and notes what a model asks of it.

    Args:
        files: The real store, if there is one: only it knows what pruning has left of a layer.

    Attributes:
        matrices: The trunk's matrices, each as its stacked parts.
        derived: The matrices that are computed from other tensors.
        tensors: The shapes of the small tensors.
        vectors: The least lengths of those whose shape is free.
        expert_layers: By the name of its first matrix, each layer's count and names of experts.
    """

    can_stream = True
    can_stream_trunk = True

    def __init__(self, config: Config, files: WeightStore | None = None) -> None:
        self.name = str(config.path.parent)
        self.matrices: dict[tuple[Part, ...], Precision] = {}
        self.derived: set[Part] = set()
        self.tensors: dict[str, tuple[int, ...]] = {}
        self.vectors: dict[str, int] = {}
        self.expert_layers: dict[str, tuple[int, Callable[[int], ExpertParts]]] = {}
        self._config = config
        self._files = files
        dtype = config.text("dtype", config.text("torch_dtype", "bfloat16"))
        self._float_format = _DTYPES.get(dtype, Format.BF16)

    def has(self, name: str) -> bool:
        return self._files is None or self._files.has(name)

    def matrix_format(self, parts: Sequence[Part], bits: int, precision: Precision) -> Format:
        self.matrices[tuple(parts)] = precision
        return format_for_floats(self._float_format, parts[0].cols, bits, precision)

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None:
        loading.write(lambda backend: self._refuse())

    def fill_derived(
        self, part: Part, values: LazyFloats, target: Matrix, loading: Loading
    ) -> None:
        self.derived.add(part)
        self.fill(part, target, loading)

    def floats(self, name: str, shape: tuple[int, ...]) -> LazyFloats:
        self.tensors[name] = shape
        return self._refuse

    def leading_floats(self, name: str, count: int) -> LazyFloats:
        self.vectors[name] = count
        return self._refuse

    def rows_of(self, name: str) -> int:
        """Models ask this only of their routers."""
        if self._files is not None:
            with suppress(CheckpointError):
                return self._files.rows_of(name)
        return self._config.size("num_experts")

    def experts(self, count: int, parts: Callable[[int], ExpertParts], bits: int) -> ExpertGroup:
        self.expert_layers[parts(0).gate.name] = count, parts
        return _Experts(count, [self._expert_layout(part, bits) for part in parts(0)], self._refuse)

    def open_reader(self) -> NoReturn:
        self._refuse()

    def stored_bytes(self) -> int:
        """About the size of the files that hold what has been asked for."""
        values = sum(part.rows * part.cols for parts in self.matrices for part in parts)
        values += sum(map(math.prod, self.tensors.values())) + sum(self.vectors.values())
        experts = sum(
            count * self._expert_layout(part, bits=16).end
            for count, parts in self.expert_layers.values()
            for part in parts(0)
        )
        return values * (4 if self._float_format == Format.F32 else 2) + experts

    def _expert_layout(self, part: Part, bits: int) -> MatrixLayout:
        held = format_for_floats(self._float_format, part.cols, bits, Precision.ORDINARY)
        if self._config.has("quantization_config"):
            if "mxfp4" not in self._config.section("quantization_config").text("format", ""):
                raise self._config.refuse("quantization_config", "only MXFP4 is supported")
            held = Format.MXFP4
        return MatrixLayout.packed(held, part.rows, part.cols)

    def _refuse(self) -> NoReturn:
        raise CheckpointError(f"{self._config.path} describes a model, but has no weights")


class _Experts(ExpertGroup):
    def __init__(
        self, count: int, packed: Sequence[MatrixLayout], refuse: Callable[[], NoReturn]
    ) -> None:
        super().__init__(count, packed)
        self._refuse = refuse

    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        self._refuse()
