"""What the two caches hold of each model: its download, and its prepared weights."""

import fcntl
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import DeleteCacheStrategy

from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, expand_folder
from colibri_py.hub.cache import SHARE_PLACE, Snapshot, hub_cache, model_root
from colibri_py.hub.gguf_cache import Copy, begun_copies, has_only_gguf, stored_copies
from colibri_py.hub.model import lacking_files
from colibri_py.hub.names import hub_name, local_model
from colibri_py.hub.outline import OUTLINE_PREFIX
from colibri_py.models.families import family_of
from colibri_py.weights.cache import Prepared, flocked, prepared_files, prepared_folder, removing
from colibri_py.weights.config import Config
from colibri_py.weights.share import Marker

State = Literal["ready", "share", "incomplete", "folder", "gone"]

_BLOCK_BYTES = 512  # of `st_blocks`


@dataclass(frozen=True)
class Stored:
    """A repository's download, one GGUF quantization of it, or a user's own model."""

    name: str  # a Hugging Face id, with its quantization if it is one; or a path
    download: Path | None  # the repository's folder in the Hugging Face cache
    prepared: list[Prepared]
    copies: Sequence[Copy] = ()  # of a quantization, at each commit
    apart: Sequence[Copy] = ()  # of a repository, the quantizations that do not count towards it

    @property
    def download_bytes(self) -> int:
        """With partial files and every revision, but nothing that lies outside the cache."""
        if self.download is None or self.download.is_symlink():
            return 0
        files = _resolved(_files_of(self.copies) if self.copies else _files_in(self.download))
        files -= _resolved(_files_of(self.apart))
        size, cache = 0, hub_cache()
        for file in files:
            with suppress(OSError):  # a broken link, or a download has just renamed it
                if file.is_relative_to(self.download / SHARE_PLACE):  # without its holes
                    size += min(file.stat().st_size, file.stat().st_blocks * _BLOCK_BYTES)
                elif file.is_relative_to(cache):
                    size += file.stat().st_size
        return size

    @property
    def share(self) -> Marker | None:
        with suppress(CheckpointError):
            if self.download and not self.copies:
                return Marker.read(self.download / SHARE_PLACE)
        return None

    @property
    def prepared_bytes(self) -> int:
        return sum(file.size for file in self.prepared)

    def state(self, dirs: Sequence[Path]) -> State:
        if self.download is None:
            return "folder" if os.path.exists(self.name) else "gone"  # noqa: PTH110 (never raises)
        with suppress(CheckpointError):
            if self.copies or has_only_gguf(self.name):
                return "ready" if any(copy.whole(dirs) for copy in self.copies) else "incomplete"
            if (snapshot := Snapshot.current(self.name)) and not lacking_files(snapshot, dirs):
                return "ready"
        return "share" if (share := self.share) and share.held else "incomplete"


def stored_models(cache_dir: Folder | None) -> list[Stored]:
    """The downloads that colibri can run, and then the folders that it has prepared weights of."""
    files = list(prepared_files(cache_dir))
    models = []
    for root in sorted(hub_cache().glob("models--*--*")):
        hub_id = root.name.removeprefix("models--").replace("--", "/", 1)
        prepared, copies = _prepared_of(root, files, cache_dir), stored_copies(hub_id)
        quantized = [
            _stored_quantization([copy for copy in copies if copy.name == name], files)
            for name in sorted({copy.name for copy in copies}, key=str)
        ]
        prepared = [file for file in prepared if not any(file in q.prepared for q in quantized)]
        has_others = not has_only_gguf(hub_id) and (not copies or any(_configs(root)))
        if prepared or (has_others and _is_of_a_known_family(root)):
            models.append(Stored(hub_id, root, prepared, apart=copies))
        models += [one for one in quantized if one.prepared or _is_known_gguf(one.copies[0])]
    listed = {file for model in models for file in model.prepared}
    for folder in sorted({file.model for file in files if file.model and file not in listed}):
        models.append(Stored(str(folder), None, _prepared_of(folder, files, cache_dir)))
    return models


def find_stored(name: str, cache_dir: Folder | None) -> Stored:
    """As for a run, a folder wins over an id. A folder that is gone may have left weights."""
    files, path = list(prepared_files(cache_dir)), expand_folder(name)
    if (named := hub_name(name)) and os.path.lexists(root := model_root(named.hub_id)):
        if not named.quantization:
            return Stored(named.hub_id, root, _prepared_of(root, files, cache_dir))
        if copies := begun_copies(named):
            return _stored_quantization([c for c in copies if c.name == copies[0].name], files)
    if path.name == "config.json":
        path = path.parent
    if not _prepared_of(path, files, cache_dir):
        with suppress(CheckpointError):
            path = found if (found := local_model(name)).is_file() else path
    prepared = _prepared_of(path, files, cache_dir)
    if not name or not (prepared or path.exists()):
        raise CheckpointError(
            f"{name!r} is neither a folder nor in the cache: `colibri list` shows what is"
        )
    return Stored(os.path.realpath(path), None, prepared)


