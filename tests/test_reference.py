"""The first link of the chain of trust: the NumPy reference against outside sources."""

import json

import numpy as np
import pytest
from gguf.quants import IQ3_XXS, MXFP4
from numpy.testing import assert_allclose, assert_array_equal

from tests.reference import formats, granite, kimi_k3, operations
from tests.reference.weights import read_safetensors

# The other side computes in float32. This is a tenth of what the engine is allowed, so that the
# reference's own distance from the truth cannot use up that allowance.
FLOAT32_BOUND = 1e-5

DECODERS = {
    0: lambda case: formats.decode_f32(case["q"]),
    1: lambda case: formats.decode_int8(case["q"], case["qs"]),
    4: lambda case: formats.decode_int4(case["q"], case["qs"], case["I"], case["gs"]),
    6: lambda case: formats.decode_lattice(case["q"]),
    7: lambda case: formats.decode_mxfp4(case["q"], case["qs"], case["I"]),
}
QUANTIZERS = {
    1: lambda case: formats.quantize_int8(case["w"]),
    4: lambda case: formats.quantize_int4(case["w"], case["gs"]),
}


def assert_rows_agree(actual, expected, name):
    assert actual.shape == expected.shape, name
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() <= FLOAT32_BOUND, name


def format_cases(golden, number):
    tensors, metadata = read_safetensors(golden / "formats" / f"fmt{number}.safetensors")
    cases = json.loads(metadata["cases"])
    assert cases
    for case in cases:
        prefix = case["name"] + "."
        yield case | {name.removeprefix(prefix): value for name, value in tensors.items()}


@pytest.mark.parametrize("number", DECODERS)
def test_decoders_give_the_golden_values(golden, number):
    for case in format_cases(golden, number):
        assert_array_equal(DECODERS[number](case).astype(np.float32), case["deq"], case["name"])


@pytest.mark.parametrize("number", QUANTIZERS)
def test_quantizers_give_the_golden_bytes(golden, number):
    for case in format_cases(golden, number):
        packed, scales = QUANTIZERS[number](case)
        assert_array_equal(packed, case["q"], case["name"], strict=True)
        assert_array_equal(scales.ravel(), case["qs"].ravel(), case["name"], strict=True)


def test_rotation_gives_the_golden_values(golden):
    for case in format_cases(golden, 6):
        assert_allclose(formats.rotate(case["x"]), case["x_rot"], rtol=0, atol=1e-5)


def test_mxfp4_decodes_real_kimi_k3_bytes(golden):
    with np.load(golden / "kimi-k3-real" / "mxfp4_sample.npz") as sample:
        decoded = formats.decode_mxfp4(sample["weight_packed"], sample["weight_scale"])
        assert_array_equal(decoded, sample["values"])


def test_lattice_blocks_are_ggufs_with_the_scale_last_and_halved():
    blocks = np.random.default_rng(0).integers(0, 256, (4, 98), np.uint8)
    blocks[:, 96:] = np.array([[0.5], [3e-3], [2.5e-5], [0]], "<f2").view(np.uint8)  # one subnormal
    expected = IQ3_XXS.dequantize(np.roll(blocks, 2, axis=1)) / 2
    assert_array_equal(formats.decode_lattice(blocks), expected)


def test_mxfp4_blocks_are_ggufs_with_the_nibbles_reordered():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 16, (8, 32), np.uint8)
    exponents = rng.integers(100, 140, (8, 1), np.uint8)
    expected = MXFP4.dequantize(np.hstack([exponents, codes[:, :16] | codes[:, 16:] << 4]))
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    assert_array_equal(formats.decode_mxfp4(packed, exponents), expected)


@pytest.mark.parametrize("columns", [256, 768, 3584, 65536])
def test_rotation_keeps_dot_products(columns):
    x = np.random.default_rng(0).standard_normal((3, columns))
    rotated = formats.rotate(x)
    assert not np.allclose(rotated, x)
    assert_allclose(rotated @ rotated.T, x @ x.T)


def test_rope_by_neighbours_is_a_complex_product():
    x = np.random.default_rng(0).standard_normal((3, 2, 4))
    positions = np.array([0, 5, 1000])
    turns = np.exp(1j * positions[:, None, None] * np.array([1, 0.1]))
    expected = (x.view(np.complex128) * turns).view(np.float64)
    assert_allclose(operations.rope_neighbours(x, positions, theta=100), expected)


def test_attention_takes_its_rows_as_the_last_positions():
    q, k, v = np.random.default_rng(0).standard_normal((3, 6, 2, 8))
    assert_allclose(operations.attention(q[4:], k, v, 0.3), operations.attention(q, k, v, 0.3)[4:])


def test_routers_break_ties_by_the_lowest_id():
    logits = np.array([[0.0, 1.0, 1.0, 2.0, 1.0]])
    assert operations.route_softmax(logits, 2)[0].tolist() == [[1, 3]]
    assert operations.route_sigmoid(logits, np.zeros(5), 2)[0].tolist() == [[1, 3]]


@pytest.fixture
def k3_golden(golden):
    folder = golden / "kimi-k3-tiny"
    prompts = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["prompts"]
    with np.load(folder / "expected.npz") as expected:
        yield folder, {prompt["name"]: prompt for prompt in prompts}, expected


@pytest.mark.parametrize("name", ["one", "short", "long"])
def test_kimi_k3_gives_the_golden_logits_and_tokens(k3_golden, name):
    folder, prompts, expected = k3_golden
    ids, greedy = prompts[name]["ids"], prompts[name]["greedy_ids"]
    logits = kimi_k3.forward(folder, ids + greedy[:-1])["logits"]
    assert_rows_agree(logits[: len(ids)], expected[f"{name}.logits"], "prompt")
    assert_rows_agree(logits[len(ids) - 1 :], expected[f"{name}.greedy_logits"], "continuation")
    assert logits[len(ids) - 1 :].argmax(axis=1).tolist() == greedy


def test_kimi_k3_gives_the_golden_tensors_of_every_layer(k3_golden):
    folder, prompts, expected = k3_golden
    results = kimi_k3.forward(folder, prompts["short"]["ids"])
    recorded = {name.removeprefix("short.") for name in expected if name.startswith("short.")}
    assert set(results) == recorded - {"greedy_logits"}
    for name, actual in results.items():
        assert_rows_agree(actual, expected[f"short.{name}"], name)


def test_granite_agrees_with_transformers(tiny_granite):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_granite, dtype=torch.float32, attn_implementation="eager"
    )
    modules = {"final_norm": model.model.norm}
    for i, layer in enumerate(model.model.layers):
        modules[f"layer.{i}.nrm_attn"] = layer.input_layernorm
        modules[f"layer.{i}.att"] = layer.self_attn.o_proj
        modules[f"layer.{i}.nrm_mlp"] = layer.post_attention_layernorm
        modules[f"layer.{i}.mlp"] = layer.block_sparse_moe
        modules[f"layer.{i}.hidden"] = layer
    outputs = {}
    for module in modules.values():
        module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))

    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, 40).tolist()
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits
    results = granite.forward(tiny_granite, ids)
    assert_rows_agree(results["logits"], logits[0].numpy(), "logits")
    for name, module in modules.items():
        assert_rows_agree(results[name], outputs[module][0].numpy(), name)
