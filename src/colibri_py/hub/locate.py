"""Turn what a user calls a model into its place: an absolute folder, or a GGUF file.

What needs huggingface_hub is imported late, so that a run from a path does not wait for it.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, expand_folder
from colibri_py.hub.names import hub_name, local_model
from colibri_py.weights.share import MARKER_FILE, usable_marker


class Preview(NamedTuple):
    path: Path  # a model whose weights must not be read
    download_bytes: int | None = None  # where the files at `path` cannot show it


def locate(
    model: Folder,
    dirs: Sequence[Folder] = (),
    *,
    yes: bool = False,
    check: Callable[[Path], None] | None = None,
) -> Path:
    """The path `model`, or else the cached copy of "owner/name" or "owner/name:Q4_K_M".

    Only what the cache and `dirs` lack is downloaded: settings, tokenizer and text weights, never
    code. A large download needs `yes`, or the user's consent on a terminal.

    Args:
        check: Gets the model with all but its weights, and may raise before those are fetched.
    """
    if not (name := hub_name(os.fspath(model))):
        return local_model(model)
    from colibri_py.hub.gguf_model import whole_gguf
    from colibri_py.hub.model import whole_model

    others = [expand_folder(other) for other in dirs]
    folder = None if name.quantization else whole_model(name.hub_id, others, yes, check)
    return folder or whole_gguf(name, others, yes, check)


@contextmanager
def preview(model: Folder, dirs: Sequence[Folder] = ()) -> Iterator[Preview]:
    """As `locate`, but at most the config is downloaded, or the headers of GGUF files."""
    if not (name := hub_name(os.fspath(model))):
        yield Preview(local_model(model))
        return
    from colibri_py.hub.gguf_model import outlined_gguf
    from colibri_py.hub.model import config_folder

    if folder := None if name.quantization else config_folder(name.hub_id):
        yield Preview(folder)
        return
    with outlined_gguf(name, [expand_folder(other) for other in dirs]) as outlined:
        yield Preview(*outlined)


def locate_share(model: Folder, dirs: Sequence[Folder] = ()) -> Path | None:
    """The folder of what `pull --share` fetched for an id, unless the whole model is here too."""
    if not (name := hub_name(os.fspath(model))) or name.quantization:
        return None
    from colibri_py.hub.cache import Snapshot, share_folder
    from colibri_py.hub.model import is_whole

    folder = share_folder(name.hub_id)
    if not (folder / MARKER_FILE).exists():
        return None
    cached = Snapshot.current(name.hub_id)
    if cached and is_whole(cached, [expand_folder(other) for other in dirs]):
        return None
    usable_marker(folder)
    return folder


def locate_offline(model: Folder) -> Path:
    """As `locate`, but nothing is downloaded, and so the model may be incomplete."""
    if not (name := hub_name(os.fspath(model))):
        return local_model(model)
    from colibri_py.hub.cache import Snapshot
    from colibri_py.hub.gguf_cache import begun_copies, has_only_gguf

    if name.quantization or has_only_gguf(name.hub_id):
        if copies := begun_copies(name):
            return copies[0].paths[0]
    elif (cached := Snapshot.current(name.hub_id)) and cached.folder.is_dir():
        return cached.folder
    raise CheckpointError(f"{model} is neither a folder nor in the Hugging Face cache")
