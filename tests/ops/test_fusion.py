"""A GPU takes neighbouring operations in one launch, and changes no bit of any of their results."""

import numpy as np
import pytest

from colibri_py._native import PageType
from colibri_py.ops import cpu_backend
from colibri_py.ops.call import Call
from colibri_py.runtime.backend import gpu_backend
from colibri_py.selfcheck import chains
from tests.ops.bounds import assert_same_bits, normal
from tests.support.backends import canonical_backend, each_gpu

pytestmark = each_gpu


@pytest.mark.parametrize(
    ("top_k", "cols", "launches"),
    [(1, 8, 1), (9, 520, 1), (3, 4096, 1), (2, 8192, 2), (2, 8200, 3)],
)
def test_sum_and_norm(rng, gpu, top_k, cols, launches):
    shapes = (2 * top_k, cols), (2, top_k), (2, cols), (1, cols)
    inputs, backend = [normal(rng, *shape) for shape in shapes], gpu_backend(gpu)
    actual = chains.sum_and_norm(*inputs, backend=backend)
    assert_same_bits(actual, chains.sum_and_norm(*inputs, backend=canonical_backend()))
    assert backend.counters()["kernel_launches"] == launches


@pytest.mark.parametrize("page_type", [PageType.FLOAT32, PageType.HALF], ids=["float32", "half"])
@pytest.mark.parametrize(("heads", "dim", "value"), [(3, 8, 1), (17, 128, 1), (1, 24, 7e4)])
def test_norm_rope_and_write(rng, gpu, page_type, heads, dim, value):
    keys, values = normal(rng, 2, 4, heads, dim)
    values[3, 0, -1] = value
    caches, backend = normal(rng, 2, heads, 256, 2 * dim), gpu_backend(gpu)
    inputs = caches, keys, values, normal(rng, 1, heads * dim), [127, 3]
    actual = chains.cache_keys(*inputs, page_type=page_type, backend=backend)
    assert_same_bits(actual, chains.cache_keys(*inputs, page_type=page_type, backend=cpu_backend()))
    assert np.isnan(actual[-1]) == (value > 1 and page_type is PageType.HALF)
    assert backend.counters()["kernel_launches"] == 1


def test_a_result_that_overwrites_an_input_is_not_fused(rng, gpu):
    """The norm's first row lands on the second row of the sum's input."""
    inputs = normal(rng, 3, 64), normal(rng, 2, 64), normal(rng, 1, 64)

    def run(backend):
        call = Call("add", backend)
        shared, y, weight = map(call.upload, inputs)
        added = call.g.add(shared.row_range(0, 2), y)
        call.g.recording.rms_norm(added, weight, 1e-5, shared.row_range(1, 2))
        return call.result(shared, 3, 64)

    backend = gpu_backend(gpu)
    assert_same_bits(run(backend), run(canonical_backend()))
    assert backend.counters()["kernel_launches"] == 2
