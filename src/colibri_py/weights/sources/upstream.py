"""The formats in the containers of upstream colibri, which follow from sizes and from stamps."""

from enum import IntEnum
from math import ceil
from pathlib import Path

from colibri_py.errors import CheckpointError
from colibri_py.files import parse_json

SCALES_SUFFIX = ".qs"
FP8_BLOCK = 128  # rows and columns for one scale
INT3_GROUP = 64
LATTICE_BLOCK = 256

_INT3_GROUP_BYTES = 24
_LATTICE_BLOCK_BYTES = 98
_INT4_GROUPS = (16, 32, 48, 64, 96, 128, 192, 256)
_STAMP_KEY = "colibri.fmt"
_MOST_STAMPS = 4096
_ENTROPY_CODED = "int4-rans256-g0"


class Numbered(IntEnum):
    F32 = 0
    INT8_ROW = 1
    INT4_ROW = 2
    INT2_ROW = 3
    INT4_GROUPED = 4
    INT3_G64 = 5
    E8_IQ3_LATTICE = 6
    FP8_E4M3_B128 = 8

    @property
    def stamp(self) -> str:
        return self.name.lower().replace("_", "-")


Stamps = dict[str, Numbered]  # by tensor name
_BY_STAMP = {number.stamp: number for number in Numbered}


def add_stamps(stamps: Stamps, path: Path, metadata: object) -> None:
    """Note the formats that a file states, which may be those of tensors in other files."""
    if not isinstance(metadata, dict) or _STAMP_KEY not in metadata:
        return
    try:
        stated = parse_json(path, metadata[_STAMP_KEY]).items()
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise CheckpointError(f"{path} is damaged: its {_STAMP_KEY} cannot be read") from None
    for name, stamp in stated:
        if stamp == _ENTROPY_CODED:
            raise CheckpointError(
                f"{path}: tensor {name} is entropy-coded ({stamp}), which colibri cannot read: "
                "download the plain int4 container"
            )
        if not isinstance(stamp, str) or stamp not in _BY_STAMP:
            raise CheckpointError(f"{path} stamps tensor {name} with the unknown format {stamp}")
        if stamps.setdefault(name, _BY_STAMP[stamp]).stamp != stamp:
            raise CheckpointError(
                f"{path} stamps tensor {name} as {stamp}, but another shard as {stamps[name].stamp}"
            )
    if len(stamps) > _MOST_STAMPS:
        raise CheckpointError(f"{path} brings the stamped tensors to more than {_MOST_STAMPS}")


def infer_format(
    origin: str, shape: tuple[int, int], code_bytes: int, scale_bytes: int, stamp: Numbered | None
) -> Numbered:
    """An error starts with `origin`, which names the tensor."""
    rows, cols = shape
    matches = _matches(rows, cols, code_bytes, scale_bytes)
    if not matches:
        if (code_bytes, scale_bytes) == (rows * cols, _fp8_blocks(rows, cols)):
            raise CheckpointError(f"{origin} is FP8 with one-byte scales, but they must be F32")
        raise CheckpointError(
            f"{origin} has {code_bytes:,} bytes and {scale_bytes:,} of scales, "
            f"which fit no format at the configuration's shape {list(shape)}"
        )
    names = " or ".join(match.stamp for match in matches)
    if stamp is not None:
        if stamp not in matches:
            raise CheckpointError(f"{origin} is stamped {stamp.stamp}, but its sizes say {names}")
        return stamp
    if len(matches) > 1 and Numbered.E8_IQ3_LATTICE in matches:
        raise CheckpointError(f"{origin} may be {names}, and no stamp says which")
    return matches[0]


def int4_group(rows: int, cols: int, scale_bytes: int) -> int:
    """The least group that takes so many scales, or 0."""
    fitting = (group for group in _INT4_GROUPS if scale_bytes == 4 * rows * ceil(cols / group))
    return next((group for group in fitting if group <= cols), 0)


def _matches(rows: int, cols: int, code_bytes: int, scale_bytes: int) -> list[Numbered]:
    """In upstream's order of preference. The first rule that fits the codes is the only one."""
    matches = []
    by_row = scale_bytes == 4 * rows
    int3_groups = rows * ceil(cols / INT3_GROUP)
    if scale_bytes == 4 and code_bytes == _LATTICE_BLOCK_BYTES * rows * ceil(cols / LATTICE_BLOCK):
        matches.append(Numbered.E8_IQ3_LATTICE)
    if code_bytes == rows * cols:
        if by_row:
            matches.append(Numbered.INT8_ROW)
        if scale_bytes == 4 * _fp8_blocks(rows, cols):
            matches.append(Numbered.FP8_E4M3_B128)
    elif matches:
        return matches
    elif code_bytes == rows * ceil(cols / 2):
        if by_row:
            matches.append(Numbered.INT4_ROW)
        elif int4_group(rows, cols, scale_bytes):
            matches.append(Numbered.INT4_GROUPED)
    elif code_bytes == rows * ceil(cols / 4):
        if by_row:
            matches.append(Numbered.INT2_ROW)
    elif (code_bytes, scale_bytes) == (_INT3_GROUP_BYTES * int3_groups, 4 * int3_groups):
        matches.append(Numbered.INT3_G64)
    return matches


def _fp8_blocks(rows: int, cols: int) -> int:
    return ceil(rows / FP8_BLOCK) * ceil(cols / FP8_BLOCK)
