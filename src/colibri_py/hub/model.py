"""A model that is named by its Hugging Face id: what it needs, and what the cache lacks of that."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub.errors import RevisionNotFoundError

from colibri_py.errors import CheckpointError
from colibri_py.files import MOST_TABLE_BYTES, is_present, read_json
from colibri_py.hub.cache import Listing, Snapshot
from colibri_py.hub.client import Hub, talking_to_hub
from colibri_py.hub.download import download
from colibri_py.hub.gguf_cache import has_only_gguf
from colibri_py.hub.quantizations import is_only_gguf
from colibri_py.weights.sources import foreign
from colibri_py.weights.sources.safetensors import read_header
from colibri_py.weights.sources.shards import (
    INDEX_FILE,
    SINGLE_FILE,
    head_shards,
    needed_shards,
    shard_files,
)

_VOCABULARY_FILES = {"tokenizer.json", "tiktoken.model"}
_CONFIG_FILES = {"config.json", foreign.QUANTIZER_FILE}
_SMALL_FILES = {
    *_CONFIG_FILES,
    *_VOCABULARY_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    INDEX_FILE,
}
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/[^/]+\.jinja")


def whole_model(
    hub_id: str, dirs: Sequence[Path], yes: bool, check: Callable[[Path], None] | None
) -> Path | None:
    """The model's folder in the cache, after fetching whatever is missing or damaged there.

    None if the repository has GGUF files in place of safetensors.
    """
    cached = Snapshot.current(hub_id)
    if _is_listed_as_gguf(cached):
        return None
    if cached and cached.listing() is not None and not lacking_files(cached, dirs):
        return cached.folder
    try:
        with talking_to_hub(hub_id):
            return _complete(Hub(hub_id), cached, dirs, yes, check)
    except CheckpointError as error:
        if has_only_gguf(hub_id):  # which another program has fetched
            return None
        if cached is None:
            raise
        needed = [name for name in lacking_files(cached, dirs) if not _is_spared(cached, name)]
        if not needed:  # a cache that has no listing may be whole
            return cached.folder
        if not _has_weights(cached):
            raise
        path = cached.folder / needed[0]
        raise CheckpointError(f"{path} is missing or damaged: {error}") from None


def config_folder(hub_id: str) -> Path | None:
    """A folder in the cache that holds at least the model's config. None as in `whole_model`."""
    cached = Snapshot.current(hub_id)
    if _is_listed_as_gguf(cached):
        return None
    if cached:
        listing = cached.listing() or {}
        if not _unsound(cached, listing, {"config.json", *_CONFIG_FILES.intersection(listing)}):
            return cached.folder
    try:
        with talking_to_hub(hub_id):
            hub = Hub(hub_id)
            snapshot, listing = choose_commit(hub, cached, ())
            if is_only_gguf(listing):
                return None
            fetch_small_files(hub, snapshot, listing, _CONFIG_FILES.intersection(listing))
    except CheckpointError:
        if has_only_gguf(hub_id):
            return None
        raise
    return snapshot.folder


def _is_listed_as_gguf(cached: Snapshot | None) -> bool:
    return cached is not None and is_only_gguf(cached.listing() or ())


def _complete(
    hub: Hub,
    cached: Snapshot | None,
    dirs: Sequence[Path],
    yes: bool,
    check: Callable[[Path], None] | None,
) -> Path | None:
    """The small files come first: they show whether the model can run, and which shards it has."""
    snapshot, listing = choose_commit(hub, cached, dirs)
    if is_only_gguf(listing):
        return None
    fetch_small_files(hub, snapshot, listing, small_files(listing))
    foreign.refuse_foreign_config(snapshot.folder, read_json(snapshot.folder / "config.json"))
    shards = _lacking_shards(snapshot, listing, dirs)
    if shards and check:
        check(snapshot.folder)
    for name in shards:
        if name not in listing:
            raise CheckpointError(f"{hub.hub_id} has no {name} on Hugging Face")
    # A model is whole without its head, so that only comes along with other shards.
    heads = _lacking_head_shards(snapshot, listing, dirs) if shards else []
    download(hub, snapshot, [*heads, *shards], yes)
    return snapshot.folder


