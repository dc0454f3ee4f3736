"""Generated checkpoints against the float64 reference."""

import pytest

from colibri_py.runtime.backend import Memory
from tests.engine import running
from tests.engine.running import (
    assert_close,
    assert_traces_agree,
    load,
    prefill_then_decode,
    prompt,
)
from tests.models.dequantized import write_dequantized
from tests.reference import granite, kimi_k3
from tests.support.tiny_models import write_granite, write_k3

K3 = write_k3, kimi_k3.forward
GRANITE = write_granite, granite.forward
VARIANTS = {
    "k3": (*K3, {}),
    "k3 pruned": (*K3, {"experts": [12, 5, 9, 4]}),
    "k3 scattered": (*K3, {"scatter_experts": True}),
    "k3 top-1": (*K3, {"num_experts_per_token": 1}),
    "k3 scaled routing": (*K3, {"moe_renormalize": False, "routed_scaling_factor": 2.5}),
    "k3 other layers": (*K3, {"moe_layer_freq": 2, "attn_res_block_size": 3}),
    "granite": (*GRANITE, {}),
    "granite untied": (*GRANITE, {"tie_word_embeddings": False, "num_key_value_heads": 4}),
}
# A value is rounded to half once, and a key's rounding counts twice in the softmax.
HALF_PAGES_BOUND = 3 * 2.0**-11
each_family = pytest.mark.parametrize(("write", "reference"), [K3, GRANITE], ids=["k3", "granite"])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_layer_in_prefill_and_the_logits_in_decode(tmp_path, variant):
    write, reference, options = VARIANTS[variant]
    folder, ids = write(tmp_path, **options), prompt(19)
    expected = reference(folder, ids)

    assert_traces_agree(running.trace(load(folder), ids), expected)
    for expert_cache in None, 0:
        engine = load(folder, expert_cache=expert_cache)
        assert_close(prefill_then_decode(engine, ids, decoded=12), expected["logits"])


@each_family
def test_a_prompt_longer_than_a_tile(tmp_path, write, reference):
    folder, ids = write(tmp_path), prompt(Memory.tile_rows + 21)
    expected = reference(folder, ids)["logits"]
    engine = load(folder)
    assert_close(prefill_then_decode(engine, ids), expected)

    engine.reset()
    engine.forward(ids[:3])  # so that the tiles do not start at position 0
    assert_close(engine.forward(ids[3:]), expected[-1:])


@each_family
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("bits", [16, 32])
def test_float_weights_lose_nothing(tmp_path, write, reference, bits, exact):
    """Only the first sublayer is compared in fast, as MXFP4 experts round their inputs."""
    folder, ids = write(tmp_path), prompt(9)
    name = "logits" if exact else "layer.0.att"
    actual = running.trace(load(folder, bits=bits, exact=exact), ids)
    reads_half_pages = not exact and write is write_granite  # K3 starts with KDA
    bound = HALF_PAGES_BOUND if reads_half_pages else running.FLOAT32_BOUND
    assert_close(actual[name], reference(folder, ids)[name], name, bound)


@each_family
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_equals_the_reference_on_dequantized_weights(tmp_path, write, reference, bits):
    folder, ids = write(tmp_path / "stored"), prompt(19)
    expected = reference(write_dequantized(folder, tmp_path / "dequantized", bits), ids)
    engine = load(folder, bits=bits)

    assert_traces_agree(running.trace(engine, ids), expected)
    engine.reset()
    assert_close(prefill_then_decode(engine, ids), expected["logits"])
