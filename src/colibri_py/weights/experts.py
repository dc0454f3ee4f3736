"""One layer's experts as they lie on disk, and the reads that bring one into memory."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from colibri_py._native import READ_ALIGNMENT, Buffer, ExpertLayout, Matrix, MatrixLayout, Transfer
from colibri_py.errors import CheckpointError
from colibri_py.runtime.backend import Backend, round_up
from colibri_py.runtime.slots import Slot
from colibri_py.weights.dequantize import bytes_as
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import (
    Extent,
    Part,
    Precision,
    StoredMatrix,
    held_layout,
    interleaved,
    is_quantized,
    same_format,
)

PLANE_ALIGNMENT = 16
_LEAST_ALIGNMENT = 8  # of an expert's address: all that safetensors promises, and kernels assume


class ExpertParts(NamedTuple):
    """An expert's matrices. They are held in this order, which is the one in Kimi K3's shards."""

    gate: Part
    down: Part
    up: Part


class ExpertGroup(ABC):
    """One layer's experts, wherever they come from.

    Args:
        packed: An expert's matrices, in the order of `ExpertParts`.

    Attributes:
        count: How many experts the layer has.
        layout: How each one is held.
        size: The bytes that each one takes in memory.
    """

    def __init__(self, count: int, packed: Sequence[MatrixLayout]) -> None:
        self.count = count
        self._held, self.size = _end_to_end(packed)
        gate, down, up = self._held
        self.layout = ExpertLayout(gate, up, down)

    @abstractmethod
    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        """Have every expert put into its slot."""

    def _matrices(self, buffer: Buffer, offset: int) -> Iterator[Matrix]:
        for held in self._held:
            yield Matrix(buffer, held.placed(offset + held.codes, offset + held.scales))


class StreamableGroup(ExpertGroup):
    """Experts that can be read from disk one at a time."""

    @abstractmethod
    def slot_transfers(self, expert: int, buffer: Buffer, slot: int) -> tuple[int, list[Transfer]]:
        """Where in a slot of `slot_size(size)` bytes to put an expert, and the reads that do so."""

    def check(self) -> None:
        """Raise now for a missing or misshapen expert, not when it is first routed to."""


class StoredExperts(StreamableGroup):
    """Experts in files. Where gate and up are alternate rows, they are read and held as one."""

    def __init__(
        self,
        find: Callable[[Part], StoredMatrix],
        count: int,
        parts: Callable[[int], ExpertParts],
        bits: int,
    ) -> None:
        self._find = find
        self._parts = parts
        self._bits = bits
        first = [find(part) for part in parts(0)]
        self._first_layouts = [stored.layout for stored in first]
        packed = [held_layout([stored], bits, Precision.ORDINARY) for stored in first]
        super().__init__(count, packed)
        self._packed = packed
        self._is_transposed = any(stored.column_bytes for stored in first)
        gate, down, _ = packed
        # Kernels can step over the other matrix's rows only if that keeps their own aligned.
        self._is_interleaved = (
            interleaved(first[0], first[2]) is not None
            and gate.code_row_bytes % PLANE_ALIGNMENT == 0
        )
        if self._is_interleaved:
            both = MatrixLayout.packed(gate.format, 2 * gate.rows, gate.cols, gate.group)
            self._held, _ = _end_to_end([both, down])
            self.layout = ExpertLayout(_every_other(both, 0), _every_other(both, 1), self._held[1])

    def fill(self, slots: Sequence[Slot], loading: Loading) -> None:
        if self._is_transposed:
            for expert, slot in enumerate(slots):
                for stored, target in zip(self._stored(expert), self._matrices(*slot), strict=True):
                    loading.write(partial(_write_whole, stored, target), stored.layout.end)
            return
        loading.read(
            transfer
            for expert, slot in enumerate(slots)
            for transfer in self._transfers(self._stored(expert), *slot)
        )

    def check(self) -> None:
        if self._is_transposed:
            stored = self._stored(0)[0]
            raise CheckpointError(
                f"{stored.codes.path}: {stored.name} is transposed, so it is streamed only from a "
                "copy in the cache: give --cache-dir a folder with room, or use colibri convert"
            )
        for expert in range(self.count):
            self._stored(expert)

    def _transfers(
        self, matrices: list[StoredMatrix], buffer: Buffer, offset: int
    ) -> list[Transfer]:
        """The reads that put an expert at `offset`."""
        transfers: list[Transfer] = []
        targets = self._matrices(buffer, offset)
        for stored, target in zip(matrices, targets, strict=True):
            transfers += stored.transfers(target, whole_planes=is_quantized(stored.layout))
        return transfers

    def slot_transfers(self, expert: int, buffer: Buffer, slot: int) -> tuple[int, list[Transfer]]:
        """An expert that is one run on disk takes one read, and any other one for each plane.

        A run is placed as far past an aligned address as it lies past an aligned offset, so that an
        unbuffered read needs no copy.
        """
        matrices = self._stored(expert)
        run = self._single_run(matrices)
        if run is None:
            return slot, self._transfers(matrices, buffer, slot)
        in_place = buffer.host_visible and run.offset % _LEAST_ALIGNMENT == 0
        offset = slot + (run.offset % READ_ALIGNMENT if in_place else 0)
        return offset, [Transfer.copy(*run, buffer, offset, padded=in_place)]

    def _stored(self, expert: int) -> list[StoredMatrix]:
        matrices = [self._find(part) for part in self._parts(expert)]
        for stored, first, held in zip(matrices, self._first_layouts, self._packed, strict=True):
            if not same_format(stored.layout, first) and not same_format(
                held_layout([stored], self._bits, Precision.ORDINARY), held
            ):
                raise CheckpointError(
                    f"{stored.codes.path}: {stored.name} is not in the format of expert 0"
                )
        if not self._is_interleaved:
            return matrices
        gate, down, up = matrices
        if both := interleaved(gate, up):
            return [both, down]
        raise CheckpointError(f"{gate.codes.path}: {gate.name} is not laid out as expert 0 is")

    def _single_run(self, matrices: list[StoredMatrix]) -> Extent | None:
        """The expert's bytes, if they lie on disk just as they are held."""
        starts = set()
        size = 0
        for stored, held in zip(matrices, self._held, strict=True):
            if not (stored.is_verbatim and same_format(stored.layout, held)):
                return None
            for extent, offset in stored.planes(held):
                starts.add((extent.file, extent.offset - offset))
                size = offset + extent.size
        return Extent(*starts.pop(), size) if len(starts) == 1 else None


def _end_to_end(packed: Sequence[MatrixLayout]) -> tuple[list[MatrixLayout], int]:
    """Each matrix placed after the one before it, and the bytes that they take."""
    placed, size = [], 0
    for matrix in packed:
        placed.append(matrix.placed(size, size + matrix.scales))
        size += round_up(matrix.end, PLANE_ALIGNMENT)
    return placed, size


def _write_whole(stored: StoredMatrix, target: Matrix, backend: Backend) -> None:
    layout = target.layout
    packed = MatrixLayout.packed(layout.format, layout.rows, layout.cols, layout.group)
    backend.write_bytes(target.buffer, layout.codes, bytes_as(stored, packed))


def _every_other(both: MatrixLayout, first: int) -> MatrixLayout:
    half = both.row_range(first, both.rows // 2)
    return half.strided(2 * both.code_stride, 2 * both.scale_stride)


def slot_size(expert_size: int) -> int:
    """Room for an expert at any misalignment."""
    return round_up(expert_size, READ_ALIGNMENT) + READ_ALIGNMENT
