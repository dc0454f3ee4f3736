"""Bytes and products from upstream's converters and kernels, and from Kimi K3's real weights."""

import json

import numpy as np
import pytest

from colibri_py import ops
from colibri_py.ops import Format
from tests.ops.bounds import assert_within
from tests.ops.matrices import decoded

DTYPES = {"F32": np.float32, "U8": np.uint8, "I8": np.int8}


def read_cases(golden, format):
    """Each case's tensors by their short names, with its columns `I` and its group size `gs`."""
    data = (golden / "formats" / f"fmt{format:d}.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    cases = {case["name"]: case for case in json.loads(header.pop("__metadata__")["cases"])}
    for name, entry in header.items():
        case, _, field = name.rpartition(".")
        if case in cases:
            begin, end = entry["data_offsets"]
            values = np.frombuffer(data[start + begin : start + end], DTYPES[entry["dtype"]])
            cases[case][field] = values.reshape(entry["shape"])
    assert cases
    return cases.values()


def stored(case, format):
    return ops.Weights(format, case["q"], case.get("qs"), cols=case["I"], group=case["gs"] or 0)


@pytest.mark.parametrize("format", range(9))
def test_decoding_and_products(golden, format, exact_backend):
    for case in read_cases(golden, format):
        weights = stored(case, format)
        np.testing.assert_array_equal(ops.dequantize(weights), case["deq"])
        bound = 1e-6 * np.abs(case.get("x_rot", case["x"])) @ np.abs(case["deq"]).T
        assert_within(ops.matmul(case["x"], weights, backend=exact_backend), case["y"], bound)


@pytest.mark.parametrize("format", [1, 2, 3, 4, 5])
def test_quantizers_give_the_same_bytes(golden, format):
    for case in read_cases(golden, format):
        weights = ops.quantize(case["w"], format, group=case["gs"] or 0)
        np.testing.assert_array_equal(weights.codes, case["q"])
        np.testing.assert_array_equal(weights.scales.ravel(), case["qs"].ravel())


@pytest.mark.parametrize("format", [2, 3, 5, 8])
def test_the_reference_decoders(golden, format):
    for case in read_cases(golden, format):
        values = decoded(stored(case, format)).astype(np.float32)
        np.testing.assert_array_equal(values, case["deq"])


def test_the_lattice_rotation_and_encoder(golden):
    for case in read_cases(golden, Format.LATTICE):
        assert_within(ops.rotate(case["x"]), case["x_rot"], 1e-5)
        rotated = ops.rotate(case["w"])
        ours = np.linalg.norm(ops.dequantize(ops.quantize(case["w"], Format.LATTICE)) - rotated)
        theirs = np.linalg.norm(case["deq"] - rotated)
        # Upstream's relative error is known to three decimals.
        assert ours <= theirs + 0.0005 * np.linalg.norm(case["w"])


def test_real_mxfp4_weights(golden):
    with np.load(golden / "kimi-k3-real" / "mxfp4_sample.npz") as sample:
        codes, scales, values = sample["weight_packed"], sample["weight_scale"], sample["values"]
    weights = ops.Weights(Format.MXFP4, codes, scales, cols=values.shape[1])
    np.testing.assert_array_equal(ops.dequantize(weights), values)
