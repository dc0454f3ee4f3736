"""The tensors of a model's folder, found by name across its safetensors files."""

import math
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import File, WriteWatch
from colibri_py.errors import CheckpointError
from colibri_py.files import MOST_TABLE_BYTES, is_present, read_file, read_json_table
from colibri_py.weights.sources.container_sums import folder_problems, listed_shards
from colibri_py.weights.sources.copies import check_copy, find_copies
from colibri_py.weights.sources.open_files import FLOAT_STORAGE, make_room_for, read_floats
from colibri_py.weights.sources.safetensors import StoredTensor, read_tensors
from colibri_py.weights.sources.upstream import Numbered, Stamps
from colibri_py.weights.sources.wide_scales import WideScales

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
BLOCKS_SUFFIX = "_blocks"  # of gpt-oss's stacked experts, where they are MXFP4

_MOST_SHARDS = 10_000
_TEXT_PREFIX = "language_model."
_TEXT_MODEL = re.compile(r"^model\.(language_model|llm)\.")
# Towers for images and sound, and prediction heads: a model runs without them.
_UNUSED_PARTS = (
    *("vision_tower", "visual", "mm_projector", "embed_vision"),
    *("audio_tower", "audio", "embed_audio", "mtp"),
)
_UNUSED_TENSORS = tuple(f"{top}{part}." for top in ("", "model.") for part in _UNUSED_PARTS)
_VISION_SHARDS = 2  # Kimi K3 ends with a shard for each of the first two
_STACKED_EXPERTS = (
    *(f"experts.{role}_proj" for role in ("gate_up", "gate", "up", "down")),
    *("w13_weight", "w2_weight"),
)
# macOS leaves a hidden "._" twin beside each file on a drive of another file system.
_SHARD_PATTERN = "[!.]*.safetensors"
_NUMBERED_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d+)-of-(?P<total>\d{1,6})\.safetensors")
_UPSTREAM_SHARD = re.compile(r"(out|out-idx|model)-\d+\.safetensors")
_HEAD_PREFIX = "mtp."
_HEAD_SIGN = b'"mtp.fc.weight"'  # in an index: other families' heads have the prefix too
_UPSTREAM_HEAD = "out-mtp-"
# A prediction head; a LoRA; Mistral's own layout.
_UNUSED_PREFIXES = (_UPSTREAM_HEAD, "adapter_model", "consolidated")


def text_name(stored: str) -> str:
    """A tensor's name as in a model of text alone. That of a matrix always ends in ".weight"."""
    name = _TEXT_MODEL.sub("model.", stored.removeprefix(_TEXT_PREFIX))
    stack = name.removesuffix(BLOCKS_SUFFIX)
    return f"{stack}.weight" if stack.endswith(_STACKED_EXPERTS) else name


