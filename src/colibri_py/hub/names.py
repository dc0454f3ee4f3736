"""What a user calls a model: a path on this machine, or a repository on Hugging Face."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, is_present, read_file
from colibri_py.hub.quantizations import choose, parts_of, sizes_in, stem_of
from colibri_py.weights.sources.gguf.header import is_gguf, read_header

_HUB_NAME = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>.+))?",
    re.ASCII,
)
_OLLAMA_BLOB = re.compile(r"sha256[-:][0-9a-f]{64}")


class HubName(NamedTuple):
    hub_id: str
    quantization: str | None

    def __str__(self) -> str:
        return f"{self.hub_id}:{self.quantization}" if self.quantization else self.hub_id


def hub_name(name: str) -> HubName | None:
    """None if `name` is a path. What exists here wins, and so does a GGUF file that does not."""
    match = _HUB_NAME.fullmatch(name)
    if not match or os.path.exists(name) or _folder_and_quantization(name):  # noqa: PTH110
        return None
    if name == match["id"] and name.lower().endswith(".gguf"):
        return None
    return HubName(match["id"], None if match["tag"] == "latest" else match["tag"])  # Ollama's word


def local_model(model: Folder) -> Path:
    """The absolute folder, or GGUF file. Links stay, since a part is found by its name."""
    name = os.fspath(model)
    if not name:
        raise CheckpointError(
            "the model's name is empty: give a folder, a GGUF file or a Hugging Face id"
        )
    try:
        path = Path(name).expanduser().absolute()
        if path.name == "config.json" and path.is_file():
            path = path.parent
        if path.is_dir():
            return _model_within(path, None)
        if is_gguf(path) or (is_present(path) and path.suffix.lower() == ".gguf"):
            return _first_part(path)
        if path.exists():
            raise CheckpointError(
                f"{path} is a file, but not a GGUF file: give the folder that holds config.json"
            )
        if named := _folder_and_quantization(name):
            return _model_within(*named)
    except (OSError, RuntimeError) as error:  # RuntimeError: "~nobody" has no home
        raise CheckpointError(f"{name} cannot be opened: {error}") from None
    if path.suffix.lower() == ".gguf":
        raise CheckpointError(f"{name} is missing")
    raise CheckpointError(f"{name} is neither a folder nor a Hugging Face id (owner/name)")


def own_paths(model: Path) -> list[Path]:
    """Where nothing may be written. A GGUF file owns its parts, but not the folder they lie in."""
    return [model.with_name(part) for part in parts_of(model.name)] if model.is_file() else [model]


def short_name(name: str, model: Path) -> str:
    """For others to see: a Hugging Face id as it is, but of a path only the last name."""
    if hub_name(name):
        return name
    if not model.is_file():
        path = Path(name).expanduser()
        return (path.parent if path.is_file() else path).resolve().name
    title = read_header(model).metadata.get("general.name")
    if _OLLAMA_BLOB.fullmatch(model.name) and isinstance(title, str) and title.isprintable():
        return title or model.name
    return stem_of(model.name)


def _folder_and_quantization(name: str) -> tuple[Path, str] | None:
    folder, _, quantization = name.rpartition(":")
    folder = os.path.expanduser(folder)  # noqa: PTH111 (never raises)
    if quantization and os.path.isdir(folder):  # noqa: PTH112 (never raises)
        return Path(folder).absolute(), quantization
    return None


def _model_within(folder: Path, quantization: str | None) -> Path:
    """Safetensors win over GGUF files, unless a quantization is named."""
    snapshot = _snapshot_within(folder)
    sizes = sizes_in(snapshot) if quantization or not any(snapshot.glob("*.safetensors")) else {}
    if not (sizes or quantization):
        return snapshot
    return _first_part(snapshot / choose(folder, sizes, quantization).files[0])


def _first_part(file: Path) -> Path:
    first = file.with_name(parts_of(file.name)[0])
    if not is_gguf(first):
        read_header(first)  # which says why not
    return first


def _snapshot_within(folder: Path) -> Path:
    """For the cache's "models--owner--name", its current revision; any other folder as it is."""
    snapshots = folder / "snapshots"
    if (folder / "config.json").exists() or not snapshots.is_dir():
        return folder
    revisions = {
        revision.name
        for revision in snapshots.iterdir()
        if (revision / "config.json").exists() or sizes_in(revision)
    }
    if (main := folder / "refs" / "main").exists():
        current = read_file(main).decode(errors="replace").strip()
        revisions = revisions & {current} or revisions
    if len(revisions) > 1:
        raise CheckpointError(f"{snapshots} holds several revisions: give the folder of one")
    return snapshots / revisions.pop() if revisions else folder
