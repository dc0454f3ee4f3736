"""Times a GPU's tiles when it is first used, and remembers the winner."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from colibri_py import _native
from colibri_py._native import Format
from colibri_py.errors import CheckpointError
from colibri_py.files import Folder, read_json, replacing
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.timing import busy_seconds, product_step, random_matrix, time_growing
from colibri_py.weights.cache import cache_folder

_WIDTHS = 256, 1024, 4096  # of a square matrix, which meets a quarter as many rows
_BYTES = 50_000_000  # that the widest takes
_ROUNDS = 2


def choose_tile(backend: Backend, cache_dir: Folder | None) -> None:
    """No tile changes a bit, so a choice that is lost or wrong costs only time."""
    if backend.exact or len(backend.tile_sides) < 2 or backend.free_memory() < _BYTES:
        return
    name = hashlib.sha256(backend.description.encode()).hexdigest()[:16]
    path = cache_folder(cache_dir) / "tiles" / f"{name}.json"
    build = Path(_native.__file__).stat().st_mtime_ns
    with suppress(CheckpointError):
        noted = read_json(path)
        if noted.get("build") == build and noted.get("side") in backend.tile_sides:
            return backend.use_tile(int(noted["side"]))
    seconds = time_tiles(backend)
    backend.use_tile(min(seconds, key=seconds.__getitem__))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path, sync=False) as file:
            note = {"gpu": backend.description, "build": build, "side": backend.tile_side}
            file.write(json.dumps(note).encode())


def time_tiles(backend: Backend) -> dict[int, float]:
    """The seconds of one product by the tile's side. They take turns, as a GPU's clock rises."""

    def step_of(width: int) -> Step:
        matrix = random_matrix(backend, Format.Q4, width, width)
        return product_step(backend, width // 4, matrix, steady=True)

    width, _ = time_growing(backend, step_of, _WIDTHS)
    steps = {}
    for side in backend.tile_sides:
        backend.use_tile(side)
        steps[side] = step_of(width)
    rounds = [{side: busy_seconds(backend, steps[side]) for side in steps} for _ in range(_ROUNDS)]
    return {side: min(each[side] for each in rounds) for side in steps}
