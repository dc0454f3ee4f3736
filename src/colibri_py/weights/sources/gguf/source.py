"""A GGUF model as a source."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from typing import Self

from colibri_py._native import Reader
from colibri_py.errors import CheckpointError
from colibri_py.weights.config import Config
from colibri_py.weights.experts import StoredExperts
from colibri_py.weights.manifest import Array, Entry, ExpertsEntry, Manifest
from colibri_py.weights.matrices import Part, StoredMatrix
from colibri_py.weights.problems import tensor_problems
from colibri_py.weights.source import LazyFloats
from colibri_py.weights.sources.drives import open_reader
from colibri_py.weights.sources.gguf.families import translate
from colibri_py.weights.sources.gguf.tensors import GgufTensors
from colibri_py.weights.sources.lookup import as_declared
from colibri_py.weights.sources.safetensors import StoredTensor


class GgufSource:
    """The `FileSource` of a GGUF file, or of the split set that it is the first part of.

    Args:
        dirs: More folders, which hold other parts or copies of parts.
    """

    can_stream = True
    can_stream_trunk = True
    head_files = ()

    def __init__(self, path: Path, dirs: Sequence[Path] = ()) -> None:
        self._tensors = tensors = GgufTensors(path, dirs)
        tensors.require_whole()
        self._translation = translate(tensors)
        tensors.shape("token_embd.weight")  # Without it, the head would be taken for the embedding.
        self._prepared: Mapping[str, StoredTensor] = {}
        self.name = str(path)
        self.path = path
        self.files = tensors.files
        self.config = Config(path, [self._translation.config()], tensors.quantized_types())

    def with_prepared(self, prepared: Mapping[str, StoredTensor]) -> Self:
        source = copy(self)
        source._prepared = prepared
        return source

    def has(self, name: str) -> bool:
        return name in self._prepared or self._translation.has(name)

    def rows_of(self, name: str) -> int | None:
        return self._translation.rows_of(name)

    def find(self, part: Part, entry: Entry) -> StoredMatrix:
        if tensor := self._prepared.get(part.own_tensor):
            return as_declared(tensor, Part(part.name, part.rows, part.cols))
        if isinstance(entry, ExpertsEntry):
            return self._translation.expert_matrix(entry, part)
        return self._translation.matrix(part)

    def floats(self, array: Array) -> LazyFloats:
        return self._translation.floats(array)

    def experts(self, entry: ExpertsEntry, bits: int) -> StoredExperts:
        return StoredExperts(partial(self.find, entry=entry), entry.count, entry.parts, bits)

    def open_reader(self) -> Reader:
        return open_reader(self.files)

    def refuse_unread(self, manifest: Manifest) -> None:
        """To go on without a tensor such as a bias would give wrong results in silence."""
        if tensor_problems(manifest, self, most_experts=1):
            return  # Those say more, and whoever reads the model will meet them.
        tensors, is_spare = self._tensors, self._translation.is_spare
        unread = [name for name in tensors if name not in tensors.asked and not is_spare(name)]
        if unread:
            more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
            raise CheckpointError(
                f"{self.path} has tensor {unread[0]}{more}, which colibri's "
                f"{self.config.model_type} does not use, so its results would be wrong"
            )
