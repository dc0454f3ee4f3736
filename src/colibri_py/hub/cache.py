"""A model's place in the Hugging Face cache, and whether the files there are whole."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub
from huggingface_hub import constants, errors

from colibri_py.errors import CheckpointError
from colibri_py.files import open_regular, read_file, read_json, replacing, unreadable
from colibri_py.weights.checksums import SHA256

GIT_HASH = re.compile(r"[0-9a-f]{40}")
_SHARD_OPENING = re.compile(rb"(?s)GGUF|.{4}\0{4}\{")  # or a header's length and first byte
SHARE_PLACE = "colibri/share"  # within a model's folder in the cache

Listing = dict[str, int]  # the size of each file of a commit


@dataclass(frozen=True)
class Snapshot:
    """One commit of a model. Its folder holds links to blobs, which are named by their hashes."""

    hub_id: str
    commit: str

    @classmethod
    def current(cls, hub_id: str) -> Self | None:
        """The commit that the cache takes for the model's latest, however little it has of it."""
        with suppress(CheckpointError):
            commit = (
                read_file(model_root(hub_id) / "refs" / "main").decode(errors="replace").strip()
            )
            if GIT_HASH.fullmatch(commit):
                return cls(hub_id, commit)
        return None

    @classmethod
    def all(cls, hub_id: str) -> list[Self]:
        """The current one first."""
        folders = sorted(model_root(hub_id).glob("snapshots/*"))
        found = [cls(hub_id, folder.name) for folder in folders if GIT_HASH.fullmatch(folder.name)]
        current = cls.current(hub_id)
        return sorted(found, key=lambda snapshot: snapshot != current)

    @property
    def folder(self) -> Path:
        return model_root(self.hub_id) / "snapshots" / self.commit

    @property
    def blobs(self) -> Path:
        return model_root(self.hub_id) / "blobs"

    @property
    def notes(self) -> Path:
        """Our own folder, which other programs pass over."""
        return model_root(self.hub_id) / "colibri"

    def make_current(self, listing: Listing) -> None:
        self.keep(listing)
        _write(model_root(self.hub_id) / "refs" / "main", self.commit)

    def keep(self, listing: Listing) -> None:
        """Only the listing can show offline that an optional file is lost."""
        for folder in self.folder, self.blobs:
            folder.mkdir(parents=True, exist_ok=True)
        _write(self._listing_path, json.dumps(listing))
        if self.current(self.hub_id) is None:
            _write(model_root(self.hub_id) / "refs" / "main", self.commit)

    def listing(self) -> Listing | None:
        """As we kept it, or else as huggingface_hub did."""
        with suppress(CheckpointError):
            return read_json(self._listing_path)
        with suppress(errors.CachedRepoTreeNotFoundError, errors.HFValidationError):
            files = huggingface_hub.get_cached_repo_tree(self.hub_id, revision=self.commit)
            return {file.path: file.size for file in files}
        return None

    def holds(self, name: str, size: int | None) -> bool:
        path = self.folder / name
        return is_intact(path, size, path.readlink().name if path.is_symlink() else "")

    def expect(self, name: str, blob: Path) -> None:
        """Note whose download a blob is, since no link shows that until it is whole."""
        _write(self.expectation(name), blob.name)

    def expected_blob(self, name: str) -> Path | None:
        with suppress(CheckpointError):
            if (checksum := read_file(self.expectation(name)).decode(errors="replace")).isalnum():
                return self.blobs / checksum
        return None

    def expectation(self, name: str) -> Path:
        return self.notes / self.commit / f"{name}.blob"

    def link(self, name: str, blob: Path) -> None:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if not constants.HF_HUB_DISABLE_SYMLINKS:
            with suppress(OSError):
                return path.symlink_to(os.path.relpath(blob, path.parent))
        blob.replace(path)  # on a drive without links

    @property
    def _listing_path(self) -> Path:
        return self.notes / f"{self.commit}.json"


def is_intact(path: Path, size: int | None, checksum: str) -> bool:
    """Cheap enough for every start: a file that opens as a shard does is not read further."""
    try:
        with open_regular(path) as file:
            if size not in (None, os.fstat(file.fileno()).st_size):
                return False
            return bool(_SHARD_OPENING.match(file.read(16))) or has_checksum(path, checksum)
    except PermissionError as error:  # another user's file is not ours to replace
        raise unreadable(path, error) from None
    except (OSError, CheckpointError):
        return False


def has_checksum(path: Path, checksum: str) -> bool:
    """The hub gives a SHA-256 for a large file and Git's hash for a small one. Any other passes."""
    if SHA256.fullmatch(checksum):
        start = hashlib.sha256()
    elif GIT_HASH.fullmatch(checksum):
        start = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    else:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest() == checksum


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def model_root(hub_id: str) -> Path:
    return hub_cache() / f"models--{hub_id.replace('/', '--')}"


def share_folder(hub_id: str) -> Path:
    """Apart from the snapshots, where a file of the right size would pass for a whole one."""
    return model_root(hub_id) / SHARE_PLACE


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, sync=False) as file:
        file.write(text.encode("ascii"))
