"""A model's weights as its config alone describes them, for planning without the files."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import NoReturn

from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.errors import CheckpointError
from colibri_py.runtime.slots import Slot
from colibri_py.weights.config import Config
from colibri_py.weights.experts import ExpertGroup, ExpertParts
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import Part, Precision, format_for_floats, stacked_layout
from colibri_py.weights.sources.upstream import FP8_BLOCK
from colibri_py.weights.store import LazyFloats, WeightStore

_DTYPES = {"bfloat16": Format.BF16, "float16": Format.F16, "float32": Format.F32}


def _quantized_format(config: Config) -> Format | None:
    """That of a release's experts and, if it is FP8, of its layers' other large matrices."""
    if not config.is_filled("quantization_config"):
        return None
    record = config.section("quantization_config")
    if "mxfp4" in record.text("format", ""):
        return Format.MXFP4
    if record.text("quant_method", "") == "fp8":
        block = [FP8_BLOCK, FP8_BLOCK]
        if record.integers("weight_block_size", block) != block:
            raise record.refuse("weight_block_size", f"only {block} is supported")
        return Format.FP8
    raise config.refuse("quantization_config", "only MXFP4 and FP8 are supported")


class ConfigStore:
    """A `WeightStore` that has no values, and notes what a model asks of it.

    Args:
        files: The real store, if there is one: only it knows what pruning has left of a layer.
        listed: Without files, the names of the tensors, if an index gives them.

    Attributes:
        matrices: The trunk's matrices, each as its stacked parts.
        derived: The matrices that are computed from other tensors.
        tensors: The shapes of the small tensors.
        vectors: The least lengths of those whose shape is free.
        expert_layers: By the name of its first matrix, each layer's count and names of experts.
    """

    can_stream = True
    can_stream_trunk = True

    def __init__(
        self, config: Config, files: WeightStore | None = None, listed: Container[str] | None = None
    ) -> None:
        self.name = str(config.path.parent)
        self.matrices: dict[tuple[Part, ...], Precision] = {}
        self.derived: set[Part] = set()
        self.tensors: dict[str, tuple[int, ...]] = {}
        self.vectors: dict[str, int] = {}
        self.expert_layers: dict[str, tuple[int, Callable[[int], ExpertParts]]] = {}
        self._config = config
        self._files = files
        self._listed = listed
        dtype = config.text("dtype", config.text("torch_dtype", "bfloat16"))
        self._float_format = _DTYPES.get(dtype, Format.BF16)
        self._float_bytes = 4 if self._float_format == Format.F32 else 2
        self._quantized = _quantized_format(config)

    def has(self, name: str) -> bool:
        if self._files is not None:
            return self._files.has(name)
        if self._listed is not None:
            return name in self._listed
        return not name.startswith("lm_head.")  # all that the config implies, and so no tied head

    def matrix_layout(self, parts: Sequence[Part], bits: int, precision: Precision) -> MatrixLayout:
        self.matrices[tuple(parts)] = precision
        if self._is_fp8(parts[0].name, precision):
            return stacked_layout(Format.FP8, parts)
        held = format_for_floats(self._float_format, parts[0].cols, bits, precision)
        return stacked_layout(held, parts)

    def is_mixed(self, parts: Sequence[Part]) -> bool:
        return False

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
        """About the size of a release's files."""
        sizes = dict(self._stored_sizes())
        return sum(sizes.values()) + self._prediction_bytes(sizes)

    def _stored_sizes(self) -> Iterator[tuple[str, int]]:
        for parts, precision in self.matrices.items():
            for part in parts:
                yield part.own_tensor, self._matrix_bytes(part, precision)
        for name, shape in self.tensors.items():
            if len(shape) == 2:
                yield name, self._matrix_bytes(Part(name, shape[0], shape[1]), Precision.ORDINARY)
            else:
                yield name, math.prod(shape) * self._float_bytes
        for name, count in self.vectors.items():
            yield name, count * self._float_bytes
        for count, parts_of in self.expert_layers.values():
            for part in parts_of(0):
                size = self._matrix_bytes(part, Precision.ORDINARY)
                if self._quantized == Format.MXFP4:
                    size = self._expert_layout(part, bits=16).end
                yield part.own_tensor, count * size

    def _prediction_bytes(self, sizes: dict[str, int]) -> int:
        """GLM's shards also hold layers that predict further tokens, which are never read.

        Each is like the last layer, with an indexer of its own and a projection of two inputs.
        """
        if self._config.model_type != "glm_moe_dsa":
            return 0
        last = f"model.layers.{self._config.size('num_hidden_layers') - 1}."
        total = 2 * self._config.size("hidden_size") ** 2 * self._float_bytes
        for name, size in sizes.items():
            if name.startswith("model.layers.0." if ".indexer." in name else last):
                total += size
        return total * self._config.size("num_nextn_predict_layers", 0, minimum=0)

    def _matrix_bytes(self, part: Part, precision: Precision) -> int:
        if not self._is_fp8(part.name, precision):
            return part.rows * part.cols * self._float_bytes
        blocks = math.ceil(part.rows / FP8_BLOCK) * math.ceil(part.cols / FP8_BLOCK)
        return part.rows * part.cols + 4 * blocks

    def _is_fp8(self, name: str, precision: Precision) -> bool:
        in_layer = name.startswith("model.layers.")
        return self._quantized == Format.FP8 and in_layer and precision is not Precision.FULL

    def _expert_layout(self, part: Part, bits: int) -> MatrixLayout:
        held = format_for_floats(self._float_format, part.cols, bits, Precision.ORDINARY)
        return MatrixLayout.packed(self._quantized or held, part.rows, part.cols)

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