class Checkpoint:
    """A folder's text-model tensors, each under its `text_name`.

    Construction reads every header, and names all missing or damaged shards in one error.
    The files stay open until nothing refers to them, to their tensors or to this.

    Args:
        dirs: More folders, which hold other shards or copies of shards.

    Attributes:
        copies: Each shard's paths. The first is the one that its tensors name.
        files: The same, opened.
        head_files: Sound shards that hold only a prediction head. They are no part of `files`.
    """

    def __init__(self, folder: Path, dirs: Sequence[Path] = ()) -> None:
        self.folder = folder
        self._table = _TensorTable()
        self._stamps: Stamps = {}
        self.wide_scales = WideScales()
        self._multimodal = False
        self.copies = shard_copies(folder, dirs)
        if not self.copies:
            raise CheckpointError(
                f"{folder} holds no model weights: it has no {SINGLE_FILE}, and no other shards"
            )

        make_room_for(sum(map(len, self.copies)), str(folder))
        self.files: list[tuple[File, ...]] = []
        self._is_indexed = _is_indexed(folder)
        watch = WriteWatch()
        problems = []
        for paths in self.copies:
            try:
                file, *others = files = tuple(File(path, watch) for path in paths)
                self._add_shard(file)
                for other in others:
                    check_copy(file, other)
                self.files.append(files)
            except CheckpointError as error:
                problems.append(str(error))
        problems += folder_problems(folder, (file for file, *_ in self.files))
        if not self._is_indexed:
            spare = _VISION_SHARDS if self._multimodal else 0
            problems += [f"{path} is missing" for path in self._gaps(spare)]
        vars(self).pop("_weight_map", None)
        if len(problems) > 1:
            problems.insert(0, f"{len(problems)} shards of {folder} cannot be used:")
        if problems:
            raise CheckpointError("\n  ".join(problems))
        self.head_files: list[File] = []
        self._add_head_shards(dirs, watch)

    def __contains__(self, name: str) -> bool:
        return self._table.find(name) is not None

    def tensor(self, name: str, shape: Sequence[int] | None = None) -> StoredTensor:
        """Where a tensor lies. It must exist, and have `shape` if that is given, perhaps flat."""
        tensor = self._table.find(name)
        if tensor is None:
            raise self._missing(name)
        if shape is not None and tensor.shape not in (tuple(shape), (math.prod(shape),)):
            raise CheckpointError(
                f"{tensor.path}: tensor {name} has shape {list(tensor.shape)}, "
                f"but the model's configuration needs {list(shape)}"
            )
        return tensor

    def stamp(self, name: str) -> Numbered | None:
        """The format that one of upstream's containers states for a tensor."""
        return self._stamps.get(name)

    def floats(self, name: str, shape: Sequence[int] | None = None) -> NDArray[np.float32]:
        """The values of a BF16, F16 or F32 tensor, in a new array."""
        tensor = self.tensor(name, shape)
        require_floats(tensor)
        values = read_floats(tensor.file, tensor.offset, tensor.nbytes, tensor.dtype)
        return values.reshape(tensor.shape if shape is None else shape)

    def _add_shard(self, file: File) -> None:
        choose = self._file_for_repeated
        for name, tensor in read_tensors(file, self._stamps).items():
            if name.startswith(_HEAD_PREFIX):
                self._add_if_new(name, tensor)
            elif not name.startswith(_UNUSED_TENSORS):
                self._multimodal |= name.startswith(_TEXT_PREFIX)
                self._table.add(text_name(name), tensor, choose)
                self.wide_scales.note(tensor)

    def _add_head_shards(self, dirs: Sequence[Path], watch: WriteWatch) -> None:
        needed = {path.name for path, *_ in self.copies}
        found = (path for each in [*dirs, self.folder] for path in each.glob(_SHARD_PATTERN))
        spare = {path.name: path for path in found if path.name not in needed}
        for shard in head_shards(self.folder, spare):
            with suppress(CheckpointError):
                file = File(spare[shard], watch)
                for name, tensor in read_tensors(file, self._stamps).items():
                    if name.startswith(_HEAD_PREFIX) or not name.startswith(_UNUSED_TENSORS):
                        self._add_if_new(name, tensor)
                self.head_files.append(file)

    def _add_if_new(self, name: str, tensor: StoredTensor) -> None:
        self._table.add(text_name(name), tensor, lambda _, earlier: earlier)
        self.wide_scales.note(tensor)

    def _file_for_repeated(self, tensor: StoredTensor, earlier: File) -> File:
        listed = self._weight_map.get(tensor.name) if self._is_indexed else None
        if listed is None or earlier is tensor.file:
            name = text_name(tensor.name)
            raise CheckpointError(f"{tensor.path} repeats tensor {name} of {earlier.path.name}")
        return tensor.file if listed == tensor.path.name else earlier

    def _missing(self, name: str) -> CheckpointError:
        if not self._is_indexed:
            where = self.copies[0][0] if len(self.copies) == 1 else self.folder
            absent = "".join(f"; {path.name} is missing" for path in self._gaps(0))
            return CheckpointError(f"{where} has no tensor {name}{absent}")
        listed = (
            file for stored, file in self._weight_map.items() if name in (stored, text_name(stored))
        )
        file = next(listed, INDEX_FILE)
        found = (path for path, *_ in self.copies if path.name == file)
        return CheckpointError(f"{next(found, self.folder / file)} has no tensor {name}")

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """Read again, as it is too large to keep unless a tensor is missing or repeated."""
        return _read_index(self.folder)

    def _gaps(self, spare: int) -> list[Path]:
        names = {path.name for path, *_ in self.copies}
        return [self.folder / name for name in _series(names, spare) if name not in names]


def shard_copies(folder: Path, dirs: Sequence[Path] = ()) -> list[tuple[Path, ...]]:
    """Each shard's paths in `folder` and `dirs`. A missing one has its path in `folder`."""
    files = shard_files(folder)
    if dirs and not _is_indexed(folder) and not listed_shards(folder):
        own = {path.name for path in files}
        elsewhere = {path.name for other in dirs for path in other.glob(_SHARD_PATTERN)}
        # The folder's own shards tell this model's from another's.
        if any(map(_UPSTREAM_SHARD.fullmatch, own)):
            elsewhere = set(filter(_UPSTREAM_SHARD.fullmatch, elsewhere))
        elif own:
            elsewhere.intersection_update(_series(own, spare=0))
        files = [folder / name for name in needed_shards(own | elsewhere)]
    return find_copies(files, dirs)


def shard_files(folder: Path) -> list[Path]:
    """The text model's files: those that an index or a container lists, or else those there."""
    if not _is_indexed(folder):
        present = (path.name for path in folder.glob(_SHARD_PATTERN))
        return [folder / name for name in listed_shards(folder) or needed_shards(present)]
    weight_map = _read_index(folder)
    files = {file for name, file in weight_map.items() if not name.startswith(_UNUSED_TENSORS)}
    if len(files) > _MOST_SHARDS:
        raise CheckpointError(f"{folder / INDEX_FILE} lists more than {_MOST_SHARDS:,} shards")
    for file in files:
        if "/" in file or not file.isprintable() or not file.endswith(".safetensors"):
            raise CheckpointError(
                f"{folder / INDEX_FILE} lists {file!r}, which is not a safetensors file beside it"
            )
    # `folder / file` would keep the index's own strings, each pinning a megabyte of freed heap.
    return [Path(f"{folder}/{file}") for file in sorted(files)]


