"""Compare files with the SHA-256 that was recorded when they were downloaded."""

import hashlib
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from colibri_py.checkpoint.files import read_file, unreadable
from colibri_py.errors import CheckpointError

SHA256 = re.compile(r"[0-9a-f]{64}")
_PIECE_BYTES = 4 << 20
_PROGRESS_PERIOD_S = 0.1
_MOST_LINKS = 8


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


def compare_checksums(
    expected: Mapping[Path, str], threads: int, progress: Callable[[float], None]
) -> list[str]:
    """A line for each file that differs or cannot be read. `progress` gets the fraction done."""
    total = sum(path.stat().st_size for path in expected)
    done = dict.fromkeys(expected, 0)
    stop = threading.Event()

    def compare(path: Path) -> str | None:
        digest = hashlib.sha256()
        try:
            with path.open("rb") as file:
                while not stop.is_set() and (piece := file.read(_PIECE_BYTES)):
                    digest.update(piece)
                    done[path] += len(piece)
        except OSError as error:
            return str(unreadable(path, error))
        if digest.hexdigest() == expected[path]:
            return None
        return f"{path} is damaged: its SHA-256 is {digest.hexdigest()}, not {expected[path]}"

    with ThreadPoolExecutor(threads) as pool:
        try:
            comparisons = [pool.submit(compare, path) for path in expected]
            while wait(comparisons, _PROGRESS_PERIOD_S).not_done:
                progress(sum(done.values()) / max(total, 1))
        finally:
            stop.set()
    return [problem for comparison in comparisons if (problem := comparison.result())]
