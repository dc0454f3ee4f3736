"""Turn a model into a standalone container, shard by shard, so that it can be resumed."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from colibri_py._native import File, Format, MatrixLayout, crc32c
from colibri_py.engine.preflight import refuse_converting_gguf
from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import (
    MOST_TABLE_BYTES,
    PARTIAL_SUFFIX,
    is_present,
    read_file,
    read_json,
    replacing,
)
from colibri_py.models.families import build, family_of, stored_head
from colibri_py.options import Settings
from colibri_py.runtime.machine import default_threads
from colibri_py.weights.checksums import verify_blocks
from colibri_py.weights.compared import CopyComparison
from colibri_py.weights.config import Config
from colibri_py.weights.contents import HeldMatrix, all_experts, fingerprint, trunk_contents
from colibri_py.weights.loading import Progress, split_progress
from colibri_py.weights.matrices import FLOAT_FORMATS, StoredMatrix
from colibri_py.weights.pieces import QUANTIZER_VERSION
from colibri_py.weights.share import require_whole
from colibri_py.weights.sources import container
from colibri_py.weights.sources.container_sums import CHECKED_FILES, with_sums
from colibri_py.weights.sources.folder import FolderSource, converted_bits
from colibri_py.weights.sources.open_files import digest, file_stamp
from colibri_py.weights.sources.safetensors import read_tensors
from colibri_py.weights.sources.shards import Checkpoint
from colibri_py.weights.writer import ContainerFile, Run, item_bytes, require_space

SHARD_BYTES = 4_000_000_000  # the most work that a kill can undo
_DEFAULT_BITS = 8
_COMPARING_SHARE = 0.3  # of the progress, if there are copies to compare
_LATTICE_BLOCK = 256
_CONFIG = "config.json"
_LOCK = ".colibri.lock"
_HARMLESS_FILES = (_LOCK, f"*{_CONFIG}{PARTIAL_SUFFIX}", ".DS_Store", "lost+found")
_COPIED_FILES = (*CHECKED_FILES, "LICENSE")


class Conversion:
    """Making one checks the source and lays out the shards; only `write` touches the disk.

    Attributes:
        bits: At which the container holds what the source stores as floats.
        size: The bytes of all shards.
    """

    def __init__(self, model: Path, settings: Settings, expert_format: int | None = None) -> None:
        refuse_converting_gguf(model, model)
        require_whole(model)
        config = Config.read(model)
        family_of(config)
        config_stamp = file_stamp(config.path)
        # Taken now, so that they belong to the weights even if the source is replaced meanwhile.
        self._config = read_json(config.path)
        self._small_files = {
            name: read_file(model / name, MOST_TABLE_BYTES)
            for name in _COPIED_FILES
            if is_present(model / name)
        }
        self._model = model
        self._dirs = settings.shard_folders
        self._threads = settings.threads or default_threads()
        self.bits = converted_bits(config, settings.bits) or settings.bits or _DEFAULT_BITS
        checkpoint = Checkpoint(model, self._dirs)
        self._copies = CopyComparison(checkpoint.files, [model, *self._dirs], settings.cache_dir)
        source = FolderSource(config, checkpoint)
        architecture = build(source)
        manifest = architecture.manifest
        tensors, matrices = trunk_contents(manifest, source, self.bits)
        experts = list(all_experts(manifest.experts, source, self.bits))
        if expert_format is not None:
            experts = [[_as_lattice(matrix) for matrix in expert] for expert in experts]
        runs: list[Run] = [
            *([tensor] for tensor in tensors),
            *([one] for one in matrices),
            *experts,
        ]
        if head := stored_head(architecture, source):
            own_tensors, own_matrices = trunk_contents(head.manifest, source, self.bits)
            runs += [*([one] for one in own_tensors), *([one] for one in own_matrices)]
            runs += all_experts(head.manifest.experts, source, self.bits)
        is_lattice = any(expert[0].layout.format == Format.LATTICE for expert in experts)
        self._record: dict[str, Any] = {
            "version": container.VERSION,
            "bits": self.bits,
            "expert_format": int(Format.LATTICE) if is_lattice else None,
            "quantizer": QUANTIZER_VERSION,
            "source": fingerprint(chain.from_iterable(runs), config_stamp),
        }
        self._shards = _into_shards(runs, digest(self._record))
        self.size = sum(shard.size for shard in self._shards.values())

    def write(self, out: Path, progress: Progress) -> None:
        """Write into `out` whatever it still lacks."""
        try:
            self._check_target(out)
            require_space(out, self._space_needed(out))
            if self._copies.is_pending:
                comparing, rest = split_progress(progress, _COMPARING_SHARE)
                self._copies.run(comparing)
                progress = rest or progress
            out.mkdir(parents=True, exist_ok=True)
            with FileLock(out / _LOCK, timeout=0):
                self._check_target(out)  # another conversion may have come first
                for leftover in out.rglob(f"*{PARTIAL_SUFFIX}"):  # of one that was killed
                    leftover.unlink()
                missing = self._missing(out) | self._damaged(out)
                self._write_config(out, unfinished=self._command(out))
                self._write_shards(out, missing, progress)
                self._copy_small_files(out)
                self._write_config(out)
                (out / _LOCK).unlink()
        except Timeout:
            raise InputError(f"another conversion is writing to {out}") from None
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror or error}") from None

    def _check_target(self, out: Path) -> None:
        for folder in (self._model, *self._dirs):
            if Path(os.path.realpath(out)).is_relative_to(folder.resolve()):
                raise InputError(f"{out} is in the model's folder {folder}: choose another")
        if not out.exists() or all(any(map(path.match, _HARMLESS_FILES)) for path in out.iterdir()):
            return
        begun = _record_in(out)
        if not begun:
            raise InputError(f"{out} holds other files: choose a new or empty folder")
        for key, value in self._record.items():
            if begun.get(key) != value:
                difference = f"with {key} {begun.get(key) or 'unset'}, not {value or 'unset'}"
                if key == "source":
                    difference = "from another model, or from files that have changed since"
                raise InputError(f"{out} was converted {difference}: remove it, or choose another")

    def _missing(self, out: Path) -> dict[str, ContainerFile]:
        return {name: shard for name, shard in self._shards.items() if not shard.is_at(out / name)}

    def _space_needed(self, out: Path) -> int:
        missing = self._missing(out)
        # A kill may have left a shard's worth, which is removed first.
        reused = sum(path.stat().st_blocks * 512 for path in out.glob(f"*{PARTIAL_SUFFIX}"))
        # A shard that is there in another form is freed as soon as its successor is whole.
        outdated = sorted((out / name).stat().st_size for name in missing if (out / name).exists())
        return sum(shard.size for shard in missing.values()) - reused - sum(outdated[:-1])

    def _damaged(self, out: Path) -> dict[str, ContainerFile]:
        """Converting into a finished container is how it is mended. A resumption reads nothing."""
        if "unfinished" in _record_in(out):
            return {}
        damaged = {}
        for name, shard in self._shards.items():
            try:
                file = File(out / name)
                read_tensors(file)
                verify_blocks(file)
            except CheckpointError:
                damaged[name] = shard
        return damaged

    def _write_shards(
        self, out: Path, missing: Mapping[str, ContainerFile], progress: Progress
    ) -> None:
        before = self.size - sum(shard.size for shard in missing.values())

        def report(done: int) -> None:
            progress((before + done) / self.size)

        for name, shard in missing.items():
            shard.write(out / name, self._threads, report)
            before += shard.size

    def _copy_small_files(self, out: Path) -> None:
        for name, content in self._small_files.items():
            (out / name).parent.mkdir(exist_ok=True)
            with replacing(out / name) as file:
                file.write(content)

    def _write_config(self, out: Path, **state: str) -> None:
        sums = {name: shard.seed for name, shard in self._shards.items()}
        small = self._small_files
        sums |= {name: crc32c(small[name]) for name in CHECKED_FILES if name in small}
        config = with_sums(self._config | {container.CONFIG_KEY: self._record | state}, sums)
        with replacing(out / _CONFIG) as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")

    def _command(self, out: Path) -> str:
        words = ["colibri", "convert", self._model.absolute(), out.absolute(), "--bits", self.bits]
        if self._record["expert_format"]:
            words += ["--expert-format", self._record["expert_format"]]
        for folder in self._dirs:
            words += ["--dir", folder.absolute()]
        return shlex.join(map(str, words))


def _record_in(out: Path) -> dict[str, Any]:
    """Empty unless a conversion into the folder has begun."""
    config = read_json(out / _CONFIG) if (out / _CONFIG).exists() else {}
    record = config.get(container.CONFIG_KEY)
    return record if isinstance(record, dict) else {}


def _as_lattice(matrix: HeldMatrix) -> HeldMatrix:
    stored = matrix.source
    assert isinstance(stored, StoredMatrix)  # no expert is derived
    refusal = f"{stored.codes.path}: {stored.name} cannot take --expert-format 6"
    if stored.layout.format not in (*FLOAT_FORMATS.values(), Format.LATTICE):
        raise InputError(
            f"{refusal}: it is {stored.layout.format.name}, and only floats are ever quantized"
        )
    rows, cols = stored.layout.rows, stored.layout.cols
    if cols % _LATTICE_BLOCK:
        raise InputError(f"{refusal}: its {cols} columns are no multiple of {_LATTICE_BLOCK}")
    return matrix._replace(layout=MatrixLayout.packed(Format.LATTICE, rows, cols))


def _into_shards(runs: Sequence[Run], origin: str) -> dict[str, ContainerFile]:
    groups: list[list[Run]] = [[]]
    filled = 0
    for run in runs:
        size = sum(map(item_bytes, run))
        if filled and filled + size > SHARD_BYTES:
            groups.append([])
            filled = 0
        groups[-1].append(run)
        filled += size
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": ContainerFile(
            group, f"{origin}-{number}"
        )
        for number, group in enumerate(groups, 1)
    }
