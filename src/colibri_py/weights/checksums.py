"""Read whole files, to hold them to their own checksums or to the SHA-256 of their download."""

import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import NamedTuple

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.files import read_file
from colibri_py.weights.sources.open_files import read_bytes

SHA256 = re.compile(r"[0-9a-f]{64}")
PIECE_BYTES = 1 << 20
_PROGRESS_PERIOD_S = 0.1
_MOST_LINKS = 8


class Scan(NamedTuple):
    """A pass over `size` bytes. `steps` yields each count read, and raises CheckpointError."""

    size: int
    steps: Callable[[], Iterator[int]]


def recorded_sha256(path: Path) -> str | None:
    """What Hugging Face's tools noted of a file, in their cache or in a `--local-dir`."""
    target = path
    for _ in range(_MOST_LINKS):
        if not target.is_symlink():
            break
        target = target.parent / target.readlink()
        # The blob may itself link into a store whose names are another kind of hash.
        if target.parent.name == "blobs" and SHA256.fullmatch(target.name):
            return target.name
    metadata = path.parent / ".cache" / "huggingface" / "download" / f"{path.name}.metadata"
    try:
        _commit, etag, *_ = read_file(metadata).decode("ascii").split()
    except (CheckpointError, ValueError):
        return None
    return etag if SHA256.fullmatch(etag) else None


def sha256_scan(path: Path, expected: str) -> Scan:
    def steps() -> Iterator[int]:
        file, digest = File(path), hashlib.sha256()
        for start in range(0, file.size, PIECE_BYTES):
            piece = read_bytes(file, start, min(PIECE_BYTES, file.size - start))
            digest.update(piece.data)
            yield piece.size
        if digest.hexdigest() != expected:
            raise CheckpointError(
                f"{path} is damaged: its SHA-256 is {digest.hexdigest()}, not {expected}"
            )

    return Scan(path.stat().st_size, steps)


def block_scan(file: File) -> Scan:
    """For a file whose header has been read, and has checksums."""
    return Scan(file.checked_bytes, partial(_checked_pieces, file))


def verify_blocks(file: File) -> None:
    """`block_scan`, on this thread."""
    for _ in _checked_pieces(file):
        pass


def run_scans(scans: Sequence[Scan], threads: int, progress: Callable[[float], None]) -> list[str]:
    """A line for each scan that fails. `progress` gets the fraction done."""
    total = sum(scan.size for scan in scans)
    done = [0] * len(scans)
    stop = threading.Event()

    def run(index: int) -> str | None:
        try:
            for size in scans[index].steps():
                done[index] += size
                if stop.is_set():
                    break
        except CheckpointError as error:
            return str(error)
        return None

    with ThreadPoolExecutor(threads) as pool:
        try:
            running = [pool.submit(run, index) for index in range(len(scans))]
            while wait(running, _PROGRESS_PERIOD_S).not_done:
                progress(sum(done) / max(total, 1))
        finally:
            stop.set()
    return [problem for scan in running if (problem := scan.result())]


def _checked_pieces(file: File) -> Iterator[int]:
    for start in range(0, file.checked_bytes, PIECE_BYTES):
        yield read_bytes(file, start, min(PIECE_BYTES, file.checked_bytes - start)).size
