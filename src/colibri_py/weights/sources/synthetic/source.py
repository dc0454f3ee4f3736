"""Random weights at the speed of a copy.

A few megabytes of random values are encoded once for each format and scale. A matrix is a run of
that pool, which starts where the matrix's name says and wraps around as often as it must.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_py import _native
from colibri_py._native import (
    READ_ALIGNMENT,
    Buffer,
    File,
    Format,
    Matrix,
    MatrixLayout,
    Reader,
    Transfer,
)
from colibri_py.runtime.backend import Backend, round_up
from colibri_py.runtime.slots import Slot
from colibri_py.weights.experts import ExpertGroup, ExpertParts, StreamableGroup
from colibri_py.weights.loading import Loading
from colibri_py.weights.manifest import Array, Entry, ExpertsEntry
from colibri_py.weights.matrices import Part
from colibri_py.weights.source import LazyFloats
from colibri_py.weights.sources.drives import open_reader
from colibri_py.weights.sources.synthetic.shapes import Synthetic

_SEED = 0
_GROUP = 32  # values that share a scale, and so must be moved together
_MXFP4_RMS = 2.93  # of the sixteen values that a code can stand for
_E8M0_BIAS = 127

# Mean and spread by the end of a tensor's name. Any other tensor is a matrix that keeps the size
# of its input, so that no depth makes the activations grow or fade.
_DISTRIBUTIONS = {
    "embed_tokens": (0.0, 1.0),
    "norm.weight": (1.0, 0.1),
    "conv1d.weight": (0.0, 0.5),
    "A_log": (0.0, 0.3),
    "dt_bias": (-3.0, 1.5),  # mostly negative, so that many channels remember for tens of tokens
    "e_score_correction_bias": (0.0, 0.002),  # sways close choices without dictating any
}

_Planes = tuple[NDArray[np.uint8], NDArray[np.uint8]]  # codes and scales, a row for each group


class RandomSource:
    """The `Source` of a synthetic model. Its floats count as BF16."""

    def __init__(self, model: Synthetic) -> None:
        self.name = model.name
        self.config = model.config()
        self.can_stream = model.expert_file is not None
        self.can_stream_trunk = False
        self._model = model
        self._pools: dict[tuple[Format, float], _Planes] = {}

    def has(self, name: str) -> bool:
        return True

    def rows_of(self, name: str) -> None:
        return None

    def find(self, part: Part, entry: Entry) -> "_RandomMatrix":
        return _RandomMatrix(self, part, MatrixLayout.packed(Format.BF16, part.rows, part.cols))

    def fill(self, part: Part, target: Matrix, loading: Loading) -> None:
        layout = target.layout
        size = layout.rows * (layout.code_row_bytes + layout.scale_row_bytes)
        loading.write(partial(self._write, part, target), size)

    def floats(self, array: Array) -> LazyFloats:
        name, shape, _ = array

        def draw() -> NDArray[np.float32]:
            count = math.prod(shape)
            runs = _runs(self._normal, name, math.ceil(count / _GROUP))
            values = np.concatenate(list(runs)).ravel()[:count].reshape(shape)
            mean, spread = _distribution(name, shape[-1])
            values *= spread
            values += mean
            return values

        return draw

    def experts(self, entry: ExpertsEntry, bits: int) -> ExpertGroup:
        if self._expert_file:
            return _FiledExperts(self, entry.count, entry.parts, self._expert_file)
        return RandomExperts(self, entry.count, entry.parts)

    def open_reader(self) -> Reader:
        return open_reader()

    @cached_property
    def _expert_file(self) -> File | None:
        return File(self._model.expert_file) if self._model.expert_file else None

    @cached_property
    def _normal(self) -> NDArray[np.float32]:
        shape = self._model.pool_groups, _GROUP
        return np.random.default_rng(_SEED).standard_normal(shape, np.float32)

    def _write(self, part: Part, target: Matrix, backend: Backend) -> None:
        for offset, run in self.runs(part, target.layout):
            backend.write_bytes(target.buffer, offset, run)

    def runs(self, part: Part, layout: MatrixLayout) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """A matrix's bytes in pieces, each with the offset where `layout` puts it."""
        _, spread = _distribution(part.name, part.cols)
        key = layout.format, spread
        if key not in self._pools:
            self._pools[key] = _encode(self._normal, spread, layout.format)
        for plane, offset in zip(self._pools[key], (layout.codes, layout.scales), strict=True):
            if not plane.size:  # floats have no scales
                continue
            for run in _runs(plane, part.name, part.rows * part.cols // _GROUP):
                yield offset, run
                offset += run.nbytes


class _RandomMatrix(NamedTuple):
    source: RandomSource
    part: Part
    layout: MatrixLayout

    def fill(self, target: Matrix, loading: Loading) -> None:
        self.source.fill(self.part, target, loading)


class RandomExperts(ExpertGroup):
    """Experts that are made up in memory.

    Attributes:
        record_size: The bytes that an expert takes in a file, padded for unbuffered reads.
    """

    def __init__(
        self, source: RandomSource, count: int, parts: Callable[[int], ExpertParts]
    ) -> None:
        packed = [MatrixLayout.packed(Format.MXFP4, part.rows, part.cols) for part in parts(0)]
        super().__init__(count, packed)
        self.record_size = round_up(self.size, READ_ALIGNMENT)
        self._source = source
        self._parts = parts

    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        for expert, slot in enumerate(slots):
            for part, target in zip(self._parts(expert), self._matrices(*slot), strict=True):
                self._source.fill(part, target, loading)

    def record(self, expert: int) -> NDArray[np.uint8]:
        record = np.zeros(self.record_size, np.uint8)
        for part, held in zip(self._parts(expert), self._held, strict=True):
            for offset, run in self._source.runs(part, held):
                record[offset : offset + run.size] = run.ravel()
        return record


class _FiledExperts(RandomExperts, StreamableGroup):
    """Each is one of a file's records, picked by its name, so that many may share a record."""

    def __init__(
        self, source: RandomSource, count: int, parts: Callable[[int], ExpertParts], file: File
    ) -> None:
        super().__init__(source, count, parts)
        self._file = file
        self._records = file.size // self.record_size

    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        loading.read(self._copy(expert, *slot, padded=False) for expert, slot in enumerate(slots))

    def slot_transfers(self, expert: int, buffer: Buffer, slot: int) -> tuple[int, list[Transfer]]:
        return slot, [self._copy(expert, buffer, slot, padded=buffer.host_visible)]

    def _copy(self, expert: int, buffer: Buffer, offset: int, *, padded: bool) -> Transfer:
        start = _hash(self._parts(expert).gate.name) % self._records * self.record_size
        return Transfer.copy(self._file, start, self.size, buffer, offset, padded=padded)


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2s(name.encode()).digest(), "little")


