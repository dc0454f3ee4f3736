"""From a model's path to its source, whichever way it is stored."""

from collections.abc import Sequence
from pathlib import Path

from colibri_py.weights.config import Config, names_gguf
from colibri_py.weights.source import FileSource
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.gguf.parts import part_copies
from colibri_py.weights.sources.gguf.source import GgufSource
from colibri_py.weights.sources.shards import Checkpoint, shard_copies


def open_source(model: Path, dirs: Sequence[Path] = ()) -> FileSource:
    """Reads every header, and names all missing or damaged files in one error."""
    if names_gguf(model):
        return GgufSource(model, dirs)
    return FolderSource(Config.read(model), Checkpoint(model, dirs))


def weight_files(model: Path, dirs: Sequence[Path] = ()) -> list[tuple[Path, ...]]:
    """The copies of each shard or part. A missing one has the path at which it should be."""
    return part_copies(model, dirs) if names_gguf(model) else shard_copies(model, dirs)
