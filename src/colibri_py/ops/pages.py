"""A cache's numbers as the bytes of its pages, in plain NumPy. The kernels are held to this."""

import numpy as np
from numpy.typing import NDArray

from colibri_py._native import PageType
from colibri_py.runtime.state_layout import PAGE_GROUP, PAGE_POSITIONS
from colibri_py.runtime.tensor import Floats

_FLOAT_TYPES = {PageType.FLOAT32: np.float32, PageType.HALF: np.float16}


def encode_heads(entries: Floats, page_type: PageType) -> NDArray[np.uint8]:
    """`[..., 128, entry]` as `[..., bytes]`."""
    parts = (
        _quantize(entries)
        if page_type is PageType.INT8
        else [entries.astype(_FLOAT_TYPES[page_type])]
    )
    flat = (np.ascontiguousarray(part).reshape(*entries.shape[:-2], -1) for part in parts)
    return np.concatenate([part.view(np.uint8) for part in flat], axis=-1)


def decode_heads(stored: NDArray[np.uint8], entry: int, page_type: PageType) -> Floats:
    """`[..., bytes]` as `[..., 128, entry]`."""
    shape = *stored.shape[:-1], PAGE_POSITIONS, -1
    if page_type is not PageType.INT8:
        return stored.view(_FLOAT_TYPES[page_type]).reshape(shape).astype(np.float32)
    codes, scales = np.split(stored, [PAGE_POSITIONS * entry], axis=-1)
    steps = _for_each_number(scales.view(np.float16).reshape(shape), entry)
    with np.errstate(invalid="ignore"):
        return codes.view(np.int8).reshape(shape) * steps


def _quantize(entries: Floats) -> list[NDArray[np.number]]:
    """The codes and the scales."""
    entry = entries.shape[-1]
    with np.errstate(all="ignore"):
        largest = np.maximum.reduceat(np.abs(entries), range(0, entry, PAGE_GROUP), axis=-1)
        scales = (largest / np.float32(127)).astype(np.float16)
        steps = _for_each_number(scales, entry)
        codes = np.clip(np.rint(entries / steps), -127, 127)
    return [np.where(np.isfinite(steps) & (steps > 0), codes, 0).astype(np.int8), scales]


def _for_each_number(scales: NDArray[np.float16], entry: int) -> Floats:
    return np.repeat(scales.astype(np.float32), PAGE_GROUP, axis=-1)[..., :entry]
