"""Turn what a user calls a model, a folder or a Hugging Face id, into a folder."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from colibri_py.checkpoint import foreign
from colibri_py.checkpoint.files import read_file, read_json
from colibri_py.checkpoint.hub import talking_to_hub
from colibri_py.checkpoint.shards import INDEX_FILE, is_needed_shard, shard_files
from colibri_py.errors import CheckpointError
from colibri_py.settings import Folder, expand_folder

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model")
_CONFIG_FILES = ("config.json", foreign.QUANTIZER_FILE)
_SMALL_FILES = (
    *_CONFIG_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *_VOCABULARY_FILES,
    INDEX_FILE,
)


def locate(model: Folder, dirs: Sequence[Folder] = (), *, yes: bool = False) -> Path:
    """The folder `model`, or else the cached copy of the Hugging Face model "owner/name".

    Only what the cache and `dirs` lack is downloaded: settings, tokenizer and text weights, never
    code. A large download needs `yes`, or the user's consent on a terminal.
    """
    if folder := _as_folder(model):
        return folder
    hub_id = os.fspath(model)
    cached = _cached(hub_id)
    if cached and _absent_shards(cached, dirs) != []:
        cached = None
    if cached and any((cached / file).exists() for file in _VOCABULARY_FILES):
        return cached
    try:
        return _download(hub_id, dirs, yes)
    except CheckpointError:
        if cached:  # token ids can still be run without a tokenizer
            return cached
        raise


def locate_config(model: Folder) -> Path:
    """As `locate`, but at most the config is downloaded."""
    hub_id = os.fspath(model)
    return _as_folder(model) or _cached(hub_id) or _fetch_small_files(hub_id, _CONFIG_FILES)


def locate_offline(model: Folder) -> Path:
    """As `locate`, but nothing is downloaded, and so the folder may be incomplete."""
    folder = _as_folder(model) or _cached(os.fspath(model))
    if folder is None:
        raise CheckpointError(f"{model} is neither a folder nor in the Hugging Face cache")
    return folder


def _absent_shards(folder: Path, dirs: Sequence[Folder]) -> list[str] | None:
    """The text shards that are in none of the folders, or None if nothing says which there are."""
    names = [shard.name for shard in shard_files(folder)]
    return _absent(names, folder, dirs) if names else None


def _absent(names: Sequence[str], folder: Path, dirs: Sequence[Folder]) -> list[str]:
    folders = [folder, *(expand_folder(other) for other in dirs)]
    return [name for name in names if not any((place / name).exists() for place in folders)]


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
            path = _snapshot_within(path)
            foreign.refuse_gguf_folder(path)
            return path
        if name.lower().endswith((".gguf", "-gguf")):
            raise foreign.foreign_model(name, "GGUF")
        if path.exists():
            raise CheckpointError(f"{path} is a file: give the folder that holds config.json")
    except (OSError, RuntimeError) as error:  # RuntimeError: "~nobody" has no home
        raise CheckpointError(f"{name} cannot be opened: {error}") from None
    if not _HUB_ID.fullmatch(name):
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


def _cached(hub_id: str) -> Path | None:
    """The cache's folder for a model, if it holds at least the config."""
    # Imported late, here and below, so that a run from a folder does not wait for it.
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(hub_id, "config.json")
    except (OSError, ValueError):  # a download will say what is wrong
        return None
    return Path(config).parent if isinstance(config, str) else None


def _download(hub_id: str, dirs: Sequence[Folder], yes: bool) -> Path:
    """Fetch the small files first: they show whether this is a model, and which shards it needs."""
    import huggingface_hub

    from colibri_py.checkpoint.download import download_shards

    folder = _fetch_small_files(hub_id, _SMALL_FILES)
    foreign.refuse_foreign_config(folder, read_json(folder / "config.json"))
    with talking_to_hub(hub_id):
        if (folder / INDEX_FILE).exists():
            names = [shard.name for shard in shard_files(folder)]
        else:
            files = huggingface_hub.HfApi().list_repo_files(hub_id, revision=folder.name)
            foreign.refuse_gguf(hub_id, files)
            names = [name for name in files if is_needed_shard(name) and "/" not in name]
        download_shards(hub_id, folder, _absent(names, folder, dirs), yes)
    return folder


def _fetch_small_files(hub_id: str, names: Sequence[str]) -> Path:
    import huggingface_hub

    with talking_to_hub(hub_id):
        folder = Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=list(names)))
    if not (folder / "config.json").exists():
        with talking_to_hub(hub_id):
            foreign.refuse_gguf(hub_id, huggingface_hub.HfApi().list_repo_files(hub_id))
        raise CheckpointError(f"{hub_id} has no config.json on Hugging Face")
    return folder
