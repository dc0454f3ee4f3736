"""Turn what a user calls a model, a folder or a Hugging Face id, into an absolute folder.

What needs huggingface_hub is imported late, so that a run from a folder does not wait for it.
"""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, expand_folder, read_file
from colibri_py.hub.quantizations import choose, parts_of, sizes_in

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(
    model: Folder,
    dirs: Sequence[Folder] = (),
    *,
    yes: bool = False,
    check: Callable[[Path], None] | None = None,
) -> Path:
    """The folder `model`, or else the cached copy of the Hugging Face model "owner/name".

    Only what the cache and `dirs` lack is downloaded: settings, tokenizer and text weights, never
    code. A large download needs `yes`, or the user's consent on a terminal.

    Args:
        check: Gets the folder with all its small files, and may raise before a shard is fetched.
    """
    if folder := _as_folder(model):
        return folder
    from colibri_py.hub.model import whole_model

    return whole_model(os.fspath(model), [expand_folder(other) for other in dirs], yes, check)


def locate_config(model: Folder) -> Path:
    """As `locate`, but at most the config is downloaded."""
    if folder := _as_folder(model):
        return folder
    from colibri_py.hub.model import config_folder

    return config_folder(os.fspath(model))


def locate_offline(model: Folder) -> Path:
    """As `locate`, but nothing is downloaded, and so the folder may be incomplete."""
    if folder := _as_folder(model):
        return folder
    from colibri_py.hub.cache import Snapshot

    cached = Snapshot.current(os.fspath(model))
    if cached is None or not cached.folder.is_dir():
        raise CheckpointError(f"{model} is neither a folder nor in the Hugging Face cache")
    return cached.folder


def _as_folder(model: Folder) -> Path | None:
    """None for a Hugging Face id."""
    name = os.fspath(model)
    if not name:
        raise CheckpointError("the model's name is empty: give a folder or a Hugging Face id")
    try:
        path = Path(name).expanduser()
        if path.name == "config.json" and path.is_file():
            path = path.parent
        if path.is_dir():
            path = _snapshot_within(path.absolute())
            if not any(path.glob("*.safetensors")) and (sizes := sizes_in(path)):
                return path / choose(name, sizes, None).files[0]
            return path
        if path.is_file() and path.suffix.lower() == ".gguf":
            return path.absolute().with_name(parts_of(path.name)[0])
        if path.exists():
            raise CheckpointError(f"{path} is a file: give the folder that holds config.json")
    except (OSError, RuntimeError) as error:  # RuntimeError: "~nobody" has no home
        raise CheckpointError(f"{name} cannot be opened: {error}") from None
    if not HUB_ID.fullmatch(name):
        raise CheckpointError(f"{name} is neither a folder nor a Hugging Face id (owner/name)")
    return None


def _snapshot_within(folder: Path) -> Path:
    """For the cache's "models--owner--name", its current revision; any other folder as it is."""
    snapshots = folder / "snapshots"
    if (folder / "config.json").exists() or not snapshots.is_dir():
        return folder
    revisions = {config.parent.name for config in snapshots.glob("*/config.json")}
    if (main := folder / "refs" / "main").exists():
        current = read_file(main).decode(errors="replace").strip()
        revisions = revisions & {current} or revisions
    if len(revisions) > 1:
        raise CheckpointError(f"{snapshots} holds several revisions: give the folder of one")
    return snapshots / revisions.pop() if revisions else folder
