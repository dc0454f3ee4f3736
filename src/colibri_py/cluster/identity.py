"""How machines show that they hold the same model, without reading a terabyte."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import TypedDict

from colibri_py.models.families import Architecture
from colibri_py.weights.manifest import ExpertsEntry
from colibri_py.weights.share import COMPARED_EXPERT, held_experts
from colibri_py.weights.source import FileSource
from colibri_py.weights.sources.open_files import read_bytes

_SAMPLE_BYTES = 16 << 10  # from the start of each plane
_SAMPLED_LAYERS = 2  # for each id but the one that every share has, which is sampled in all


class Identity(TypedDict):
    release: str
    model: str  # its family, and how its experts are shaped
    samples: dict[str, str]  # by the id of each expert that is held


def held_by_count(layers: Sequence[ExpertsEntry], source: FileSource) -> dict[int, Sequence[int]]:
    """The ids that this machine has, by the number of experts in a layer."""
    return {count: held_experts(source.path, count) for count in {each.count for each in layers}}


def identity_of(model: Architecture, source: FileSource) -> Identity:
    layers = model.manifest.experts
    held = held_by_count(layers, source)
    samples = defaultdict(hashlib.sha256)  # type: ignore[var-annotated]
    for index, entry in enumerate(layers):
        for expert in {COMPARED_EXPERT, *held[entry.count]}:
            if expert == COMPARED_EXPERT or (index - expert) % len(layers) < _SAMPLED_LAYERS:
                for sample in _samples(source, entry, expert):
                    samples[f"{expert} of {entry.count}"].update(sample)
    shapes = sorted({(entry.count, *entry.parts(0).down[1:3]) for entry in layers})
    return Identity(
        release=version("colibri-py"),
        model=f"{model.model_type} with {len(layers)} layers of experts shaped {shapes}",
        samples={expert: sample.hexdigest() for expert, sample in samples.items()},
    )


def difference(ours: Identity, theirs: Identity) -> str | None:
    """Why a machine with `ours` cannot work with a cluster that has `theirs`."""
    if ours["release"] != theirs["release"]:
        return f"it runs colibri {theirs['release']}, and this is {ours['release']}"
    if ours["model"] != theirs["model"]:
        return f"its model is {theirs['model']}, and this is {ours['model']}"
    for expert, sample in ours["samples"].items():
        if theirs["samples"].get(expert, sample) != sample:
            return f"it has other weights in expert {expert}"
    return None


def _samples(source: FileSource, entry: ExpertsEntry, expert: int) -> Iterator[bytes]:
    for part in entry.parts(expert):
        stored = source.find(part, entry)
        yield stored.layout.format.name.encode()
        for file, offset, size in filter(None, (stored.codes, stored.scales)):
            yield read_bytes(file, offset, min(size, _SAMPLE_BYTES)).tobytes()
