"""The rates at which the heads of a linear attention forget."""

import math

import numpy as np
from numpy.typing import NDArray

from colibri_py.errors import CheckpointError
from colibri_py.weights.manifest import Array
from colibri_py.weights.sources.gguf.tensors import LazyFloats
from colibri_py.weights.sources.gguf.translation import Translation


def log_rates(translation: Translation, array: Array) -> LazyFloats:
    """`A_log`, which is stored as `-exp(A_log)`."""
    tensors, name = translation.tensors, translation.needed_name(array.name)
    is_padded = array.leading and math.prod(tensors.shape(name)) > array.shape[0]
    stored = tensors.floats(name, tensors.shape(name) if is_padded else array.shape)

    def read() -> NDArray[np.float32]:
        rates = -stored().ravel()[: array.shape[0]].astype(np.float64)
        if (rates < 0).any():
            raise CheckpointError(f"{tensors.path}: tensor {name} must have no positive values")
        logs = np.log(np.maximum(rates, np.finfo(np.float32).tiny))
        return np.asarray(logs, np.float32)

    return read
