"""Which tensors a model needs, and which of them its files lack."""

from collections.abc import Callable, Iterator
from functools import partial

from colibri_py.errors import CheckpointError
from colibri_py.memory.footprint import Footprint
from colibri_py.weights.config import Config
from colibri_py.weights.config_store import ConfigStore
from colibri_py.weights.matrices import Precision
from colibri_py.weights.store import WeightStore

AS_STORED = 16  # the bits at which nothing is converted


def needed_weights(config: Config, files: WeightStore | None) -> ConfigStore:
    """A store that the model has asked for each of its weights."""
    asked = ConfigStore(config, files)
    Footprint(config, asked, AS_STORED, context=1)
    return asked


def tensor_problems(config: Config, files: WeightStore) -> list[str]:
    """A line for each tensor that is missing, or of the wrong shape or type."""
    problems = {}  # ordered and without repeats: one tensor may hold all of a layer's experts
    for lookup in _lookups(needed_weights(config, files), files):
        try:
            lookup()
        except CheckpointError as error:
            problems[str(error)] = True
    return list(problems)


def _lookups(asked: ConfigStore, files: WeightStore) -> Iterator[Callable[[], object]]:
    for name, shape in asked.tensors.items():
        yield partial(files.floats, name, shape)
    for name, length in asked.vectors.items():
        yield partial(files.leading_floats, name, length)
    for parts in asked.matrices:
        for part in parts:
            yield partial(files.matrix_layout, [part], AS_STORED, Precision.ORDINARY)
    for count, parts_of in asked.expert_layers.values():
        for expert in range(count):
            for part in parts_of(expert):
                yield partial(files.matrix_layout, [part], AS_STORED, Precision.ORDINARY)
