"""Fetch one machine's share of a model, into a folder that no other program takes for the model."""

import fcntl
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
from filelock import FileLock, Timeout
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.utils import tqdm

from colibri_py._native import CHECKSUM_BLOCK, READ_ALIGNMENT, File
from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import read_json, replacing
from colibri_py.hub.cache import GIT_HASH, Listing, Snapshot, has_checksum, share_folder
from colibri_py.hub.client import Hub, talking_to_hub
from colibri_py.hub.download import require_room_and_consent
from colibri_py.hub.model import (
    choose_commit,
    fetch_small_files,
    head_shard_names,
    is_whole,
    shard_names,
    small_files,
)
from colibri_py.hub.names import HubName
from colibri_py.hub.outline import has_holes
from colibri_py.hub.quantizations import is_only_gguf
from colibri_py.hub.sparse import Range, SparseFile, in_parallel, joined, pieces, without
from colibri_py.models.families import build, family_of
from colibri_py.runtime.backend import round_up
from colibri_py.weights.cache import flocked
from colibri_py.weights.checksums import PIECE_BYTES
from colibri_py.weights.config import Config
from colibri_py.weights.problems import tensor_problems
from colibri_py.weights.share import COMPARED_EXPERT, Marker, Share, experts_of, has_trunk
from colibri_py.weights.sources import foreign
from colibri_py.weights.sources.container import checksum_table_name, origin_of
from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.opening import open_source
from colibri_py.weights.sources.safetensors import LENGTH_BYTES, MOST_HEADER_BYTES, read_tensors

_CHECKED_BYTES = max(CHECKSUM_BLOCK, READ_ALIGNMENT)  # a container is read and checked in these


def pull_share(name: HubName, shares: frozenset[Share], *, yes: bool) -> Path:
    """A folder that holds `shares`, beside any that it held before. A whole model holds all."""
    if name.quantization:
        raise _no_gguf(name)
    hub, folder = Hub(name.hub_id), share_folder(name.hub_id)
    if (cached := Snapshot.current(hub.hub_id)) and is_whole(cached, ()):
        return cached.folder
    with talking_to_hub(hub.hub_id):
        snapshot, listing = _pinned_commit(hub, Marker.read(folder), cached)
        if is_only_gguf(listing):
            raise _no_gguf(name)
        fetch_small_files(hub, snapshot, listing, small_files(listing))
        foreign.refuse_foreign_config(snapshot.folder, read_json(snapshot.folder / "config.json"))
        family_of(Config.read(snapshot.folder))
        if not has_holes(snapshot.notes):
            raise CheckpointError(
                f"the drive of {folder} keeps no sparse files, so a share would be as large as "
                "the model: set HF_HUB_CACHE to a folder on another drive"
            )
        try:
            with (
                flocked(snapshot.blobs, fcntl.LOCK_SH),  # which keeps `colibri rm` away
                FileLock(folder.with_suffix(".lock"), timeout=0),
            ):
                _fill(hub, snapshot, listing, shares, yes)
        except Timeout:
            raise CheckpointError(f"another process is fetching a share of {name}") from None
    return folder


def _no_gguf(name: HubName) -> InputError:
    return InputError(
        f"{name} is in the GGUF format, and --share takes only safetensors: pull all of it"
    )


def _pinned_commit(
    hub: Hub, marker: Marker | None, cached: Snapshot | None
) -> tuple[Snapshot, Listing]:
    """A folder stays with its first commit, or else its files would mix two models."""
    if marker is None:
        return choose_commit(hub, cached, ())
    if GIT_HASH.fullmatch(marker.commit):
        with suppress(RevisionNotFoundError):
            snapshot, listing = Snapshot(hub.hub_id, marker.commit), hub.listing(marker.commit)
            snapshot.keep(listing)
            return snapshot, listing
    raise CheckpointError(
        f"Hugging Face no longer has the revision of {hub.hub_id} that {marker.name} came from: "
        f"`colibri rm {hub.hub_id}` removes it, so that you can start again"
    )


