"""How fast this machine's memory and drives are, in about two seconds."""

import fcntl
import os
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from colibri_py._native import READ_ALIGNMENT, Format, MatrixLayout, Reader, Transfer
from colibri_py.errors import ComputeError
from colibri_py.runtime.backend import Backend, cpu_backend
from colibri_py.runtime.bus import upload_seconds
from colibri_py.runtime.timing import product_step, random_matrix
from colibri_py.weights.matrices import Precision, format_for_floats

_MEASURE_S = 0.5
_MATRIX_BYTES = 384 << 20  # several times any processor's cache
_TILE_ROWS, _COLUMNS = 512, 4096
_READ_BYTES = 16 << 20  # about one of Kimi K3's experts
_READS_AT_ONCE = 8
_SAMPLE_BYTES = 2 * _READS_AT_ONCE * _READ_BYTES
_BLOCK_BYTES = 512  # the unit of st_blocks
_READERS = 4


class DriveSpeed(NamedTuple):
    bytes_s: float
    unbuffered: bool  # if not, the page cache may have flattered it
    measured_on: str


def memory_bandwidth(backend: Backend, bits: int) -> float:
    """The bytes of weights a second that `backend` multiplies by one row, at its best."""
    matrix_format = format_for_floats(Format.BF16, _COLUMNS, bits, Precision.ORDINARY)
    tile_bytes = MatrixLayout.packed(matrix_format, _TILE_ROWS, _COLUMNS).end
    tiles = max(1, min(_MATRIX_BYTES, backend.free_memory() // 4) // tile_bytes)
    matrix = random_matrix(backend, matrix_format, tiles * _TILE_ROWS, _COLUMNS)
    multiply = product_step(backend, 1, matrix)

    def step() -> None:
        multiply()
        backend.wait()

    step()
    return matrix.layout.end / min(_durations(step))


def bus_bandwidth(card: Backend) -> float:
    """The bytes a second that reach a discrete card from the host's memory."""
    return _READ_BYTES / upload_seconds(card, card.buffer(_READ_BYTES), _READ_BYTES)


def drive_speed(
    folder: Path, shards: Sequence[Path], open_reader: Callable[[], Reader] | None
) -> DriveSpeed:
    """Read from the shards, or else from a scratch file on the drive of `folder`.

    `open_reader` gives the model's own reader, which shares the reads among copies of a shard.
    """
    open_reader = open_reader or _plain_reader
    solid = [shard for shard in shards if _is_large_and_solid(shard)]
    if solid:
        return _read_speed(open_reader(), solid, "the model's shards")
    place = _scratch_folder(folder)
    with tempfile.NamedTemporaryFile(prefix=".colibri-", dir=place, buffering=0) as file:
        if sys.platform == "darwin":  # whose unbuffered reads still take what the cache holds
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        piece = np.random.default_rng().bytes(_READ_BYTES)  # some drives compress
        started = perf_counter()
        for _ in range(_SAMPLE_BYTES // _READ_BYTES):
            file.write(piece)
            os.fsync(file.fileno())
            if perf_counter() - started > _MEASURE_S:
                break
        source = f"a scratch file in {place}"
        if place.stat().st_dev != folder.stat().st_dev:
            source += ", which is not on the model's drive"
        return _read_speed(_plain_reader(), [Path(file.name)], source)


def _plain_reader() -> Reader:
    return Reader(_READERS, unbuffered=True)


def _is_large_and_solid(shard: Path) -> bool:
    """The holes of a sparse file are read without the drive, at the speed of memory."""
    status = shard.stat()
    return status.st_size >= _SAMPLE_BYTES and status.st_blocks * _BLOCK_BYTES >= status.st_size


def _scratch_folder(folder: Path) -> Path:
    """A place outside the model's folder, on its drive if one can be written there."""
    folder = folder.resolve()
    parents = folder.parents[1:] if folder.is_file() else folder.parents
    places = [
        place
        for place in (Path(tempfile.gettempdir()).resolve(), *parents)
        if not place.is_relative_to(folder) and os.access(place, os.W_OK)
    ]
    if not places:
        raise ComputeError(f"no folder beside {folder} takes a file to time the drive: set TMPDIR")
    drive = folder.stat().st_dev
    return next((place for place in places if place.stat().st_dev == drive), places[0])


def _read_speed(reader: Reader, files: Sequence[Path], source: str) -> DriveSpeed:
    """Read as a layer does: several places of one file at once, waiting for the last."""
    buffer = cpu_backend(threads=1).buffer(_READS_AT_ONCE * _READ_BYTES)

    def read_layer() -> None:
        path = random.choice(files)
        starts = range(0, path.stat().st_size - _READ_BYTES + 1, READ_ALIGNMENT)
        for ticket in range(_READS_AT_ONCE):
            place = buffer, ticket * _READ_BYTES
            transfer = Transfer.copy(path, random.choice(starts), _READ_BYTES, *place, padded=True)
            reader.submit(ticket, [transfer])
        landed = 0
        while landed < _READS_AT_ONCE:
            landed += len(reader.collect())

    try:
        read_layer()  # pays for the buffer's pages
        durations = _durations(read_layer)
    finally:
        reader.cancel()
    unbuffered = reader.counters()["unbuffered_reads"] >= _READS_AT_ONCE * (1 + len(durations))
    return DriveSpeed(len(durations) * buffer.size / sum(durations), unbuffered, source)


def _durations(step: Callable[[], None]) -> list[float]:
    durations: list[float] = []
    while sum(durations) < _MEASURE_S:
        started = perf_counter()
        step()
        durations.append(perf_counter() - started)
    return durations
