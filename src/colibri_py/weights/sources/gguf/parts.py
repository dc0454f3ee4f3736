"""The files of a model: one, or the parts of a split set."""

import re
from collections.abc import Sequence
from pathlib import Path

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.copies import find_copies
from colibri_py.weights.sources.gguf.header import Header, read_header

_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.I)
_MOST_PARTS = 10_000
_NOT_MODELS = {
    "mmproj": "a projector for images or sound",
    "projector": "a projector for images or sound",
    "adapter": "an adapter, such as a LoRA",
    "imatrix": "an importance matrix",
}


def model_header(path: Path) -> Header:
    """The header of a file that may be given as a model."""
    header = read_header(path)
    metadata = header.metadata
    kind = str(metadata.get("general.type"))
    if str(metadata.get("general.architecture")) == "clip":
        kind = "mmproj"
    if kind in _NOT_MODELS:
        raise CheckpointError(f"{path} is {_NOT_MODELS[kind]}, not a model: give the model's file")
    if number := _split_key(header, "no"):
        count = _split_key(header, "count")
        raise CheckpointError(f"{path} is part {number + 1} of {count}: give the first part")
    return header


def part_copies(path: Path, dirs: Sequence[Path] = ()) -> list[tuple[Path, ...]]:
    """Each part's paths, beside the first and in `dirs`. A missing one has its path beside it."""
    count = _split_key(model_header(path), "count")
    if count <= 1:
        return find_copies([path], dirs)
    if count > _MOST_PARTS:
        raise CheckpointError(f"{path} has {count:,} parts, but the limit is {_MOST_PARTS:,}")
    match = _PART.fullmatch(path.name)
    if not match or (int(match["number"]), int(match["count"])) != (1, count):
        raise CheckpointError(
            f"{path} is the first of {count} parts, which are found by their names: "
            f"it must be called NAME-00001-of-{count:05}.gguf"
        )
    names = (f"{match['stem']}-{n:05}-of-{count:05}{match['suffix']}" for n in range(1, count + 1))
    return find_copies([path.with_name(name) for name in names], dirs)


def check_part(first: Header, part: Header, number: int) -> None:
    """`number` counts from 0."""
    needed = {"no": number} | {key: _split_key(first, key) for key in ("count", "tensors.count")}
    for key, value in needed.items():
        if (found := _split_key(part, key)) != value:
            raise CheckpointError(
                f"{part.path} is not part {number + 1} of {first.path.name}: "
                f"its split.{key} is {found}, and must be {value}"
            )


def check_tensor_count(first: Header, count: int) -> None:
    if (stated := _split_key(first, "tensors.count")) not in (0, count):
        raise CheckpointError(
            f"the parts of {first.path} do not belong together: they have {count:,} tensors, "
            f"and should have {stated:,}"
        )


def _split_key(header: Header, key: str) -> int:
    value = header.metadata.get(f"split.{key}", 0)
    if type(value) is not int or value < 0:
        raise CheckpointError(f"{header.path} is damaged: split.{key} is not a count")
    return value
