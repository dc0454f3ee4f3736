"""A processor and its memory."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from colibri_py import _native
from colibri_py.runtime.machine import available_memory, default_threads
from colibri_py.runtime.tensor import ELEMENT_BYTES, Tensor
from colibri_py.runtime.vulkan import find_device

Step = Callable[[], None]

# Rows that go through attention or a dense MLP at once: enough to use the weights well, and
# few enough that their wide intermediate results stay small beside a long prompt.
TILE_ROWS = 256
# Pieces below the first size share slabs of up to the second, so that they too get huge pages.
_SMALL_BYTES = 8 << 20
_SLAB_BYTES = 32 << 20
_ALIGNMENT = 256
_GPU_QUICK_ROWS = 64
_PEAK = "peak_vram_bytes"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


class Memory:
    """Hands out zero-filled memory and counts it.

    This base class hands out placeholders and runs nothing, so building a model on it measures
    the model without loading it.
    """

    tile_rows = TILE_ROWS
    submits_each_layer = False
    quick_rows = 0  # A pass of so many is over too soon to need a report of its progress.
    largest_buffer = sys.maxsize

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self._slab: _native.Buffer | None = None
        self._slab_used = 0

    def buffer(self, size: int) -> _native.Buffer:
        """Memory that is freed with its last user."""
        self.allocated_bytes += size
        return self._allocate(size)

    def lasting(self, size: int) -> tuple[_native.Buffer, int]:
        """A buffer and an offset in it, for weights and whatever else is never freed early."""
        if size >= _SMALL_BYTES:
            return self.buffer(size), 0
        size = round_up(size, _ALIGNMENT)
        if self._slab is None or self._slab_used + size > self._slab.size:
            slab_bytes = min(self.allocated_bytes, _SLAB_BYTES, self.largest_buffer)
            self._slab = self._allocate(max(size, slab_bytes))
            self._slab_used = 0
        self._slab_used += size
        self.allocated_bytes += size
        return self._slab, self._slab_used - size

    def tensor(self, rows: int, cols: int) -> Tensor:
        return Tensor(self.buffer(rows * cols * ELEMENT_BYTES), 0, rows, cols, cols)

    def lasting_tensor(self, rows: int, cols: int) -> Tensor:
        return Tensor(*self.lasting(rows * cols * ELEMENT_BYTES), rows, cols, cols)

    def compile(self, recording: _native.Recording) -> Step:
        return lambda: None

    def _allocate(self, size: int) -> _native.Buffer:
        return _native.Buffer.placeholder(size)


class CountedGpu(Memory):
    """Also measures the temporaries that a GPU's kernels would take."""

    def __init__(self, *, exact: bool) -> None:
        super().__init__()
        self._exact = exact

    def compile(self, recording: _native.Recording) -> Step:
        _native.count_gpu_temporaries(recording, self._exact)
        return super().compile(recording)


