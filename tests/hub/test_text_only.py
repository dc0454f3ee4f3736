"""A release holds more than its text model, and only that is fetched."""

import json

import pytest

import colibri_py
from colibri_py.hub.locate import locate
from colibri_py.weights.sources.shards import INDEX_FILE
from tests.hub.test_downloads import FIRST, SECOND, assert_refused_early, in_two_shards
from tests.inputs.using import invoke
from tests.support.mock_hub import HUB_ID, mock_hub
from tests.support.tiny_qwen3_5 import write_qwen3_5_moe

# gpt-oss has its weights twice more, for other engines.
OTHER_COPIES = ("original/config.json", "original/model.safetensors", "metal/model.bin")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen3_5_moe(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def logits(qwen):
    with colibri_py.load(qwen) as model:
        return model.logits([5, 6])


@pytest.fixture
def hub(tmp_path, qwen):
    with mock_hub(tmp_path) as hub:
        hub.files = in_two_shards(qwen, lambda name: name.startswith("model.visual."))
        yield hub


def fetched_weights(hub):
    return [name for name, _ in hub.sent if name.endswith(".safetensors") or "/" in name]


def assert_gives(model, logits):
    with colibri_py.load(model) as loaded:
        assert (loaded.logits([5, 6]) == logits).all()


def test_a_tower_in_a_shard_of_its_own_is_not_fetched_and_not_missed(hub, logits):
    assert SECOND in json.loads(hub.files[INDEX_FILE])["weight_map"].values()
    assert_gives(HUB_ID, logits)
    assert fetched_weights(hub) == [FIRST]

    hub.requests = 0
    assert locate(HUB_ID) == hub.snapshot
    assert "ready" in invoke("list").stdout
    assert invoke("check", HUB_ID, "--deep").exit_code == 0
    assert hub.requests == 0


def test_a_tower_beside_text_weights_is_fetched_and_skipped(hub, qwen, logits):
    hub.files = in_two_shards(qwen, lambda name: name.startswith(("model.visual.", "lm_head.")))
    assert_gives(HUB_ID, logits)
    assert sorted(fetched_weights(hub)) == [FIRST, SECOND]


@pytest.mark.parametrize(
    "tensor",
    [
        "mtp.layers.0.embed_norm.weight",  # Inkling
        "vision_tower.patch_embed.proj.weight",  # Kimi K3
    ],
)
def test_nor_is_any_other_part_that_text_does_not_need(hub, tensor):
    weight_map = json.loads(hub.files[INDEX_FILE])["weight_map"] | {tensor: "mtp.safetensors"}
    hub.files[INDEX_FILE] = json.dumps({"weight_map": weight_map}).encode()
    hub.files["mtp.safetensors"] = b"unused"
    locate(HUB_ID)
    assert fetched_weights(hub) == [FIRST]


def test_a_prediction_head_comes_along_but_a_model_is_whole_without_it(hub):
    weight_map = json.loads(hub.files[INDEX_FILE])["weight_map"]
    weight_map["mtp.fc.weight"] = "mtp.safetensors"
    hub.files[INDEX_FILE] = json.dumps({"weight_map": weight_map}).encode()
    hub.files["mtp.safetensors"] = b"a head"
    folder = locate(HUB_ID)
    assert sorted(fetched_weights(hub)) == [FIRST, "mtp.safetensors"]
    (folder / "mtp.safetensors").unlink()
    hub.requests = 0
    assert (locate(HUB_ID), hub.requests) == (folder, 0)


@pytest.mark.parametrize("is_indexed", [True, False])
def test_other_copies_of_the_weights_are_neither_fetched_nor_read(hub, qwen, logits, is_indexed):
    if not is_indexed:
        hub.files = {path.name: path.read_bytes() for path in qwen.iterdir()}
    others = dict.fromkeys([*OTHER_COPIES, "mtp.safetensors"], b"for another engine")
    hub.files |= others
    folder = locate(HUB_ID)
    assert fetched_weights(hub) == [FIRST if is_indexed else "model.safetensors"]

    for name, content in others.items():  # as in a clone of the whole repository
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    assert_gives(folder, logits)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_bias": True}, "has no tensor model.layers.3.self_attn.q_proj.bias"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"linear_key_head_dim": 64}, "linear_key_head_dim"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_parameters.rope_type"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "[1, 32]"),
    ],
)
def test_an_option_of_the_text_model_is_refused_before_the_shards(hub, changes, cause):
    config = json.loads(hub.files["config.json"])
    config["text_config"] |= changes
    hub.files["config.json"] = json.dumps(config).encode()
    assert_refused_early(hub, cause)
