"""A folder with one machine's share of a model: files of full length, with holes for the rest.

A hole reads as zeros, and zeros are valid weights. So only the marker tells a share from a model.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from colibri_py.errors import CheckpointError, InputError
from colibri_py.files import is_present, read_json, replacing

MARKER_FILE = "colibri-share.json"
MOST_MACHINES = 1024
COMPARED_EXPERT = 0  # of each layer: every share has it, so that machines can compare their weights

_VERSION = 1
_SPELLING = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?/(\d{1,9})", re.ASCII)


class Share(NamedTuple):
    """One of `machines` runs of neighbouring ids. So 1/2 has the experts of 1/4 and 2/4."""

    number: int  # from 1
    machines: int

    def __str__(self) -> str:
        return f"{self.number}/{self.machines}"

    def experts(self, count: int) -> range:
        return range(
            (self.number - 1) * count // self.machines, self.number * count // self.machines
        )


def parse_shares(spellings: Iterable[str]) -> frozenset[Share]:
    """Each is one share, as "2/4", or a span of them, as "2-3/4"."""
    shares: set[Share] = set()
    for spelling in spellings:
        if not (match := _SPELLING.fullmatch(spelling)):
            raise InputError(f"a share is written as 2/4, or as 2-3/4 for a span, got {spelling!r}")
        first, last, machines = int(match[1]), int(match[2] or match[1]), int(match[3])
        if not 1 <= first <= last <= machines <= MOST_MACHINES:
            raise InputError(
                f"there is no share {spelling}: shares count up from 1 to the number of machines, "
                f"which is at most {MOST_MACHINES:,}"
            )
        shares.update(Share(number, machines) for number in range(first, last + 1))
    return frozenset(shares)


def spell_shares(shares: Iterable[Share]) -> list[str]:
    """As `parse_shares` reads them, with neighbours as one span."""
    spans: list[tuple[int, Share]] = []  # the first number, and the last share
    for share in sorted(shares, key=lambda share: (share.machines, share.number)):
        follows = spans and spans[-1][1] == (share.number - 1, share.machines)
        spans.append((spans.pop()[0] if follows else share.number, share))
    return [str(last) if first == last.number else f"{first}-{last}" for first, last in spans]


def experts_of(shares: Iterable[Share], count: int) -> list[int]:
    return sorted({expert for share in shares for expert in share.experts(count)})


def has_trunk(shares: Iterable[Share]) -> bool:
    return any(share.number == 1 for share in shares)


@dataclass(frozen=True)
class Marker:
    """What a share's folder holds.

    Attributes:
        held: The shares of which every byte is there.
        pending: Those whose download has begun.
    """

    hub_id: str
    commit: str
    held: frozenset[Share] = frozenset()
    pending: frozenset[Share] = frozenset()

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for an ordinary folder, or a GGUF file."""
        path = folder / MARKER_FILE
        if not is_present(path):
            return None
        record = read_json(path)
        if record.get("version") != _VERSION:
            raise CheckpointError(f"{path} is not of version {_VERSION}: upgrade colibri")
        try:
            held, pending = parse_shares(record["held"]), parse_shares(record["pending"])
            return cls(str(record["model"]), str(record["commit"]), held, pending)
        except (KeyError, TypeError, InputError):
            raise CheckpointError(f"{path} is damaged: it does not say what is held") from None

    def write(self, folder: Path) -> None:
        record = {
            "version": _VERSION,
            "model": self.hub_id,
            "commit": self.commit,
            "held": spell_shares(self.held),
            "pending": spell_shares(self.pending),
        }
        with replacing(folder / MARKER_FILE) as file:
            file.write(json.dumps(record, indent=2).encode() + b"\n")

    @property
    def name(self) -> str:
        """As in "share 2-3/4"."""
        return f"share {' and '.join(spell_shares(self.held or self.pending))}"

    @property
    def pull_command(self) -> str:
        shares = spell_shares(self.pending or self.held)
        return " ".join(["colibri pull", self.hub_id, *(f"--share {one}" for one in shares)])


def usable_marker(path: Path) -> Marker | None:
    """As `Marker.read`, but the folder must hold at least one whole share."""
    marker = Marker.read(path)
    if marker and not marker.held:
        raise CheckpointError(
            f"{path} is an unfinished download of {marker.name}: "
            f"finish it with `{marker.pull_command}`"
        )
    return marker


def held_experts(path: Path, count: int) -> Sequence[int]:
    """The ids, in order, that the model at `path` has of a layer with `count` experts."""
    marker = usable_marker(path)
    return experts_of(marker.held, count) if marker else range(count)


def holds_trunk(path: Path) -> bool:
    marker = usable_marker(path)
    return marker is None or has_trunk(marker.held)


def require_whole(path: Path) -> None:
    """For whatever would read the holes of a share as weights."""
    if marker := usable_marker(path):
        command = "start" if has_trunk(marker.held) else "join ADDRESS"
        raise CheckpointError(
            f"{path} holds only {marker.name} of {marker.hub_id}, for one machine of a cluster: "
            f"use it with `colibri cluster {command} MODEL`, or fetch the whole model with "
            f"`colibri pull {marker.hub_id}`"
        )
