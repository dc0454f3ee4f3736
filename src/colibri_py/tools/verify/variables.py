"""What upstream's validation variables make `colibri run` do."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from colibri_py.errors import InputError
from colibri_py.hub.locate import preview
from colibri_py.models.families import family_of
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.runtime.tensor import Floats, Tensor
from colibri_py.tools.verify.dumps import KdaDump, LayerDump
from colibri_py.weights.config import Config

DUMPED_CHUNK = 32  # upstream's, whose dump of KDA has an entry for each chunk
_FILE_FLOAT = np.dtype("<f4")


class EmbeddingFile:
    """Raw float32 [positions, hidden], whose rows replace the embeddings."""

    def __init__(self, path: Path, hidden: int) -> None:
        self._path = path
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"K3_X0: {path} cannot be read: {error.strerror}") from None
        if not content or len(content) % (hidden * _FILE_FLOAT.itemsize):
            raise InputError(
                f"K3_X0: {path} has {len(content)} bytes, which are not rows of {hidden} float32"
            )
        self._rows = np.frombuffer(content, _FILE_FLOAT).reshape(-1, hidden)
        if not np.isfinite(self._rows).all():
            raise InputError(f"K3_X0: {path} has values that are not finite")

    def rows(self, position: int, count: int) -> Floats:
        if position + count > len(self._rows):
            raise InputError(
                f"K3_X0: {self._path} has {len(self._rows)} rows, "
                f"but the run needs one for position {position + count - 1}"
            )
        return self._rows[position : position + count]


class Validation(Hook):
    """Feeds a run from a file of embeddings, and shows it to the dumps."""

    def __init__(self, dumps: list[LayerDump | KdaDump], embeddings: EmbeddingFile | None) -> None:
        self.dumps = dumps
        self._embeddings = embeddings

    def operation(self, g: Graph, name: str, arguments: Sequence[Any]) -> None:
        for dump in self.dumps:
            if isinstance(dump, KdaDump) and name == "kda_step":
                dump.before_step(g, arguments)
        super().operation(g, name, arguments)

    def tensor(self, g: Graph, name: str, tensor: Tensor) -> Tensor:
        if name == "embedding" and (file := self._embeddings):
            backend, position = g.backend, g.first_position()
            g.pause(lambda x: backend.write(x, file.rows(position(), x.rows)), tensor)
        for dump in self.dumps:
            dump.tensor(g, name, tensor)
        return tensor


@contextmanager
def validation_hook(source: str, variables: dict[str, str]) -> Iterator[Validation | None]:
    """None if no variable asks for one. All is checked first, as the weights can take minutes."""
    dumps, embeddings = _dumps(variables), _embeddings(source, variables)
    yield Validation(dumps, embeddings) if dumps or embeddings else None
    for dump in dumps:
        dump.finish()


def _dumps(variables: dict[str, str]) -> list[LayerDump | KdaDump]:
    dumps: list[LayerDump | KdaDump] = []
    if "K3_VALIDATE_LAYER" in variables:
        default_path = Path(tempfile.gettempdir(), "k3_val")
        variables = {"K3_VALIDATE_TOKEN": "0", "K3_VALIDATE_OUT": str(default_path)} | variables
        layer = _integer(variables, "K3_VALIDATE_LAYER")
        position = _integer(variables, "K3_VALIDATE_TOKEN")
        if position < 0:
            raise InputError(f"K3_VALIDATE_TOKEN must be at least 0, got {position}")
        dumps.append(LayerDump(layer, position, _output(variables, "K3_VALIDATE_OUT")))
    if "K3_DEBUG_OUT" in variables:
        dumps.append(KdaDump(_output(variables, "K3_DEBUG_OUT")))
    return dumps


def _embeddings(source: str, variables: dict[str, str]) -> EmbeddingFile | None:
    if "K3_X0" not in variables:
        return None
    if variables["K3_X0"] == "0":
        raise InputError(
            "K3_X0 names a file of embeddings, and has no mode 0: "
            "to compare a GPU with the CPU, run `colibri verify`"
        )
    with preview(source) as model:
        config = Config.read(model.path)
    hidden = family_of(config).schema.of(config).hidden_size
    return EmbeddingFile(Path(variables["K3_X0"]), hidden)


def _integer(variables: dict[str, str], name: str) -> int:
    try:
        return int(variables[name])
    except ValueError:
        raise InputError(f"{name} must be an integer, got {variables[name]!r}") from None


def _output(variables: dict[str, str], name: str) -> Path:
    path = Path(variables[name])
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"{name}: {path} cannot be written")
    return path
