import pytest

from tests.ops.bounds import assert_same_bits
from tests.ops.cases import EVERY_OPERATION
from tests.support.backends import canonical_backend


@pytest.mark.parametrize("name", EVERY_OPERATION)
def test_exact_bits_are_the_same_on_every_backend(name, exact_backend):
    operation = EVERY_OPERATION[name]
    assert_same_bits(operation(backend=exact_backend), operation(backend=canonical_backend()))
