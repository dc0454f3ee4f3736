"""Gemma 4: two shapes of attention, and a dense block beside the experts."""

import json

import pytest

import colibri_py
from colibri_py.models import gemma4
from colibri_py.runtime.graph import Graph
from tests.cli.command import as_json, assert_fails, colibri
from tests.engine.running import prompt
from tests.models.float64 import assert_moves_logits, assert_near_float64
from tests.support.random_tensors import normal
from tests.support.tiny_gemma4 import FULL, ROPE, SLIDING, TEXT, write_gemma4


def rope(kind, **changes):
    return {"rope_parameters": ROPE | {kind: ROPE[kind] | changes}}


def constant(name, size, value=1):
    return {"tensors": {name: normal(*size, mean=value, spread=0)}}


def config_only(folder, **changes):
    text = {key: value for key, value in (TEXT | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    return folder


OWN_HEADS = {"head_dim": 64, "num_key_value_heads": 1}
AS_SAVED = {"per_layer_config": {"1": OWN_HEADS, "03": OWN_HEADS}}
AS_SAVED |= {"global_head_dim": None, "num_global_key_value_heads": None}
OTHER_MODELS = {
    "dense, with biases and values of its own": {
        "enable_moe_block": False,
        "attention_bias": True,
        "attention_k_eq_v": False,
        "tie_word_embeddings": False,
        "final_logit_softcapping": None,
        "text_only": True,
    },
    "as transformers saves it": AS_SAVED,
    "defaults": {"num_hidden_layers": 7, "layer_types": None, "rope_parameters": None},
    "scaled": {
        "rope_parameters": {
            SLIDING: {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
            | {"original_max_position_embeddings": 64},
            FULL: ROPE[FULL] | {"factor": 8.0, "partial_rotary_factor": 0.3},
        },
        "layer_types": [FULL, SLIDING, SLIDING, SLIDING],
        "hidden_activation": "silu",
        "attention_bias": True,
    },
}
LEFT_OUT = {
    "window": {"sliding_window": 4096},
    "the window's edge": {"sliding_window": TEXT["sliding_window"] + 1},
    "proportional RoPE": rope(FULL, rope_type="default"),
    "a theta for each kind": rope(SLIDING, rope_theta=ROPE[FULL]["rope_theta"]),
    "the key as the value": AS_SAVED | {"attention_k_eq_v": False},
    "GELU": {"hidden_activation": "silu"},
    "soft cap": {"final_logit_softcapping": None},
    "experts": {"enable_moe_block": False},
    "dense block": constant("mlp.down_proj.weight", [96, 160], 0),
    "layer_scalar": constant("layer_scalar", [1]),
    "the router's scale": constant("router.scale", [96]),
    "the experts' scales": constant("per_expert_scale", [8]),
    "the experts' own norm": constant("pre_feedforward_layernorm_2.weight", [96]),
}
REFUSED = {
    "hidden_size_per_layer_input is 256": {"hidden_size_per_layer_input": None},
    "num_kv_shared_layers": {"num_kv_shared_layers": 2},
    "use_bidirectional_attention": {"use_bidirectional_attention": "all"},
    "hidden_activation": {"hidden_activation": "gelu"},
    "layer_types": {"layer_types": ["linear_attention"] * 4},
    "num_global_key_value_heads": {"num_global_key_value_heads": 3},
    "global_head_dim": {"global_head_dim": 63},
    "num_experts is missing": {"num_experts": None},
    "top_k_experts": {"top_k_experts": 9},
    "per_layer_config is": {"per_layer_config": {"4": OWN_HEADS}},
    "per_layer_config.1 is": {"per_layer_config": {"1": {"skip": ["mlp"]}}},
    "rope_parameters.sliding_attention is missing": {"rope_parameters": ROPE[SLIDING]},
    "rope_parameters.full_attention.rope_type": rope(FULL, rope_type="dynamic"),
    "rope_parameters.full_attention.rope_theta is missing": rope(FULL, rope_theta=None),
    "rope_parameters.full_attention.partial_rotary_factor": rope(FULL, rope_type="yarn"),
    "rope_parameters.sliding_attention.factor is missing": rope(SLIDING, rope_type="linear"),
}
RELEASED = {"vocab_size": 262144, "layer_types": None, "head_dim": 256, "global_head_dim": 512}
RELEASED |= {"sliding_window": 1024, "max_position_embeddings": 262144}
SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SIZES += "num_key_value_heads", "num_global_key_value_heads"
RELEASES = {  # by the billions of parameters that their text has
    25.2: dict(zip(SIZES, (2816, 2112, 30, 16, 8, 2), strict=True))
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    30.7: dict(zip(SIZES, (5376, 21504, 60, 32, 16, 4), strict=True)) | {"enable_moe_block": False},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gemma4(tmp_path_factory.mktemp("gemma4"))


@pytest.fixture(scope="module")
def reference(folder):
    return assert_near_float64(folder)


@pytest.mark.parametrize("case", OTHER_MODELS)
def test_other_options_are_as_near_to_float64_as_transformers_own_float32(tmp_path, case):
    assert_near_float64(write_gemma4(tmp_path, **OTHER_MODELS[case]))


@pytest.mark.parametrize("feature", LEFT_OUT)
def test_each_feature_moves_the_logits(tmp_path, reference, feature):
    assert_moves_logits(write_gemma4(tmp_path, **LEFT_OUT[feature]), *reference)


@pytest.mark.parametrize("width", [TEXT["head_dim"], TEXT["hidden_size"]])
def test_so_do_the_norms_of_values_and_of_the_router(folder, reference, monkeypatch, width):
    norm = gemma4._BareNorm.__call__

    def skipping(self, g, x):
        return x if self._ones.cols == width else norm(self, g, x)

    monkeypatch.setattr(gemma4._BareNorm, "__call__", skipping)
    assert_moves_logits(folder, *reference)


def test_so_does_the_embeddings_scale(folder, reference, monkeypatch):
    monkeypatch.setattr(Graph, "scale", lambda _, x, _factor: x)
    assert_moves_logits(folder, *reference)


def test_requests_together_get_their_solo_answers(folder):
    options = {"temperature": 0, "max_tokens": 5}
    prompts = [prompt(140) + prompt(n) for n in (3, 3, 9)]
    cold = colibri_py.load(folder, exact=True, reuse=False)
    results = colibri_py.load(folder, exact=True).generate_many(prompts, **options)
    assert [each.ids for each in results] == [cold.generate(ids, **options).ids for ids in prompts]
    assert results[1].stats.cached_tokens


@pytest.mark.parametrize("cause", REFUSED)
def test_other_mathematics_is_refused_by_name_from_the_config_alone(tmp_path, cause):
    assert_fails(colibri("plan", config_only(tmp_path, **REFUSED[cause])), f"config.json: {cause}")


@pytest.mark.parametrize("billions", RELEASES)
def test_the_releases_have_their_published_sizes(tmp_path, billions):
    config_only(tmp_path, **RELEASED, **RELEASES[billions])
    plan = as_json("plan", tmp_path, "--bits", 32, "--total-ram", 256)["plan"]
    assert round((plan["trunk_bytes"] + plan["expert_bytes"]) / 4e9, 1) == billions