def head_shards(folder: Path, spare: Collection[str]) -> list[str]:
    """Those that hold a prediction head, among files that the model itself does not need."""
    if not _is_indexed(folder):
        return sorted(name for name in spare if name.startswith(_UPSTREAM_HEAD))
    # Parsing Kimi K3's index once more would take a second.
    if not spare or _HEAD_SIGN not in read_file(folder / INDEX_FILE, MOST_TABLE_BYTES):
        return []
    listed = _read_index(folder).items()
    return sorted({file for name, file in listed if name.startswith(_HEAD_PREFIX)} & {*spare})


def needed_shards(names: Iterable[str]) -> list[str]:
    """Those of a folder's files that are the model's weights, where no index says.

    Beside weights under the names that transformers writes, any other file is a stray.
    """
    shards = sorted(filter(is_needed_shard, names))
    if SINGLE_FILE in shards:
        return [SINGLE_FILE]
    matches = filter(None, map(_NUMBERED_SHARD.fullmatch, shards))
    series = [match.string for match in matches if match["stem"] == "model"]
    return sorted([*series, *filter(_UPSTREAM_SHARD.fullmatch, shards)]) if series else shards


def is_needed_shard(name: str) -> bool:
    """Whether a file may hold weights of the model, as far as its own name says."""
    return name.endswith(".safetensors") and not name.startswith(_UNUSED_PREFIXES)


def require_floats(tensor: StoredTensor) -> None:
    if tensor.dtype not in FLOAT_STORAGE:
        raise CheckpointError(
            f"{tensor.path}: tensor {tensor.name} is {tensor.dtype}, but must be BF16, F16 or F32"
        )


def _is_indexed(folder: Path) -> bool:
    """transformers prefers a single file: an index beside one is left over from other weights."""
    return is_present(folder / INDEX_FILE) and not (folder / SINGLE_FILE).is_file()


def _read_index(folder: Path) -> dict[str, str]:
    path = folder / INDEX_FILE
    weight_map = read_json_table(path).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise CheckpointError(f"{path} has no weight_map from tensor names to files")
    return weight_map


def _series(names: Iterable[str], spare: int) -> list[str]:
    """All the "model-N-of-M.safetensors" that these imply, not counting the last `spare`."""
    matches = filter(None, map(_NUMBERED_SHARD.fullmatch, names))
    series = {(match["stem"], len(match["number"]), match["total"]) for match in matches}
    if sum(int(total) for _, _, total in series) > _MOST_SHARDS:
        stem, _, total = max(series, key=lambda entry: int(entry[2]))
        raise CheckpointError(
            f"the names {stem}-*-of-{total}.safetensors imply more than {_MOST_SHARDS:,} shards"
        )
    return [
        f"{stem}-{number:0{digits}}-of-{total}.safetensors"
        for stem, digits, total in sorted(series)
        for number in range(1, int(total) - spare + 1)
    ]


_Layout = tuple[File, int, str, tuple[int, ...], int]  # a StoredTensor without name and offset


class _TensorTable:
    """A map from names to tensors that stays small at Kimi K3's half a million entries.

    Layers repeat each other's names and experts each other's layouts, so each is held once.
    """

    def __init__(self) -> None:
        self._rows: defaultdict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
        self._offsets = array("q")
        self._layouts: list[_Layout] = []
        self._distinct_layouts: dict[_Layout, _Layout] = {}

    def add(
        self, name: str, tensor: StoredTensor, choose: Callable[[StoredTensor, File], File]
    ) -> None:
        """If an earlier file has the name too, `choose` says which of the two counts."""
        layer, rest = _split(name)
        rows = self._rows[layer]
        if rest in rows:
            earlier = self._layouts[rows[rest]][0]
            if choose(tensor, earlier) is earlier:
                return
        rows[sys.intern(rest)] = len(self._offsets)
        layout = (tensor.file, tensor.nbytes, tensor.dtype, tensor.shape, tensor.group)
        self._offsets.append(tensor.offset)
        self._layouts.append(self._distinct_layouts.setdefault(layout, layout))

    def find(self, name: str) -> StoredTensor | None:
        layer, rest = _split(name)
        row = self._rows.get(layer, {}).get(rest)
        if row is None:
            return None
        file, nbytes, dtype, shape, group = self._layouts[row]
        return StoredTensor(name, file, self._offsets[row], nbytes, dtype, shape, group)


def _split(name: str) -> tuple[tuple[str, ...], str]:
    """Cut a name such as "model.layers.7.mlp.weight" after the layer's number."""
    parts = name.split(".", 3)
    rest = parts.pop()
    return tuple(parts), rest
