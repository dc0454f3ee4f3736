"""Write safetensors files of random tensors, drawing one at a time so that large ones fit."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ITEM_BYTES = {"F32": 4, "U32": 4, "BF16": 2, "F16": 2, "U8": 1}
MXFP4_RMS = 2.93  # of the sixteen values that a code can stand for


class Recipe(NamedTuple):
    """A tensor yet to be drawn. `draw` gives float32 values, or the bytes of a U8 tensor."""

    dtype: str
    shape: tuple[int, ...]
    draw: Callable[[np.random.Generator], NDArray[Any]]


Recipes = dict[str, Recipe]


def normal(*shape: int, mean: float = 0, spread: float = 1, dtype: str = "BF16") -> Recipe:
    def draw(rng: np.random.Generator) -> NDArray[np.float32]:
        values = rng.standard_normal(shape, np.float32)
        values *= spread
        values += mean
        return values

    return Recipe(dtype, shape, draw)


def matrix(*shape: int, gain: float = 1) -> Recipe:
    """A matrix, or a stack of them, whose outputs are about `gain` times its inputs."""
    return normal(*shape, spread=gain / math.sqrt(shape[-1]))


def norm_weight(width: int, dtype: str = "BF16") -> Recipe:
    """Near one, but far enough from it that a forgotten weight shows."""
    return normal(width, mean=1, spread=0.2, dtype=dtype)


def mxfp4_matrix(rows: int, columns: int, gain: float) -> Recipes:
    """The two tensors of an MXFP4 matrix, with a gain as for `matrix`."""
    exponent = 127 + round(math.log2(gain / (MXFP4_RMS * math.sqrt(columns))))
    return {
        "weight_packed": _uniform_bytes((rows, columns // 2), 0, 255),
        "weight_scale": _uniform_bytes((rows, columns // 32), exponent - 1, exponent + 1),
    }


def prefixed(prefix: str, recipes: Recipes) -> Recipes:
    return {f"{prefix}.{name}": recipe for name, recipe in recipes.items()}


def safetensors_header(
    recipes: Mapping[str, Recipe], order: Callable[[str], str] = str
) -> tuple[bytes, list[str], int]:
    """The bytes that open the file, the tensors' order in it, and their bytes.

    As in published files, wider dtypes come first, and then names decide (by the key `order`).
    """
    names = sorted(recipes, key=lambda name: (-ITEM_BYTES[recipes[name].dtype], order(name)))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name in names:
        dtype, shape, _ = recipes[name]
        nbytes = math.prod(shape) * ITEM_BYTES[dtype]
        offsets = [position, position + nbytes]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        position += nbytes
    text = json.dumps(header, separators=(",", ":"))
    text = text.ljust(math.ceil(len(text) / 8) * 8)
    return len(text).to_bytes(8, "little") + text.encode(), names, position


def write_safetensors(
    path: Path, recipes: Mapping[str, Recipe], seed: int, order: Callable[[str], str] = str
) -> int:
    """Write the tensors and return their bytes. Their values follow from `seed` and their names."""
    header, names, data_bytes = safetensors_header(recipes, order)
    with path.open("wb") as file:
        file.write(header)
        for name in names:
            values = recipes[name].draw(np.random.default_rng([seed, *name.encode()]))
            if recipes[name].dtype == "BF16":
                values = (values.view(np.uint32) >> 16).astype(np.uint16)
            file.write(values.data)
    return data_bytes


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _uniform_bytes(shape: tuple[int, ...], low: int, high: int) -> Recipe:
    return Recipe("U8", shape, lambda rng: rng.integers(low, high, shape, np.uint8, endpoint=True))
