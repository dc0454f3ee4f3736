"""Bring shards into the Hugging Face cache, so that a download goes on where it was cut off.

huggingface_hub throws a partial file away, which for Kimi K3 is up to 17 GB a connection. So we
fill the cache's blobs ourselves, and leave it to link them into the snapshot.
"""

import hashlib
import io
import shutil
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import click
import huggingface_hub
from filelock import FileLock
from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
from huggingface_hub.file_download import http_get
from huggingface_hub.utils._headers import build_hf_headers

from colibri_py.checkpoint.checksums import SHA256
from colibri_py.errors import CheckpointError, InputError

ASK_ABOVE_BYTES = 20e9
_CONNECTIONS = 8


@dataclass(frozen=True)
class _Shard:
    name: str
    size: int
    blob: Path  # named by its SHA-256, unless it is small enough for Git itself

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".partial")

    @property
    def missing_bytes(self) -> int:
        if self.blob.exists():
            return 0
        return max(0, self.size - (self.partial.stat().st_size if self.partial.exists() else 0))


class _StoppableFile(io.BufferedWriter):
    """Opened for appending. A thread that downloads can be stopped only where it writes."""

    def __init__(self, path: Path, stop: threading.Event) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._stop = stop

    def write(self, data: Any) -> int:
        if self._stop.is_set():
            raise CancelledError
        return super().write(data)


def download_shards(hub_id: str, snapshot: Path, names: Sequence[str], yes: bool) -> None:
    """Fetch the files `names` of the commit that `snapshot` holds, if there is room and consent."""
    stop = threading.Event()
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        shards = list(pool.map(partial(_describe, hub_id, snapshot), names))
        needed = sum(shard.missing_bytes for shard in shards)
        _check_room(hub_id, snapshot, needed)
        if needed > ASK_ABOVE_BYTES and not yes:
            _ask(hub_id, snapshot, needed)
        fetches = [pool.submit(_fetch, hub_id, snapshot, shard, stop) for shard in shards]
        for fetch in as_completed(fetches):
            fetch.result()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _describe(hub_id: str, snapshot: Path, name: str) -> _Shard:
    url = huggingface_hub.hf_hub_url(hub_id, name, revision=snapshot.name)
    facts = huggingface_hub.get_hf_file_metadata(url)
    if facts.size is None or not facts.etag or not facts.etag.isalnum():
        raise CheckpointError(f"Hugging Face gives no size or checksum for {name} of {hub_id}")
    return _Shard(name, facts.size, snapshot.parents[1] / "blobs" / facts.etag)


def _check_room(hub_id: str, snapshot: Path, needed: int) -> None:
    free = shutil.disk_usage(snapshot).free
    if needed > free:
        raise CheckpointError(
            f"{hub_id} needs {needed / 1e9:,.1f} GB more in {snapshot.parents[2]}, but only "
            f"{free / 1e9:,.1f} GB are free: set HF_HUB_CACHE to a folder on another drive"
        )


def _ask(hub_id: str, snapshot: Path, needed: int) -> None:
    download = f"{hub_id} needs a download of {needed / 1e9:,.1f} GB into {snapshot.parents[2]}"
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(f"{download}: allow it with --yes, or yes=True in Python")
    try:
        agreed = click.confirm(f"{download}. Go on?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise InputError(f"{hub_id} was not downloaded")


def _fetch(hub_id: str, snapshot: Path, shard: _Shard, stop: threading.Event) -> None:
    # The hub refuses plain HTTP for the very largest files, and has to fetch those its own way.
    if shard.size <= MAX_HTTP_DOWNLOAD_SIZE:
        url = huggingface_hub.hf_hub_url(hub_id, shard.name, revision=snapshot.name)
        with FileLock(shard.blob.with_suffix(".lock")):
            if not shard.blob.exists() and not (snapshot / shard.name).exists():
                _fill_blob(url, shard, stop)
    linked = huggingface_hub.hf_hub_download(hub_id, shard.name, revision=snapshot.name)
    if not Path(linked).is_symlink():  # on a drive without links, the hub has made a copy
        shard.blob.unlink(missing_ok=True)


def _fill_blob(url: str, shard: _Shard, stop: threading.Event) -> None:
    with _StoppableFile(shard.partial, stop) as file:
        if file.tell() < shard.size:
            http_get(
                url,
                file,
                resume_size=file.tell(),
                headers=build_hf_headers(),
                expected_size=shard.size,
                displayed_filename=shard.name,
            )
    if SHA256.fullmatch(shard.blob.name):  # a power cut may have left rubbish in the first part
        with shard.partial.open("rb") as written:
            digest = hashlib.file_digest(written, "sha256").hexdigest()
        if digest != shard.blob.name:
            shard.partial.unlink()
            raise CheckpointError(f"{shard.name} arrived damaged and was discarded: try again")
    shard.partial.replace(shard.blob)