def _fill(
    hub: Hub, snapshot: Snapshot, listing: Listing, shares: frozenset[Share], yes: bool
) -> None:
    folder = share_folder(hub.hub_id)
    folder.mkdir(exist_ok=True)
    earlier = Marker.read(folder)
    marker = earlier or Marker(hub.hub_id, snapshot.commit)
    if marker.commit != snapshot.commit:
        raise CheckpointError(f"another process has begun a share of {hub.hub_id}: try again")
    wanted = shares | marker.held
    needed = shard_names(snapshot, listing)
    for name in needed:
        if name not in listing:
            raise CheckpointError(f"{hub.hub_id} has no {name} on Hugging Face")
    heads = head_shard_names(snapshot, listing) if has_trunk(wanted) else []
    files = [SparseFile(hub, snapshot.commit, folder / n, listing[n]) for n in [*needed, *heads]]
    fresh = [file for file in files if earlier is None or not file.is_begun()]
    if any(file.path.name in needed or has_trunk(marker.held) for file in fresh):
        marker = replace(marker, held=frozenset())
    marker = replace(marker, pending=wanted - marker.held)
    marker.write(folder)  # before there is a hole that it must warn of

    for name in small_files(listing):
        _copy(snapshot.folder / name, folder / name)
    for file in fresh:
        file.begin()
    in_parallel(hub, _fetch_header, files)
    ranges = _ranges_of(folder, files, wanted)
    missing = {file: file.missing(ranges[file]) for file in files}
    size = sum(end - start for each in missing.values() for start, end in each)
    what = f"{replace(marker, held=wanted).name} of {hub.hub_id}"
    require_room_and_consent(what, snapshot, size, yes)
    with tqdm(desc=hub.hub_id, total=size, unit="B", unit_scale=True, delay=1) as bar:
        fetches = [
            partial(f.fetch, piece, bar.update) for f in files for piece in pieces(missing[f])
        ]
        in_parallel(hub, lambda fetch: fetch(), fetches)
    if not (marker.pending or size):
        return
    try:
        in_parallel(hub, lambda file: _verify(hub, file, ranges[file]), files)
    finally:
        if not all(file.is_begun() for file in files):  # the damage may be in an earlier share
            replace(marker, held=frozenset(), pending=wanted).write(folder)
    replace(marker, held=wanted, pending=frozenset()).write(folder)


def _copy(source: Path, target: Path) -> None:
    """An equal file keeps its time, by which prepared weights know their model."""
    content = source.read_bytes()
    if not target.is_file() or target.read_bytes() != content:
        target.parent.mkdir(exist_ok=True)
        with replacing(target) as file:
            file.write(content)


def _fetch_header(file: SparseFile) -> None:
    """With all that opening the file reads: of a container, its first block and its checksums."""
    length = int.from_bytes(file.read(0, LENGTH_BYTES), "little")
    try:
        if length > MOST_HEADER_BYTES:
            raise ValueError(length)
        data_start = LENGTH_BYTES + length
        entries = json.loads(file.read(LENGTH_BYTES, data_start))
        if origin := origin_of(entries.get("__metadata__")):
            start, end = entries[checksum_table_name(origin)]["data_offsets"]
            file.read(0, min(round_up(data_start, _CHECKED_BYTES), file.size))
            file.read(data_start + start, data_start + end)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        file.forget()
        raise CheckpointError(f"{file.url} has no sound safetensors header") from None
    try:
        read_tensors(File(file.path))
    except CheckpointError:
        file.forget()
        raise


def _ranges_of(
    folder: Path, files: Sequence[SparseFile], shares: frozenset[Share]
) -> dict[SparseFile, list[Range]]:
    """The loader's own look-up says where experts lie. All else goes with the trunk."""
    source = open_source(folder)
    manifest = build(source).manifest
    if problems := tensor_problems(manifest, source, most_experts=1):
        raise CheckpointError(problems[0])
    if not manifest.experts:
        raise InputError("this model has no experts to share out: pull it without --share")
    ours: defaultdict[File, list[Range]] = defaultdict(list)
    theirs: defaultdict[File, list[Range]] = defaultdict(list)
    for entry in manifest.experts:
        held = {COMPARED_EXPERT, *experts_of(shares, entry.count)}
        for expert in range(entry.count):
            for part in entry.parts(expert):
                stored = source.find(part, entry)
                for (shard, offset, size), _ in stored.planes(stored.layout):
                    (ours if expert in held else theirs)[shard].append((offset, offset + size))
    opened = {shard.path.name: shard for shard, *_ in source.files}
    result = {}
    for file in files:
        ranges = [(0, file.size)] if has_trunk(shares) else []
        if file.path.name in opened:
            shard = opened[file.path.name]
            ranges = without(ranges, theirs[shard]) + ours[shard]
            if shard.checked_bytes:
                ranges = [_whole_blocks(each, file.size) for each in ranges]
        result[file] = joined(ranges)
    return result


def _whole_blocks(span: Range, size: int) -> Range:
    start, end = span
    return start - start % _CHECKED_BYTES, min(round_up(end, _CHECKED_BYTES), size)


def _verify(hub: Hub, file: SparseFile, ranges: Sequence[Range]) -> None:
    """A container has checksums for each block. A release has one only for the whole file."""
    if ranges == [(0, file.size)]:
        facts = hub.patiently(partial(huggingface_hub.get_hf_file_metadata, file.url))
        is_sound = has_checksum(file.path, facts.etag or "")
    else:
        is_sound = _has_sound_blocks(file.path, ranges)
    if not is_sound:
        file.forget()
        raise CheckpointError(
            f"{file.path.name} of {hub.hub_id} arrived damaged: run this again to fetch it anew"
        )


def _has_sound_blocks(path: Path, ranges: Sequence[Range]) -> bool:
    try:
        shard = File(path)
        read_tensors(shard)
        for start, end in without(ranges, [(shard.checked_bytes, shard.size)]):
            for first in range(start, end, PIECE_BYTES):
                read_bytes(shard, first, min(PIECE_BYTES, end - first))
    except CheckpointError:
        return False
    return True
