"""Bring files into the Hugging Face cache, so that a download goes on where it was cut off.

huggingface_hub throws a partial file away, which for Kimi K3 is up to 17 GB a connection. So we
fill the cache's blobs ourselves.
"""

import fcntl
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
import huggingface_hub
from filelock import FileLock
from huggingface_hub.constants import MAX_HTTP_DOWNLOAD_SIZE
from huggingface_hub.utils import httpx, tqdm

from colibri_py.errors import CheckpointError, InputError
from colibri_py.hub.cache import Snapshot, has_checksum, is_intact
from colibri_py.hub.client import Hub
from colibri_py.weights.cache import flocked

ASK_ABOVE_BYTES = 20e9
_CONNECTIONS = 8

_Advance = Callable[[int], object]  # gets the bytes that have just arrived


@dataclass(frozen=True)
class _File:
    name: str
    url: str
    size: int
    blob: Path  # named by its checksum

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".partial")

    def arrived_bytes(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def has_blob(self) -> bool:
        return is_intact(self.blob, self.size, self.blob.name)

    def missing_bytes(self) -> int:
        return 0 if self.has_blob() else max(0, self.size - self.arrived_bytes())


def download(hub: Hub, snapshot: Snapshot, names: Sequence[str], yes: bool) -> None:
    """Fetch the files `names` in place of what `snapshot` has, if there is room and consent."""
    with flocked(snapshot.blobs, fcntl.LOCK_SH):  # which keeps `colibri rm` away
        _download(hub, snapshot, names, yes)


@contextmanager
def connections(hub: Hub) -> Iterator[ThreadPoolExecutor]:
    """The first failure, or Ctrl-C, stops them all."""
    pool = ThreadPoolExecutor(_CONNECTIONS)
    try:
        yield pool
    except BaseException:
        hub.stop.set()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _download(hub: Hub, snapshot: Snapshot, names: Sequence[str], yes: bool) -> None:
    with connections(hub) as pool:
        asked = [pool.submit(_describe, hub, snapshot, name) for name in names]
        files = sorted((done.result() for done in as_completed(asked)), key=lambda file: file.name)
        needed = sum(file.missing_bytes() for file in files)
        require_room_and_consent(hub.hub_id, snapshot, needed, yes)
        with tqdm(desc=hub.hub_id, total=needed, unit="B", unit_scale=True, delay=1) as bar:
            fetches = [pool.submit(_fetch, hub, snapshot, file, bar.update) for file in files]
            for fetch in as_completed(fetches):
                fetch.result()


def _describe(hub: Hub, snapshot: Snapshot, name: str) -> _File:
    url = huggingface_hub.hf_hub_url(hub.hub_id, name, revision=snapshot.commit)
    facts = hub.patiently(partial(huggingface_hub.get_hf_file_metadata, url))
    if facts.size is None or not facts.etag or not facts.etag.isalnum():
        raise CheckpointError(f"Hugging Face gives no size or checksum for {name} of {hub.hub_id}")
    return _File(name, url, facts.size, snapshot.blobs / facts.etag)


def require_room_and_consent(what: str, snapshot: Snapshot, needed: int, yes: bool) -> None:
    _check_room(what, snapshot.folder, needed)
    if needed > ASK_ABOVE_BYTES and not yes:
        _ask(what, snapshot.folder, needed)


def _check_room(what: str, snapshot: Path, needed: int) -> None:
    free = shutil.disk_usage(snapshot).free
    if needed > free:
        raise CheckpointError(
            f"{what} needs {needed / 1e9:,.1f} GB more in {snapshot.parents[2]}, but only "
            f"{free / 1e9:,.1f} GB are free: set HF_HUB_CACHE to a folder on another drive"
        )


def _ask(what: str, snapshot: Path, needed: int) -> None:
    download = f"{what} needs a download of {needed / 1e9:,.1f} GB into {snapshot.parents[2]}"
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(f"{download}: allow it with --yes, or yes=True in Python")
    try:
        agreed = click.confirm(f"{download}. Go on?", err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise InputError(f"{what} was not downloaded")


def _fetch(hub: Hub, snapshot: Snapshot, file: _File, advance: _Advance) -> None:
    with FileLock(file.blob.with_suffix(".lock")):
        if snapshot.holds(file.name, file.size):  # another process was first
            return
        if not file.has_blob():
            file.blob.unlink(missing_ok=True)
            if file.name.lower().endswith(".gguf"):  # each quantization is listed on its own
                snapshot.expect(file.name, file.blob)
            if file.size > MAX_HTTP_DOWNLOAD_SIZE:  # the hub serves these only in its own way
                (snapshot.folder / file.name).unlink(missing_ok=True)
                huggingface_hub.hf_hub_download(hub.hub_id, file.name, revision=snapshot.commit)
                return
            _fill_blob(hub, file, advance)
        snapshot.link(file.name, file.blob)


def _fill_blob(hub: Hub, file: _File, advance: _Advance) -> None:
    for _ in range(2):  # a power cut may have left rubbish in the part that was there
        hub.patiently(partial(_fetch_rest, hub, file, advance), file.arrived_bytes)
        if file.arrived_bytes() == file.size and has_checksum(file.partial, file.blob.name):
            file.partial.replace(file.blob)
            return
        file.partial.unlink()
    raise CheckpointError(f"{file.name} of {hub.hub_id} arrived damaged twice, and was discarded")


def _fetch_rest(hub: Hub, file: _File, advance: _Advance) -> None:
    with file.partial.open("ab") as out:
        if out.tell() >= file.size:
            return
        with hub.get(file.url, first_byte=out.tell()) as response:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:  # it starts from the beginning
                advance(-out.tell())
                out.truncate(out.seek(0))
            for piece in response.iter_bytes():
                if hub.stop.is_set():
                    raise CancelledError
                advance(out.write(piece))
                if out.tell() > file.size:
                    return
        if out.tell() < file.size:  # a reply without a length ends in silence when it is cut
            raise httpx.RemoteProtocolError(f"{file.name} ended after {out.tell():,} bytes")
