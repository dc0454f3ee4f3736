import numpy as np
import pytest

from tests.support.backends import BACKEND_MAKERS


@pytest.fixture(params=BACKEND_MAKERS)
def make_backend(request):
    return BACKEND_MAKERS[request.param]


@pytest.fixture
def exact_backend(make_backend):
    yield from _must_be_used(make_backend(exact=True))


@pytest.fixture
def fast_backend(make_backend):
    yield from _must_be_used(make_backend(exact=False))


@pytest.fixture(params=["exact", "fast"])
def backend(request, make_backend):
    """For what holds in both kinds of arithmetic."""
    yield from _must_be_used(make_backend(exact=request.param == "exact"))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def _must_be_used(backend):
    """A test that forgot to pass its backend on would be testing the default one."""
    before = backend.counters()
    yield backend
    assert backend.counters() != before, "nothing ran on the backend under test"
