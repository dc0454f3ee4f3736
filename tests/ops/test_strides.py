"""A matrix whose rows of codes and rows of scales take turns in memory."""

import numpy as np
import pytest

from colibri_py import InputError, ops
from colibri_py._native import Format, Matrix, MatrixLayout
from colibri_py.ops.call import Call
from colibri_py.ops.matrices import pack
from colibri_py.runtime.backend import round_up
from tests.ops.blocks import AFFINE
from tests.ops.bounds import assert_same_bits, normal
from tests.ops.matrices import DISTINCT_FORMATS, format_name, random_weights


def interleaved(backend, weights):
    """The gaps hold 0xFF, which is a NaN in most formats."""
    layout, packed = pack(weights)
    code_bytes, scale_bytes = layout.code_row_bytes, layout.scale_row_bytes
    stride = code_bytes + round_up(scale_bytes, 16) + 16
    rows = np.full((layout.rows, stride), 0xFF, np.uint8)
    for source, target, size in (0, 0, code_bytes), (layout.scales, code_bytes, scale_bytes):
        plane = packed[source:][: layout.rows * size]
        rows[:, target : target + size] = plane.reshape(layout.rows, size)
    buffer = backend.buffer(rows.size)
    backend.write_bytes(buffer, 0, rows)
    return Matrix(buffer, layout.placed(0, code_bytes).strided(stride, stride))


@pytest.mark.parametrize("format", sorted({*DISTINCT_FORMATS} - {*AFFINE}), ids=format_name)
def test_strides_change_no_bit_of_a_product(backend, rng, format):
    weights = random_weights(rng, format, 18, 256)
    matrix = interleaved(backend, weights)
    for rows in 2, 10:
        x = normal(rng, rows, 256)
        call = Call("matmul", backend)
        product = call.result(call.g.matmul(call.upload(x), matrix, heads=2), rows, 9)
        assert_same_bits(product, ops.matmul(x, weights, heads=2, backend=backend))


@pytest.mark.parametrize("strides", [(16, 4), (40, 4), (32, 2), (32, 5), (2**31, 4)])
def test_rows_that_would_overlap_or_be_misaligned_are_refused(strides):
    with pytest.raises(InputError, match="need a stride of"):
        MatrixLayout.packed(Format.Q4, 2, 64).strided(*strides)
