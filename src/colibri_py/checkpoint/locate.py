"""Turn what a user calls a model, a folder or a Hugging Face id, into a folder."""

import glob
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from colibri_py.checkpoint.shards import INDEX_FILE, shard_files
from colibri_py.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_VOCABULARY_FILES = ("tokenizer.json", "tiktoken.model")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *_VOCABULARY_FILES,
    INDEX_FILE,
)


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder `model`, or else the cached copy of the Hugging Face model "owner/name".

    Only what the cache lacks is downloaded: settings, tokenizer and text weights, never code.
    """
    name = os.fspath(model)
    if not name:
        raise CheckpointError("the model's name is empty: give a folder or a Hugging Face id")
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path
        if path.exists():
            raise CheckpointError(f"{path} is a file: give the folder that holds config.json")
    except (OSError, RuntimeError) as error:  # RuntimeError: "~nobody" has no home
        raise CheckpointError(f"{name} cannot be opened: {error}") from None
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"{name} is neither a folder nor a Hugging Face id (owner/name)")

    with _quiet_hub():
        cached = _cached_weights(name)
        if cached and any((cached / file).exists() for file in _VOCABULARY_FILES):
            return cached
        try:
            return _download(name)
        except CheckpointError:
            if cached:  # token ids can still be run without a tokenizer
                return cached
            raise


def _cached_weights(hub_id: str) -> Path | None:
    """The cache's folder for a model, if it holds the config and every shard."""
    # Imported late, here and below, so that a run from a folder does not wait for it.
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(hub_id, "config.json")
    except (OSError, ValueError):  # the download will say what is wrong
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = shard_files(folder)
    return folder if shards and all(shard.exists() for shard in shards) else None


def _download(hub_id: str) -> Path:
    """Fetch the small files first: they show whether this is a model, and which shards it needs."""
    folder = _fetch(hub_id, list(_SMALL_FILES))
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{hub_id} has no config.json on Hugging Face")
    if (folder / INDEX_FILE).exists():
        return _fetch(hub_id, [glob.escape(shard.name) for shard in shard_files(folder)])
    return _fetch(hub_id, ["*.safetensors"])


def _fetch(hub_id: str, patterns: list[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns))
    except errors.GatedRepoError:
        reason = "Hugging Face gates it: accept its terms there, and log in or set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "Hugging Face has no such model (a private one needs HF_TOKEN)"
    except errors.LocalEntryNotFoundError as error:
        reason = f"cannot be fetched from Hugging Face: {_first_line(error.__cause__ or error)}"
    except Exception as error:  # the hub lets through the errors of its HTTP client, which varies
        reason = f"its download failed: {_first_line(error)}"
    raise CheckpointError(f"{hub_id} is not a folder, and {reason}")


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def _quiet_hub() -> Iterator[None]:
    """Hold back the hub's warnings, and its progress bars unless stderr is a terminal."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    # The variable, where set, overrules these calls, and the hub warns about them.
    user_chose = "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    hide_bars = not (user_chose or sys.stderr.isatty() or are_progress_bars_disabled())
    logger.setLevel(logging.ERROR)
    if hide_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hide_bars:
            enable_progress_bars()
