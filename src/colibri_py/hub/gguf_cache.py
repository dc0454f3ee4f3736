"""What the Hugging Face cache holds of a repository's GGUF models.

Each quantization is fetched from the commit that is the latest at the time. So unlike safetensors,
they may lie in any of the repository's snapshots.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from colibri_py.errors import CheckpointError
from colibri_py.files import is_present
from colibri_py.hub.cache import Listing, Snapshot
from colibri_py.hub.names import HubName
from colibri_py.hub.quantizations import (
    Quantization,
    choose,
    is_only_gguf,
    matching,
    quantizations,
    sizes_in,
)
from colibri_py.weights.sources.gguf.header import read_header


@dataclass(frozen=True)
class Copy:
    """One quantization at one commit, however little of it is there."""

    snapshot: Snapshot
    quantization: Quantization

    @property
    def name(self) -> HubName:
        return HubName(self.snapshot.hub_id, self.quantization.name)

    @property
    def paths(self) -> list[Path]:
        return [self.snapshot.folder / file for file in self.quantization.files]

    def is_begun(self) -> bool:
        files = self.quantization.files
        return any(map(is_present, self.paths)) or any(map(self.snapshot.expected_blob, files))

    def places(self, dirs: Sequence[Path]) -> dict[str, Path | None]:
        """Where each part is, or None if it has to be fetched."""
        listing = self.snapshot.listing() or {}
        places: dict[str, Path | None] = {}
        for file, path in zip(self.quantization.files, self.paths, strict=True):
            if path.exists():
                is_sound = (
                    self.snapshot.holds(file, listing[file]) if file in listing else _is_whole(path)
                )
                places[file] = path if is_sound else None
            else:
                places[file] = _find_in(dirs, path.name, listing.get(file))
        first, *others = places
        if places[first] != self.paths[0] and any(
            places[file] in (None, self.snapshot.folder / file) for file in others
        ):
            places[first] = None  # the parts in the cache are only found beside the first
        return places

    def whole(self, dirs: Sequence[Path]) -> Path | None:
        """The first part, if none is lacking."""
        first, *others = self.places(dirs).values()
        return first.absolute() if first and all(others) else None


def has_only_gguf(hub_id: str) -> bool:
    """As far as the cache can tell."""
    snapshots = _best_known(hub_id)
    return bool(snapshots) and is_only_gguf(_sizes(snapshots[0]))


def copies(name: HubName) -> list[Copy]:
    """At each cached commit where the name means one model."""
    snapshots = Snapshot.all(name.hub_id) if name.quantization else _best_known(name.hub_id)
    matches = ((snapshot, matching(_sizes(snapshot), name.quantization)) for snapshot in snapshots)
    return [Copy(snapshot, found[0]) for snapshot, found in matches if len(found) == 1]


def begun_copies(name: HubName) -> list[Copy]:
    """Raises if the name could mean several."""
    begun = [copy for copy in copies(name) if copy.is_begun()]
    if not begun:
        refuse_ambiguous(name)
    return begun


def refuse_ambiguous(name: HubName) -> None:
    for snapshot in _best_known(name.hub_id)[:1]:
        if len(matching(sizes := _sizes(snapshot), name.quantization)) > 1:
            choose(name.hub_id, sizes, name.quantization)


def stored_copies(hub_id: str) -> list[Copy]:
    """Of every quantization that has been downloaded, in whole or in part."""
    every = (
        Copy(one, found) for one in Snapshot.all(hub_id) for found in quantizations(_sizes(one))
    )
    return [copy for copy in every if copy.is_begun()]


def _best_known(hub_id: str) -> list[Snapshot]:
    """Only a listing shows what else the repository has."""
    snapshots = Snapshot.all(hub_id)
    return [snapshot for snapshot in snapshots if snapshot.listing() is not None] or snapshots


def _sizes(snapshot: Snapshot) -> Listing:
    if (listing := snapshot.listing()) is not None:
        return listing
    shards = {path.name: 0 for path in snapshot.folder.glob("*.safetensors")}
    return shards | sizes_in(snapshot.folder)


def _find_in(dirs: Sequence[Path], name: str, size: int | None) -> Path | None:
    """The parts of two quantizations may have one name, so a size that is known must match."""
    present = (path for folder in dirs if (path := folder / name).exists())
    return next((path for path in present if size in (None, path.stat().st_size)), None)


def _is_whole(part: Path) -> bool:
    with suppress(CheckpointError):
        return bool(read_header(part))
    return False