def choose_commit(
    hub: Hub, cached: Snapshot | None, dirs: Sequence[Path]
) -> tuple[Snapshot, Listing]:
    """The latest, unless weights of another are there: mending must not change the model."""
    snapshot, listing = None, {}
    if cached and (_has_weights(cached) or dirs):
        with suppress(RevisionNotFoundError):
            snapshot, listing = cached, hub.listing(cached.commit)
    if snapshot is None:
        snapshot = Snapshot(hub.hub_id, hub.latest_commit())
        listing = hub.listing(snapshot.commit)
    if is_only_gguf(listing):
        snapshot.keep(listing)
        return snapshot, listing
    if "config.json" not in listing:
        raise CheckpointError(f"{hub.hub_id} has no config.json on Hugging Face")
    snapshot.make_current(listing)
    return snapshot, listing


def fetch_small_files(hub: Hub, snapshot: Snapshot, listing: Listing, names: Iterable[str]) -> None:
    names = _unsound(snapshot, listing, names)
    for name in names:
        if listing[name] > MOST_TABLE_BYTES:
            raise CheckpointError(
                f"{name} of {hub.hub_id} has {listing[name]:,} bytes, "
                f"but the limit is {MOST_TABLE_BYTES:,}"
            )
    download(hub, snapshot, names, yes=True)


def is_whole(snapshot: Snapshot, dirs: Sequence[Path]) -> bool:
    """Whether it has all of a model in safetensors."""
    with suppress(CheckpointError):
        return not _is_listed_as_gguf(snapshot) and not lacking_files(snapshot, dirs)
    return False


def lacking_files(snapshot: Snapshot, dirs: Sequence[Path]) -> list[str]:
    """The files to fetch, as far as the cache can tell. The shards follow from the small files."""
    if (listing := snapshot.listing()) is not None:
        small = _unsound(snapshot, listing, small_files(listing))
        if not _VOCABULARY_FILES.issuperset(small):
            return small
        with suppress(CheckpointError):  # a broken index, which the hub may have mended since
            return small + _lacking_shards(snapshot, listing, dirs)
        return [INDEX_FILE]
    there = {name for name in _SMALL_FILES if is_present(snapshot.folder / name)}
    if small := _unsound(snapshot, {}, {"config.json", *there}):
        return small
    shards = shard_files(snapshot.folder) or [snapshot.folder / "model.safetensors"]
    return [
        path.name
        for path in shards
        if not _is_elsewhere(path, dirs) and not _has_all_its_tensors(path)
    ]


def _lacking_shards(snapshot: Snapshot, listing: Listing, dirs: Sequence[Path]) -> list[str]:
    return _lacking(snapshot, listing, dirs, shard_names(snapshot, listing))


def _lacking_head_shards(snapshot: Snapshot, listing: Listing, dirs: Sequence[Path]) -> list[str]:
    return _lacking(snapshot, listing, dirs, head_shard_names(snapshot, listing))


def head_shard_names(snapshot: Snapshot, listing: Listing) -> list[str]:
    shards = {name for name in listing if "/" not in name and name.endswith(".safetensors")}
    return head_shards(snapshot.folder, shards.difference(shard_names(snapshot, listing)))


def shard_names(snapshot: Snapshot, listing: Listing) -> list[str]:
    if INDEX_FILE in listing and SINGLE_FILE not in listing:
        return [path.name for path in shard_files(snapshot.folder)]
    return needed_shards(name for name in listing if "/" not in name)


def _lacking(
    snapshot: Snapshot, listing: Listing, dirs: Sequence[Path], shards: list[str]
) -> list[str]:
    here = [name for name in shards if not _is_elsewhere(snapshot.folder / name, dirs)]
    return _unsound(snapshot, listing, here)


def small_files(listing: Listing) -> list[str]:
    return [name for name in listing if name in _SMALL_FILES or _NAMED_TEMPLATE.fullmatch(name)]


def _unsound(snapshot: Snapshot, listing: Listing, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if not snapshot.holds(name, listing.get(name)))


def _is_elsewhere(shard: Path, dirs: Sequence[Path]) -> bool:
    return not shard.exists() and any((folder / shard.name).exists() for folder in dirs)


def _is_spared(snapshot: Snapshot, name: str) -> bool:
    """Token ids can be run without a tokenizer."""
    return name in _VOCABULARY_FILES and not is_present(snapshot.folder / name)


def _has_weights(snapshot: Snapshot) -> bool:
    return any(snapshot.folder.glob("*.safetensors"))


def _has_all_its_tensors(shard: Path) -> bool:
    with suppress(CheckpointError):
        return bool(read_header(shard))
    return False
