"""Which tensors of a manifest a source lacks."""

from collections.abc import Callable, Iterator
from functools import partial

from colibri_py.errors import CheckpointError
from colibri_py.weights.config import MOST_SIZE
from colibri_py.weights.layouts import blaming
from colibri_py.weights.manifest import Manifest
from colibri_py.weights.source import Source


def tensor_problems(manifest: Manifest, source: Source, most_experts: int = MOST_SIZE) -> list[str]:
    """A line for each tensor that is missing, or of the wrong shape or type."""
    problems = {}  # ordered and without repeats: one tensor may hold all of a layer's experts
    with blaming(source.config):
        for lookup in _lookups(manifest, source, most_experts):
            try:
                lookup()
            except CheckpointError as error:
                problems[str(error)] = True
    return list(problems)


def _lookups(
    manifest: Manifest, source: Source, most_experts: int
) -> Iterator[Callable[[], object]]:
    for array in manifest.arrays():
        yield partial(source.floats, array)
    for part, matrix in manifest.stored_parts():
        yield partial(source.find, part, matrix)
    for experts in manifest.experts:
        for expert in range(min(experts.count, most_experts)):
            for part in experts.parts(expert):
                yield partial(source.find, part, experts)
