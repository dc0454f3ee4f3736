"""Vulkan lets a device round these as it likes, so the kernels have their own versions."""

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops.call import Call
from tests.ops.bounds import assert_same_bits
from tests.support.backends import canonical_backend, needs_gpu

pytestmark = needs_gpu("vulkan")

LIMITS = np.finfo(np.float32)
EDGES = np.float32([0, 1e-45, 1e-39, LIMITS.tiny, 1, LIMITS.max, np.inf, np.nan])


@pytest.fixture
def gpu():
    backend = ops.gpu_backend("vulkan", exact=True)
    yield backend
    assert backend.counters()["kernel_launches"] > 0


def floats(random_count):
    """Of both signs: the edges, those around powers of two and their roots, and any bits."""
    centres = np.float32([1, 2**0.5, 3**0.5, 6**0.5, 2.0**-63, 2.0**64, 2.0**-126]).view(np.int32)
    around = (centres[:, None] + np.arange(-16, 17, dtype=np.int32)).view(np.float32)
    any_bits = np.random.default_rng(0).integers(1 << 32, size=random_count, dtype=np.uint32)
    return np.concatenate([EDGES, -EDGES, around.ravel(), any_bits.view(np.float32)])


def assert_same_numbers(actual, expected):
    """IEEE leaves the bits of a NaN open."""
    assert_same_bits(*(np.where(np.isnan(x), np.float32(np.nan), x) for x in (actual, expected)))


def flushed(x):
    return np.where(np.abs(x) < LIMITS.tiny, np.copysign(np.float32(0), x), x)


@pytest.mark.parametrize("epsilon", [0, 1e-5, 2.0**-23])
def test_a_norm_has_the_quotients_and_the_root_of_ieee(gpu, epsilon):
    """A row has one number and two zeros, so that no order of sums matters."""
    rows = np.pad(floats(2000)[:, None], [(0, 0), (0, 2)])
    with np.errstate(all="ignore"):
        x = flushed(rows[:, 0])
        mean = flushed(flushed(x * x) / np.float32(3))
        expected = flushed(x * (1 / np.sqrt(mean + np.float32(epsilon))))
    assert_same_numbers(ops.rms_norm(rows, np.ones(3), epsilon, backend=gpu)[:, 0], expected)


@pytest.mark.parametrize("divisor", [3, 25, 1 + 2.0**-23, 2 - 2.0**-23, 0.7, 1.3e-37, 2.9e38])
def test_quotients_of_any_size_are_those_of_the_cpu(gpu, divisor):
    """A small quotient passes through the tanh with all its bits."""
    x = floats(100_000)
    x = x[~np.isinf(x)]  # Mesa 22 folds the product by zero that should make these NaN

    def clamped(backend):
        call = Call("soft_clamp", backend)
        return call.result(call.g.clamp(call.upload(x), divisor, soft=True), *x.shape)

    assert_same_numbers(clamped(gpu), clamped(canonical_backend()))


@pytest.mark.parametrize("sign", [1, -1])
def test_an_fma_rounds_once(gpu, sign):
    """The product is just under half a step of the addend. Even float64 rounds the sum to a tie."""
    addends = np.random.default_rng(0).uniform(1.25, 1.75, 1000).astype(np.float32)
    addends[::2] *= -1
    factor, y = sign * (1 + 2.0**-23), np.full_like(addends, 2.0**-24 - 2.0**-47)
    assert ((addends + factor * y.astype(np.float64)).astype(np.float32) != addends).any()

    call = Call("add", gpu)
    total = call.g.add(call.upload(addends), call.upload(y), factor)
    assert_same_bits(call.result(total, *addends.shape), addends)


def test_only_fast_arithmetic_takes_the_devices_own_quotients(gpu):
    """Lavapipe divides as the CPU does, but the probe can tell only with a true fma.

    It also flushes its quotients itself, so only a card that keeps denormals tries our flush.
    """
    fast = ops.gpu_backend("vulkan")
    facts = fast.facts()
    if facts["kind"] == "software" and facts["fuses_fma"] == "yes":
        assert facts["own_quotients"] == "yes"
    assert gpu.facts()["own_quotients"] == "no"
    # The sigmoid of the first two is a denormal, which x would lift into sight.
    x = np.float32([-1e30, -200, -87, 0.3])
    for backend in fast, gpu:
        actual = ops.silu_gate(x, np.ones(4), backend=backend)
        assert_same_bits(actual, ops.silu_gate(x, np.ones(4), backend=canonical_backend()))