def remove(model: Stored) -> None:
    """Nothing goes unless all of it is idle."""
    try:
        with removing(model.prepared):
            if model.download and model.copies:
                _remove_quantization(model.copies, model.download)
            elif model.download:
                _remove_download(model.name, model.download)
    except BlockingIOError:
        raise CheckpointError(
            f"another process is running or preparing {model.name}, so nothing was removed"
        ) from None


def _remove_quantization(copies: Sequence[Copy], root: Path) -> None:
    """A blob stays if another file has the same content. The last file takes the rest with it."""
    hub_id, files = copies[0].name.hub_id, _files_of(copies)
    if root.is_symlink():
        raise CheckpointError(f"{root} is a link, and nothing is removed from its target")
    with _without_downloads(hub_id, root):
        others = set(_files_in(root / "snapshots")).difference(files)
        kept = _resolved(others)
        blobs = {f for f in files if f.parent == root / "blobs" and os.path.lexists(f)}
        freed = frozenset(blob for blob in blobs if kept.isdisjoint(_resolved([blob])))
        for file in set(files) - blobs:
            file.unlink(missing_ok=True)
        nothing: frozenset[Path] = frozenset()
        DeleteCacheStrategy(0, freed, nothing, nothing, nothing, cache_dir=hub_cache()).execute()
    if left := [blob for blob in freed if blob.exists()]:
        raise CheckpointError(f"{left[0]} could not be removed: check its permissions")
    if not others and all(file.suffix == ".lock" for file in _files_in(root / "blobs")):
        _remove_download(hub_id, root)


def _remove_download(hub_id: str, root: Path) -> None:
    with _without_downloads(hub_id, root):
        if root.is_symlink():
            root.unlink()
            return
        # The hub's own removal also frees the blobs that no other model shares.
        nothing: frozenset[Path] = frozenset()
        DeleteCacheStrategy(
            0, nothing, nothing, frozenset([root]), nothing, cache_dir=hub_cache()
        ).execute()
    if root.exists():  # it only logs a failure
        raise CheckpointError(f"{root} could not be removed whole: check its permissions")


@contextmanager
def _without_downloads(hub_id: str, root: Path) -> Iterator[None]:
    """Ours lock the folder of blobs. They and huggingface_hub's also lock each file."""
    exclusive = fcntl.LOCK_EX | fcntl.LOCK_NB
    with ExitStack() as held:
        try:
            held.enter_context(flocked(root / "blobs", exclusive))
            for folder in root / "blobs", hub_cache() / ".locks" / root.name:
                for lock in folder.glob("*.lock"):
                    with flocked(lock, exclusive):  # holding all could run out of descriptors
                        pass
        except BlockingIOError:
            raise CheckpointError(
                f"another process is downloading {hub_id}, so nothing was removed"
            ) from None
        yield


def _prepared_of(model: Path, files: list[Prepared], cache_dir: Folder | None) -> list[Prepared]:
    """Those of a folder or, if it is a model's in the hub's cache, of any of its revisions."""
    model = Path(os.path.realpath(model))
    snapshots, share = model / "snapshots", model / SHARE_PLACE
    folders = {prepared_folder(one, cache_dir) for one in (model, share, *snapshots.glob("*"))}
    return sorted(
        file
        for file in files
        if file.path.parent in folders
        or (file.model and not {snapshots, model / "blobs"}.isdisjoint(file.model.parents))
    )


def _stored_quantization(copies: Sequence[Copy], files: list[Prepared]) -> Stored:
    name, parts = copies[0].name, [copy.paths[0] for copy in copies]
    firsts = {*parts, *_resolved(parts)}
    prepared = sorted(file for file in files if file.model in firsts)
    return Stored(str(name), model_root(name.hub_id), prepared, copies)


def _files_of(copies: Iterable[Copy]) -> list[Path]:
    """The links, their blobs, and what a download has left. Not all of them exist."""
    files = []
    for copy in copies:
        snapshot = copy.snapshot
        for name, path in zip(copy.quantization.files, copy.paths, strict=True):
            files += [path, snapshot.expectation(name)]
            if path.is_symlink():
                files.append(snapshot.blobs / path.readlink().name)
            if blob := snapshot.expected_blob(name):
                files += [blob, blob.with_suffix(".partial")]
    return files


def _files_in(root: Path) -> Iterator[Path]:
    """Without an outline, which only seems large."""
    for folder, _, names in os.walk(root):
        if not Path(folder).name.startswith(OUTLINE_PREFIX):
            yield from (Path(folder, name) for name in names)


def _resolved(files: Iterable[Path]) -> set[Path]:
    return {Path(os.path.realpath(file)) for file in files}


def _configs(root: Path) -> list[Path]:
    return list(root.glob("snapshots/*/config.json"))


def _is_known_gguf(copy: Copy) -> bool:
    """An unfinished download counts, if it is ours."""
    if not (path := copy.whole(())):
        return copy.snapshot.notes.is_dir()
    with suppress(CheckpointError):
        family_of(Config.read(path))
        return True
    return False


def _is_of_a_known_family(root: Path) -> bool:
    """A download of ours that has no config yet counts too."""
    configs = _configs(root)
    for config in configs:
        with suppress(CheckpointError):
            family_of(Config.read(config.parent))
            return True
    return not any(config.exists() for config in configs) and (root / "colibri").is_dir()
