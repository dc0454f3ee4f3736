"""A GGUF model's outline: its files at their full length, with holes in place of the weights.

The headers hold the config, the tokenizer and every tensor's shape and type. So an outline can be
checked and planned for by the code that would load the model, at the cost of a few megabytes.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import huggingface_hub
from huggingface_hub.utils import httpx

from colibri_py.errors import CheckpointError, InputError
from colibri_py.hub.cache import Listing, Snapshot
from colibri_py.hub.client import Hub
from colibri_py.hub.download import connections
from colibri_py.weights.sources.gguf.header import parse_opened
from colibri_py.weights.sources.gguf.metadata import MOST_HEADER_BYTES

OUTLINE_PREFIX = ".outline-"
_PROBE_BYTES = 1 << 20
_CONFIG_TENSORS = "rope_"  # how their names start: they hold what config.json says of RoPE
_MOST_CONFIG_TENSOR_BYTES = 1 << 16


@contextmanager
def outline(
    hub: Hub, snapshot: Snapshot, listing: Listing, places: Mapping[str, Path | None]
) -> Iterator[Path]:
    """The first part. `places` has each part of the model, and where it is if it is here."""
    near = snapshot.notes if has_holes(snapshot.notes) else None  # a plan times the outline's drive
    with tempfile.TemporaryDirectory(prefix=OUTLINE_PREFIX, dir=near) as folder:

        def make(file: str) -> Path:
            path = Path(folder, Path(file).name)
            if place := places[file]:
                path.symlink_to(place.absolute())
            else:
                url = huggingface_hub.hf_hub_url(hub.hub_id, file, revision=snapshot.commit)
                _outline_part(hub, url, listing[file], path)
            return path

        try:
            yield _make_all(hub, make, places)
        except (CheckpointError, InputError) as error:  # users know nothing of this folder
            error.args = (str(error).replace(folder, hub.hub_id),)
            raise


def _make_all(hub: Hub, make: Callable[[str], Path], files: Iterable[str]) -> Path:
    with connections(hub) as pool:
        first, *_ = pool.map(make, files)
    return first


def has_holes(folder: Path) -> bool:
    """On exFAT and HFS+, an outline would take as much room as the model."""
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as probe:
        probe.truncate(_PROBE_BYTES)
        return os.fstat(probe.fileno()).st_blocks * 512 < _PROBE_BYTES
    return False


def _outline_part(hub: Hub, url: str, size: int, path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(size)
        remote = _Remote(hub, url, size, file)
        for tensor in parse_opened(path, cast(BinaryIO, remote)).tensors.values():
            if (
                tensor.name.startswith(_CONFIG_TENSORS)
                and tensor.nbytes <= _MOST_CONFIG_TENSOR_BYTES
            ):
                remote.copy(tensor.offset, tensor.nbytes)


class _Remote:
    """A file on the hub. What is read of it is also written to the same place in `outlined`."""

    def __init__(self, hub: Hub, url: str, size: int, outlined: BinaryIO) -> None:
        self.fileno = outlined.fileno
        self._hub, self._url, self._size, self._outlined = hub, url, size, outlined
        self._position = 0

    def read(self, least: int) -> bytes:
        """Each read doubles what has come, so that a large vocabulary takes few requests."""
        content = self.copy(self._position, max(least, self._position))
        self._position += len(content)
        return content

    def copy(self, start: int, size: int) -> bytes:
        content, end = bytearray(), min(start + size, self._size)
        self._hub.patiently(partial(self._fetch_rest, content, start, end), content.__len__)
        self._outlined.seek(start)
        self._outlined.write(content)
        return bytes(content)

    def _fetch_rest(self, content: bytearray, start: int, end: int) -> None:
        if (first := start + len(content)) >= end:
            return
        with self._hub.get(self._url, first, end) as response:
            position = first if response.status_code == httpx.codes.PARTIAL_CONTENT else 0
            if first - position > MOST_HEADER_BYTES:
                raise CheckpointError(f"{self._url} can only be fetched whole, from its start")
            for piece in response.iter_bytes():
                content += piece[max(0, first - position) : end - position]
                if (position := position + len(piece)) >= end:
                    return
        raise httpx.RemoteProtocolError(f"{self._url} ended after {position:,} bytes")
