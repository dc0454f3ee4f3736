"""Turn a model into a standalone container, shard by shard, so that it can be resumed."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from colibri_py._native import Format, MatrixLayout
from colibri_py.checkpoint import container
from colibri_py.checkpoint.config import Config
from colibri_py.checkpoint.files import MOST_TABLE_BYTES, read_file, read_json
from colibri_py.checkpoint.loading import Progress
from colibri_py.checkpoint.matrices import FLOAT_FORMATS, StoredMatrix
from colibri_py.checkpoint.shards import Checkpoint
from colibri_py.checkpoint.store import converted_bits
from colibri_py.errors import InputError
from colibri_py.models.families import family_of
from colibri_py.runtime.machine import default_threads
from colibri_py.settings import Settings
from colibri_py.storage.inventory import HeldMatrix, Inventory
from colibri_py.storage.pieces import QUANTIZER_VERSION
from colibri_py.storage.writer import (
    PARTIAL_SUFFIX,
    ContainerFile,
    Run,
    item_bytes,
    replacing,
    require_space,
)

SHARD_BYTES = 4_000_000_000  # the most work that a kill can undo
_DEFAULT_BITS = 8
_LATTICE_BLOCK = 256
_CONFIG = "config.json"
_LOCK = ".colibri.lock"
_HARMLESS_FILES = {_LOCK, _CONFIG + PARTIAL_SUFFIX, ".DS_Store", "lost+found"}
_COPIED_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tiktoken.model",
    "chat_template.jinja",
    "chat_template.json",
    "LICENSE",
)


class Conversion:
    """Making one checks the source and lays out the shards; only `write` touches the disk.

    Attributes:
        bits: At which the container holds what the source stores as floats.
        size: The bytes of all shards.
    """

    def __init__(self, model: Path, settings: Settings, expert_format: int | None = None) -> None:
        config = Config.read(model)
        family_of(config)
        self._model = model
        self._dirs = settings.shard_folders
        self._threads = settings.threads or default_threads()
        self.bits = converted_bits(config, settings.bits) or settings.bits or _DEFAULT_BITS
        inventory = Inventory(config, Checkpoint(model, self._dirs), self.bits)
        experts = list(inventory.routed_experts())
        if expert_format is not None:
            experts = [[_as_lattice(matrix) for matrix in expert] for expert in experts]
        matrices = [[matrix] for matrix in inventory.matrices.values()] + experts
        tensors = [[tensor._replace(name=name)] for name, tensor in inventory.tensors.items()]
        self._shards = _into_shards([*tensors, *matrices])
        self.size = sum(shard.size for shard in self._shards.values())
        is_lattice = any(expert[0].layout.format == Format.LATTICE for expert in experts)
        self._record: dict[str, Any] = {
            "version": container.VERSION,
            "bits": self.bits,
            "expert_format": int(Format.LATTICE) if is_lattice else None,
            "quantizer": QUANTIZER_VERSION,
            "source": inventory.fingerprint(matrices),
        }

    def write(self, out: Path, progress: Progress) -> None:
        """Write into `out` whatever it still lacks."""
        try:
            self._check_target(out)
            # A kill may have left a shard's worth, which is written over.
            reused = sum(path.stat().st_blocks * 512 for path in out.glob(f"*{PARTIAL_SUFFIX}"))
            require_space(out, sum(shard.size for shard in self._missing(out).values()) - reused)
            out.mkdir(parents=True, exist_ok=True)
            with FileLock(out / _LOCK, timeout=0):
                self._check_target(out)  # another conversion may have come first
                self._write_config(out, unfinished=self._command(out))
                self._write_shards(out, progress)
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
        if not out.exists() or all(path.name in _HARMLESS_FILES for path in out.iterdir()):
            return
        config = read_json(out / _CONFIG) if (out / _CONFIG).exists() else {}
        begun = config.get(container.CONFIG_KEY)
        if not isinstance(begun, dict):
            raise InputError(f"{out} holds other files: choose a new or empty folder")
        for key, value in self._record.items():
            if begun.get(key) != value:
                difference = f"with {key} {begun.get(key) or 'unset'}, not {value or 'unset'}"
                if key == "source":
                    difference = "from another model, or from files that have changed since"
                raise InputError(f"{out} was converted {difference}: remove it, or choose another")

    def _missing(self, out: Path) -> dict[str, ContainerFile]:
        return {name: shard for name, shard in self._shards.items() if not shard.is_at(out / name)}

    def _write_shards(self, out: Path, progress: Progress) -> None:
        missing = self._missing(out)
        before = self.size - sum(shard.size for shard in missing.values())

        def report(done: int) -> None:
            progress((before + done) / self.size)

        for name, shard in missing.items():
            shard.write(out / name, self._threads, report)
            before += shard.size

    def _copy_small_files(self, out: Path) -> None:
        for source in (self._model / name for name in _COPIED_FILES):
            if source.is_file():
                content = read_file(source, MOST_TABLE_BYTES)
                with replacing(out / source.name) as file:
                    file.write(content)

    def _write_config(self, out: Path, **state: str) -> None:
        config = read_json(self._model / _CONFIG) | {container.CONFIG_KEY: self._record | state}
        with replacing(out / _CONFIG) as file:
            file.write(json.dumps(config, indent=2).encode() + b"\n")

    def _command(self, out: Path) -> str:
        words = ["colibri", "convert", self._model.absolute(), out.absolute(), "--bits", self.bits]
        if self._record["expert_format"]:
            words += ["--expert-format", self._record["expert_format"]]
        for folder in self._dirs:
            words += ["--dir", folder.absolute()]
        return shlex.join(map(str, words))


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


def _into_shards(runs: Sequence[Run]) -> dict[str, ContainerFile]:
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
        f"model-{number:05}-of-{len(groups):05}.safetensors": ContainerFile(group)
        for number, group in enumerate(groups, 1)
    }
