"""What the two caches hold of each model: its download, and its prepared weights."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub import DeleteCacheStrategy

from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, expand_folder
from colibri_py.hub.cache import Snapshot, hub_cache, model_root
from colibri_py.hub.locate import HUB_ID
from colibri_py.hub.model import lacking_files
from colibri_py.models.families import family_of
from colibri_py.weights.cache import Prepared, flocked, prepared_files, prepared_folder, removing
from colibri_py.weights.config import Config

State = Literal["ready", "incomplete", "folder", "gone"]


@dataclass(frozen=True)
class Stored:
    name: str  # a Hugging Face id, or the path of a user's own folder
    download: Path | None  # its folder in the Hugging Face cache
    prepared: list[Prepared]

    @property
    def download_bytes(self) -> int:
        """With partial files and every revision, but nothing that lies outside the cache."""
        if self.download is None or self.download.is_symlink():
            return 0
        files = {
            Path(os.path.realpath(Path(folder, name)))
            for folder, _, names in os.walk(self.download)
            for name in names
        }
        size, cache = 0, hub_cache()
        for file in files:
            with suppress(OSError):  # a broken link, or a download has just renamed it
                size += file.stat().st_size if file.is_relative_to(cache) else 0
        return size

    @property
    def prepared_bytes(self) -> int:
        return sum(file.size for file in self.prepared)

    def state(self, dirs: Sequence[Path]) -> State:
        if self.download is None:
            return "folder" if os.path.isdir(self.name) else "gone"  # noqa: PTH112 (never raises)
        with suppress(CheckpointError):
            if (snapshot := Snapshot.current(self.name)) and not lacking_files(snapshot, dirs):
                return "ready"
        return "incomplete"


def stored_models(cache_dir: Folder | None) -> list[Stored]:
    """The downloads that colibri can run, and then the folders that it has prepared weights of."""
    files = list(prepared_files(cache_dir))
    models = []
    for root in sorted(hub_cache().glob("models--*--*")):
        hub_id = root.name.removeprefix("models--").replace("--", "/", 1)
        prepared = _prepared_of(root, files, cache_dir)
        if prepared or _is_of_a_known_family(root):
            models.append(Stored(hub_id, root, prepared))
    listed = {file for model in models for file in model.prepared}
    for folder in sorted({file.model for file in files if file.model and file not in listed}):
        models.append(Stored(str(folder), None, _prepared_of(folder, files, cache_dir)))
    return models


def find_stored(name: str, cache_dir: Folder | None) -> Stored:
    """As for a run, a folder wins over an id. A folder that is gone may have left weights."""
    files, path = list(prepared_files(cache_dir)), expand_folder(name)
    if HUB_ID.fullmatch(name) and not path.is_dir() and os.path.lexists(root := model_root(name)):
        return Stored(name, root, _prepared_of(root, files, cache_dir))
    if path.name == "config.json":
        path = path.parent
    prepared = _prepared_of(path, files, cache_dir)
    if not name or not (prepared or path.is_dir()):
        raise CheckpointError(
            f"{name!r} is neither a folder nor in the cache: `colibri list` shows what is"
        )
    return Stored(os.path.realpath(path), None, prepared)


def remove(model: Stored) -> None:
    """Nothing goes unless all of it is idle."""
    try:
        with removing(model.prepared):
            if model.download:
                _remove_download(model.name, model.download)
    except BlockingIOError:
        raise CheckpointError(
            f"another process is running or preparing {model.name}, so nothing was removed"
        ) from None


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
    snapshots = model / "snapshots"
    folders = {prepared_folder(one, cache_dir) for one in (model, *snapshots.glob("*"))}
    return sorted(
        file
        for file in files
        if file.path.parent in folders or (file.model and file.model.parent == snapshots)
    )


def _is_of_a_known_family(root: Path) -> bool:
    """A download of ours that has no config yet counts too."""
    configs = list(root.glob("snapshots/*/config.json"))
    for config in configs:
        with suppress(CheckpointError):
            family_of(Config.read(config.parent))
            return True
    return not any(config.exists() for config in configs) and (root / "colibri").is_dir()
