"""Weights that are quantized once, and kept in the user's cache for every later start."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from colibri_py.checkpoint import container
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.loading import Progress
from colibri_py.checkpoint.safetensors import read_header
from colibri_py.checkpoint.shards import Checkpoint
from colibri_py.checkpoint.store import FileStore
from colibri_py.settings import Folder, expand_folder
from colibri_py.storage.inventory import HeldMatrix, Inventory, digest
from colibri_py.storage.pieces import QUANTIZER_VERSION
from colibri_py.storage.writer import PARTIAL_SUFFIX, ContainerFile, require_space

CACHE_VARIABLE = "COLIBRI_CACHE_DIR"
_QUANTIZING_BITS = (4, 8)
_PREPARING_SHARE = 0.9  # of a first start's progress: copying the result in is quick

_log = logging.getLogger(__name__)


def cache_folder(chosen: Folder | None) -> Path:
    folder = chosen or os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("colibri")
    return expand_folder(folder)


class PreparedWeights:
    """One model's part of the cache: a folder with a file for each number of bits."""

    def __init__(self, config: Config, checkpoint: Checkpoint, cache_dir: Folder | None) -> None:
        self._config = config
        self._checkpoint = checkpoint
        self._model = checkpoint.folder.resolve()
        name = f"{self._model.name[:64]}-{digest(str(self._model))}"
        self._folder = cache_folder(cache_dir) / "prepared" / name
        self._given_up = False

    def open(
        self, bits: int, threads: int, progress: Progress | None
    ) -> tuple[FileStore, Progress | None]:
        """A store that needs no quantizing if that can be had, and the rest of `progress`."""
        unprepared = FileStore(self._checkpoint), progress
        if bits not in _QUANTIZING_BITS or self._config.has(container.CONFIG_KEY) or self._given_up:
            return unprepared
        inventory = Inventory(self._config, self._checkpoint, bits)
        runs = [[matrix] for matrix in inventory.matrices.values() if not matrix.is_copy]
        runs += inventory.routed_experts(skip_copied_layers=True)
        file = ContainerFile(runs)
        name = f"{inventory.fingerprint(runs)}-{bits}bit-{_recipe(runs)}.safetensors"
        path = self._folder / name
        if not file.is_at(path):
            try:
                self._make(file, path, threads, _between(progress, 0, _PREPARING_SHARE))
            except OSError as error:
                self._give_up(error)
                return unprepared
            progress = _between(progress, _PREPARING_SHARE, 1)
        return FileStore(self._checkpoint, read_header(path)), progress

    def _make(self, file: ContainerFile, path: Path, threads: int, progress: Progress) -> None:
        from filelock import FileLock  # slow to import, and a second start takes no lock

        if Path(os.path.realpath(self._folder)).is_relative_to(self._model):
            raise OSError("it is inside the model's folder")
        self._folder.mkdir(parents=True, exist_ok=True)
        progress(0)
        with FileLock(self._folder / "lock"):
            if file.is_at(path):  # another process made it while this one waited
                return
            _remove_stale(path)
            require_space(self._folder, file.size)
            file.write(path, threads, lambda done: progress(done / file.size))

    def _give_up(self, error: OSError) -> None:
        self._given_up = True
        _log.warning(
            "quantized weights cannot be kept in %s (%s), so every start will make them again; "
            "--cache-dir names another folder",
            self._folder,
            error.strerror or error,
        )


def _recipe(runs: Sequence[Sequence[HeldMatrix]]) -> str:
    """Names all that decides the bytes, apart from the source."""
    formats = [(matrix.name, matrix.layout.format.name) for run in runs for matrix in run]
    return digest((container.VERSION, QUANTIZER_VERSION, formats))


def _remove_stale(path: Path) -> None:
    """Of the files beside the one about to be made, keep those of its source at other bits."""
    source, bits, _ = path.name.split("-")
    for other in path.parent.glob("*-*bit-*.safetensors*"):
        other_source, other_bits, _ = other.name.split("-", 2)
        if other_source != source or other_bits == bits or other.suffix == PARTIAL_SUFFIX:
            other.unlink()


def _between(progress: Progress | None, start: float, end: float) -> Progress:
    def report(fraction: float) -> None:
        if progress is not None:
            progress(start + (end - start) * fraction)

    return report
