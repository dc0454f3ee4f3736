"""A GGUF model that is named by its Hugging Face id: fetch one quantization, and nothing else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from huggingface_hub.errors import RevisionNotFoundError

from colibri_py.errors import CheckpointError
from colibri_py.hub.cache import Listing, Snapshot
from colibri_py.hub.client import Hub, talking_to_hub
from colibri_py.hub.download import download
from colibri_py.hub.gguf_cache import Copy, copies, refuse_ambiguous
from colibri_py.hub.names import HubName
from colibri_py.hub.outline import outline
from colibri_py.hub.quantizations import choose


def whole_gguf(
    name: HubName, dirs: Sequence[Path], yes: bool, check: Callable[[Path], None] | None
) -> Path:
    """The model's first part, after fetching the parts that are missing or damaged."""
    if path := _cached(name, dirs):
        return path
    with _asking(name) as hub:
        copy, listing = _choose_copy(hub, name)
        places = copy.places(dirs)
        lacking = [file for file, place in places.items() if place is None]
        if lacking and check:
            with outline(hub, copy.snapshot, listing, places) as outlined:
                check(outlined)
        download(hub, copy.snapshot, lacking, yes)
    return copy.whole(dirs) or copy.paths[0]


@contextmanager
def outlined_gguf(name: HubName, dirs: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    """The model if it is here and else its outline, with the bytes of the parts that it lacks."""
    if path := _cached(name, dirs):
        yield path, 0
        return
    with ExitStack() as held:
        with _asking(name) as hub:
            copy, listing = _choose_copy(hub, name)
            places = copy.places(dirs)
            path = held.enter_context(outline(hub, copy.snapshot, listing, places))
        yield path, sum(listing[file] for file, place in places.items() if place is None)


def _cached(name: HubName, dirs: Sequence[Path]) -> Path | None:
    return next(filter(None, (copy.whole(dirs) for copy in copies(name))), None)


@contextmanager
def _asking(name: HubName) -> Iterator[Hub]:
    hub = Hub(name.hub_id)
    try:
        with talking_to_hub(name.hub_id):
            yield hub
    except CheckpointError as error:
        if not hub.has_answered:
            refuse_ambiguous(name)
            for copy in filter(Copy.is_begun, copies(name)):
                file = next((file for file, place in copy.places(()).items() if not place), "")
                path = copy.snapshot.folder / file
                raise CheckpointError(f"{path} is missing or damaged: {error}") from None
        raise


def _choose_copy(hub: Hub, name: HubName) -> tuple[Copy, Listing]:
    """Of the latest commit, unless another's is begun: mending must not change the model."""
    snapshot, listing = None, {}
    if begun := next(filter(Copy.is_begun, copies(name)), None):
        with suppress(RevisionNotFoundError):
            snapshot, listing = begun.snapshot, hub.listing(begun.snapshot.commit)
    if snapshot is None:
        snapshot = Snapshot(hub.hub_id, hub.latest_commit())
        listing = hub.listing(snapshot.commit)
    quantization = choose(hub.hub_id, listing, name.quantization)
    for file in quantization.files:
        if file not in listing:
            raise CheckpointError(f"{hub.hub_id} has no {file} on Hugging Face")
    snapshot.keep(listing)
    return Copy(snapshot, quantization), listing
