"""Weights that are quantized or transposed once, and kept in the user's cache for later starts."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.files import Folder
from colibri_py.weights import cache
from colibri_py.weights.checksums import verify_blocks
from colibri_py.weights.contents import HeldMatrix, all_experts, expert_contents, trunk_matrices
from colibri_py.weights.layouts import AS_STORED
from colibri_py.weights.loading import Progress, split_progress
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.pieces import QUANTIZER_VERSION
from colibri_py.weights.source import FileSource
from colibri_py.weights.sources import container
from colibri_py.weights.sources.open_files import digest, file_stamp, opened_stamp
from colibri_py.weights.sources.safetensors import StoredTensor, read_tensors
from colibri_py.weights.writer import ContainerFile, require_space

_QUANTIZING_BITS = (4, 8)
_PREPARING_SHARE = 0.9  # of a first start's progress: copying the result in is quick

_log = logging.getLogger(__name__)


class PreparedWeights:
    """One model's part of the cache. It holds open each file that it has handed out.

    A prediction head has a file of its own, so that the model's is the same with and without it.
    So have the trunk and the experts of a machine in a cluster.
    """

    def __init__(
        self,
        manifest: Manifest,
        source: FileSource,
        cache_dir: Folder | None,
        *,
        part: Literal["", "head", "trunk", "experts"] = "",
    ) -> None:
        self._part = part
        self._manifest = manifest
        self._source = source
        stamps = [opened_stamp(file) for file, *_ in source.files]
        self._origin = digest([file_stamp(source.config.path), *stamps])
        self._model = source.path.resolve()
        self._folder = cache.prepared_folder(self._model, cache_dir)
        self._opened: dict[int, tuple[File, dict[str, StoredTensor]]] = {}  # by bits
        self._damaged: set[Path] = set()  # in case the cache cannot be told
        self._given_up = False

    def open(
        self, bits: int, threads: int, progress: Progress | None
    ) -> tuple[FileSource, Progress | None]:
        """A source that needs only copying if that can be had, and the rest of `progress`."""
        manifest, source = self._manifest, self._source
        unprepared = source, progress
        if source.config.has(container.CONFIG_KEY) or self._given_up:
            return unprepared
        quantizing = bits in _QUANTIZING_BITS
        bits = bits if quantizing else AS_STORED
        if bits not in self._opened:
            # A layer's other experts must be held like its first.
            firsts = {entry: expert_contents(entry, 0, source, bits) for entry in manifest.experts}
            layers = [
                entry
                for entry, first in firsts.items()
                if any(matrix.is_transposed or not matrix.is_copy for matrix in first)
            ]
            if not quantizing and not layers:
                return unprepared
            matrices = trunk_matrices(manifest, source, bits) if quantizing else []
            trunk = [[matrix] for matrix in matrices if not matrix.is_copy]
            if not trunk and not layers and (source.config.quantized_types or not manifest.trunk):
                return unprepared
            recipe = _recipe([*trunk, *firsts.values()])
            kind = f"{self._part}{bits}bit"
            if self._part == "head":
                recipe = digest([recipe, *map(opened_stamp, source.head_files)])
            elif self._part == "experts":  # A share can grow.
                recipe = digest([recipe, *(entry.count for entry in layers)])
            path = self._folder / f"{self._origin}-{kind}-{recipe}.safetensors"
            if not self._adopt(path, bits):
                runs = [*trunk, *all_experts(layers, source, bits)]
                preparing, progress = split_progress(progress, _PREPARING_SHARE)
                try:
                    self._make(ContainerFile(runs, path.stem), path, bits, threads, preparing)
                except OSError as error:
                    self._give_up(error)
                    return unprepared
        return source.with_prepared(self._opened[bits][1]), progress

    def discard_damaged(self) -> bool:
        """After a failed read: whether a prepared file was at fault, and will be made again."""
        damaged = [bits for bits, (file, _) in self._opened.items() if file.has_failed]
        for bits in damaged:
            file, _ = self._opened.pop(bits)
            self._damaged.add(file.path)
            cache.note_damage(file.path)
        return bool(damaged)

    def _adopt(self, path: Path, bits: int, *, is_new: bool = False) -> bool:
        """Open the file, unless it is absent, damaged, or another under its name."""
        if not is_new and (path in self._damaged or not cache.is_vouched_for(path)):
            return False
        try:
            file = File(path)
            cache.hold(file)
            tensors = read_tensors(file, origin=path.stem)
            if is_new or not cache.is_as_noted(file):
                if not is_new:  # or else damage to a streamed expert would show in mid-reply
                    verify_blocks(file)
                cache.note_sound(file, self._model)
        except CheckpointError:
            return False
        cache.note_use(path)
        self._opened[bits] = file, tensors
        return True

    def _make(
        self, file: ContainerFile, path: Path, bits: int, threads: int, progress: Progress
    ) -> None:
        if Path(os.path.realpath(self._folder)).is_relative_to(self._model):
            raise OSError("it is inside the model's folder")
        self._folder.mkdir(parents=True, exist_ok=True)
        progress(0)
        with cache.locked(self._folder):
            if self._adopt(path, bits):  # another process made it while this one waited
                return
            self._folder.mkdir(exist_ok=True)  # or removed the folder, as it was empty
            cache.make_room(path, file.size)
            require_space(self._folder, file.size)
            file.write(path, threads, lambda done: progress(done / file.size))
            if not self._adopt(path, bits, is_new=True):
                raise OSError("what was written there cannot be read back")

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
