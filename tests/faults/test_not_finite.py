"""A NaN or an infinity in a weight is an error that names the layer."""

import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from colibri_py.errors import CheckpointError, ColibriError, ComputeError
from colibri_py.weights.sources.safetensors import read_header
from tests.faults.asking import PROMPT, answer, load, right_answer, stream_the_trunk
from tests.support.tiny_families import write_glm
from tests.support.tiny_models import write_granite, write_k3

LAYER_1 = r"layers\.1\.|layer 1:"


@pytest.fixture(scope="module")
def granite_copy(tiny_granite, tmp_path_factory):
    return shutil.copytree(tiny_granite, tmp_path_factory.mktemp("spoiled") / "granite")


def tensors(folder, *fragments):
    headers = [read_header(path) for path in folder.glob("*.safetensors")]
    found = [tensor for header in headers for tensor in header.values()]
    found = [tensor for tensor in found if all(part in tensor.name for part in fragments)]
    assert found
    return found


def encoded(value, dtype):
    as_float = np.float32(value).tobytes()
    return {"F32": as_float, "BF16": as_float[2:], "U8": b"\xff"}[dtype]  # U8: MXFP4's NaN scale


@contextmanager
def spoiled(chosen, value):
    """With `value` as the first of each tensor, or of each expert in a stack."""
    originals = {path: path.read_bytes() for path in {tensor.path for tensor in chosen}}
    for tensor in chosen:
        count = tensor.shape[0] if len(tensor.shape) == 3 else 1
        with tensor.path.open("r+b") as file:
            for index in range(count):
                file.seek(tensor.offset + index * tensor.nbytes // count)
                file.write(encoded(value, tensor.dtype))
    try:
        yield
    finally:
        for path, content in originals.items():
            path.write_bytes(content)


@pytest.mark.parametrize("bits", [4, 8, 16, 32])
@pytest.mark.parametrize("part", ["q_proj", "input_layernorm", "router", "input_linear"])
def test_at_any_bits_and_in_either_arithmetic(granite_copy, bits, part):
    for value in np.nan, -np.inf:
        with spoiled(tensors(granite_copy, "layers.1.", part), value):
            for exact in True, False:
                with pytest.raises(ColibriError, match=LAYER_1):
                    right_answer(granite_copy, bits=bits, exact=exact)


@pytest.mark.parametrize("write", [write_k3, write_glm])
def test_an_infinity_in_any_tensor_of_a_layers_trunk(tmp_path, write):
    folder = write(tmp_path)
    for tensor in tensors(folder, "layers.1."):
        if ".experts." not in tensor.name:
            with spoiled([tensor], np.inf), pytest.raises(CheckpointError, match=LAYER_1):
                load(folder, bits=16, exact=False)


@pytest.mark.parametrize("expert_cache", [None, 0])
def test_a_nan_among_the_scales_of_experts(tmp_path, expert_cache):
    folder = write_k3(tmp_path)
    with spoiled(tensors(folder, "layers.1.", "w1.weight_scale"), np.nan):
        for exact in True, False:
            with pytest.raises(ComputeError, match="experts or MLP of layer 1:"):
                right_answer(folder, exact=exact, expert_cache=expert_cache)


def test_an_infinity_that_a_gate_would_cap_in_a_streamed_layer(tmp_path, monkeypatch):
    folder = write_k3(tmp_path, layers=9)
    stream_the_trunk(monkeypatch, folder, 16)
    refused_late = 0
    for tensor in tensors(folder, "shared_experts.gate_proj"):
        with (
            spoiled([tensor], np.inf),
            pytest.raises(CheckpointError, match="gate_proj"),
            load(folder, bits=16) as model,
        ):
            refused_late += 1
            answer(model)
    assert refused_late


def test_a_failed_sequence_is_not_resumed(tmp_path):
    folder = write_granite(tmp_path / "model")
    with spoiled(tensors(folder, "layers.0.", "output_linear"), np.nan):
        with load(folder, bits=16, expert_cache=0, state_dir=tmp_path / "state") as model:
            for _ in range(2):
                with pytest.raises(ComputeError, match="layer 0:"):
                    answer(model, PROMPT * 2)
        assert not list((tmp_path / "state").glob("*.colibri-state"))