def _distribution(name: str, cols: int) -> tuple[float, float]:
    for ending, distribution in _DISTRIBUTIONS.items():
        if name.endswith(ending):
            return distribution
    return 0.0, cols**-0.5


def _encode(normal: NDArray[np.float32], spread: float, pool_format: Format) -> _Planes:
    groups = len(normal)
    if pool_format == Format.MXFP4:
        return _random_mxfp4(groups, spread)
    bits = (normal * np.float32(spread)).view(np.uint32) & 0xFFFF0000  # cut to BF16
    layout = MatrixLayout.packed(pool_format, groups, _GROUP)
    if pool_format == Format.BF16:
        encoded = (bits >> 16).astype(np.uint16).ravel().view(np.uint8)
    else:
        encoded = np.zeros(layout.end, np.uint8)
        _native.encode(bits.view(np.float32), layout, encoded)

    def plane(offset: int, row_bytes: int) -> NDArray[np.uint8]:
        return encoded[offset : offset + groups * row_bytes].reshape(groups, row_bytes)

    return plane(layout.codes, layout.code_row_bytes), plane(layout.scales, layout.scale_row_bytes)


def _random_mxfp4(groups: int, spread: float) -> _Planes:
    """Every code is as likely as any other, under the two scales that lie around `spread`."""
    random = np.random.default_rng(_SEED)
    exponent = _E8M0_BIAS + math.floor(math.log2(spread / _MXFP4_RMS))
    codes = random.integers(256, size=(groups, _GROUP // 2), dtype=np.uint8)
    return codes, random.integers(exponent, exponent + 2, size=(groups, 1), dtype=np.uint8)


def _runs(pool: NDArray[Any], name: str, groups: int) -> Iterator[NDArray[Any]]:
    """Views of `pool` that together have `groups` rows."""
    first = _hash(name) % len(pool)
    while groups:
        run = pool[first : first + groups]
        yield run
        groups -= len(run)
        first = 0