class Backend(Memory):
    """Where operations run. Programs, writes and reads take effect in the order called.

    Attributes:
        name: As the `backend` setting spells it.
        description: The processor, for people.
        exact: Whether it computes in the canonical order.
        tile_sides: The tiles that a GPU has for a product with many rows. None changes a bit.
        process: The id of the only process that can use it. A forked child lacks its threads.
    """

    def __init__(self, name: str, native: _native.Backend, *, exact: bool) -> None:
        super().__init__()
        self.name = name
        self.is_gpu = name != "cpu"
        self.exact = exact
        self.process = os.getpid()
        self.description = native.description
        self.quick_rows = _GPU_QUICK_ROWS if self.is_gpu else 0
        self.tile_sides = native.tile_sides()
        self.tile_side = self.tile_sides[0] if self.tile_sides else None
        self.uses_host_memory = True
        if limits := native.memory_limits():
            self.uses_host_memory = limits.unified
            self.largest_buffer = limits.largest_buffer
        self._native = native

    def free_memory(self) -> int:
        """The bytes that can be allocated without swapping."""
        if not self.uses_host_memory:
            return self.gpu_room()
        return min(self.gpu_room(), available_memory())

    def gpu_room(self) -> int:
        """What is left of a card, or of the memory that a Mac lets its GPU keep."""
        limits = self._native.memory_limits()
        return limits.free if limits else sys.maxsize

    def facts(self) -> dict[str, str]:
        """A GPU's limits and its compiler's messages."""
        return self._native.facts()

    def use_tile(self, side: int | None) -> None:
        """For the programs that are compiled from now on."""
        if side is not None:
            self._native.use_tile_side(side)
            self.tile_side = side

    def pinned_buffer(self, size: int) -> _native.Buffer:
        """On a discrete card: memory of the host that an `uploader` can copy from."""
        return self._native.allocate_pinned(size)

    def uploader(self) -> _native.Uploader:
        return self._native.make_uploader()

    def counters(self) -> dict[str, int]:
        """Running totals that show which kernels did the work."""
        counters = self._native.counters()
        counters.pop(_PEAK, None)  # Totals are subtracted from each other, which a peak cannot be.
        return counters

    def peak_vram_bytes(self) -> int | None:
        """The most that its buffers have taken together on a discrete card; None without one."""
        return self._native.counters().get(_PEAK)

    def compile(self, recording: _native.Recording) -> Step:
        return self._native.compile(recording).run

    def rehearsal(self) -> "Backend":
        """A twin whose programs do nothing, but tell this backend which kernels are coming."""
        twin = _Rehearsal(self.name, self._native, exact=self.exact)
        twin.tile_side = self.tile_side
        return twin

    def write_bytes(self, buffer: _native.Buffer, offset: int, values: NDArray[Any]) -> None:
        self._native.write(buffer, offset, np.ascontiguousarray(values).reshape(-1).view(np.uint8))

    def write(self, tensor: Tensor, values: NDArray[Any]) -> None:
        assert tensor.contiguous and values.nbytes == tensor.rows * tensor.cols * ELEMENT_BYTES
        self.write_bytes(tensor.buffer, tensor.offset, values)

    def read_bytes(self, buffer: _native.Buffer, offset: int, size: int) -> NDArray[np.uint8]:
        stored = np.empty(size, np.uint8)
        self._native.read(buffer, offset, stored)
        return stored

    def read(self, tensor: Tensor, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        assert tensor.contiguous
        shape = tensor.rows, tensor.cols
        stored = self.read_bytes(tensor.buffer, tensor.offset, shape[0] * shape[1] * ELEMENT_BYTES)
        return np.ndarray(shape, dtype, stored)

    def wait(self) -> None:
        self._native.wait()

    def _allocate(self, size: int) -> _native.Buffer:
        return self._native.allocate(size)


class _Rehearsal(Backend):
    def compile(self, recording: _native.Recording) -> Step:
        self._native.foresee(recording)
        return lambda: None


def cpu_backend(
    *, exact: bool = False, threads: int | None = None, instruction_set: str | None = None
) -> Backend:
    """The CPU, by default on all its cores and with the best of `instruction_sets()`."""
    instruction_set = instruction_set or _native.instruction_sets()[0]
    native = _native.cpu_backend(threads or default_threads(), exact, instruction_set)
    return Backend("cpu", native, exact=exact)


def gpu_backend(
    name: str, *, exact: bool = False, gpu: int | str | None = None, pipelines: Path | None = None
) -> Backend:
    """The GPU through "metal", "cuda" or "vulkan". Raises DeviceError saying why it cannot start.

    Args:
        gpu: For Vulkan, a device's number or part of its name. By default the best there is.
        pipelines: For Vulkan, a folder in which to keep the compiled kernels.
    """
    if name != "vulkan":
        return Backend(name, _native.gpu_backend(name, exact), exact=exact)
    native = _native.gpu_backend(name, exact, find_device(gpu).index, pipelines)
    return Backend(name, native, exact=exact)
