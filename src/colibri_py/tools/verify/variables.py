"""What upstream's validation variables make `colibri run` do."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from colibri_py.engine.engine import Inputs
from colibri_py.engine.forward import Floats, Trace
from colibri_py.errors import InputError
from colibri_py.hub.locate import locate_config
from colibri_py.tools.verify.dumps import KdaDump, LayerDump
from colibri_py.weights.config import Config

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


@contextmanager
def validation_hooks(source: str, variables: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Arguments for `load`. All is checked first, since the weights can take minutes."""
    dumps = _dumps(variables)

    def observe(first: int, trace: Trace) -> None:
        for dump in dumps:
            dump.observe(first, trace)

    yield {"_observer": observe if dumps else None, "_inputs": _inputs(source, variables)}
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


def _inputs(source: str, variables: dict[str, str]) -> Inputs | None:
    if "K3_X0" not in variables:
        return None
    if variables["K3_X0"] == "0":
        raise InputError(
            "K3_X0 names a file of embeddings, and has no mode 0: "
            "to compare a GPU with the CPU, run `colibri verify`"
        )
    hidden = Config.read(locate_config(source)).size("hidden_size")
    return EmbeddingFile(Path(variables["K3_X0"]), hidden).rows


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
