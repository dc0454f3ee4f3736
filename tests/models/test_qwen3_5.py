"""Qwen3.5: Gated DeltaNet beside gated attention."""

import json

import pytest

import colibri_py
from colibri_py.errors import CheckpointError
from tests.cli.command import as_json
from tests.engine.running import load, prompt
from tests.models.float64 import IDS, assert_near_float64, distance
from tests.models.test_dense_and_qwen3 import YARN
from tests.support.tiny_qwen3_5 import ROPE, write_qwen3_5, write_qwen3_5_moe

CASES = {
    "dense": (write_qwen3_5, {}),
    "a key for each value": (write_qwen3_5, {"linear_num_value_heads": 2, "text_only": True}),
    "yarn": (write_qwen3_5, {"rope_parameters": ROPE | YARN}),
    "stacked experts": (write_qwen3_5_moe, {}),
    "separate experts": (write_qwen3_5_moe, {"text_only": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_near_to_float64_as_transformers_own_float32(tmp_path, case):
    write, options = CASES[case]
    assert_near_float64(write(tmp_path, **options))


@pytest.mark.parametrize("rope", [{"partial_rotary_factor": 0.5}, YARN])
def test_the_part_that_turns_and_its_scaling_move_the_logits(tmp_path, rope):
    usual = load(write_qwen3_5(tmp_path / "usual")).forward(IDS)
    other = load(write_qwen3_5(tmp_path / "other", rope_parameters=ROPE | rope)).forward(IDS)
    assert distance(other, usual) > 0.002


def test_the_top_level_alone_may_tie_the_head(tmp_path):
    inner, top = (write_qwen3_5(tmp_path / name, tie_word_embeddings=True) for name in "ab")
    config = json.loads((top / "config.json").read_text()) | {"tie_word_embeddings": True}
    config["text_config"]["tie_word_embeddings"] = False
    (top / "config.json").write_text(json.dumps(config))
    assert (load(top).forward(IDS[:4]) == load(inner).forward(IDS[:4])).all()


def test_requests_together_and_resumed_get_their_solo_answers(tmp_path):
    folder, options = write_qwen3_5_moe(tmp_path), {"temperature": 0, "max_tokens": 5}
    prompts = [prompt(70) + prompt(n) for n in (3, 3, 9)]
    cold = colibri_py.load(folder, exact=True, reuse=False)
    results = colibri_py.load(folder, exact=True, expert_cache=0).generate_many(prompts, **options)
    assert [each.ids for each in results] == [cold.generate(ids, **options).ids for ids in prompts]
    assert [each.stats.cached_tokens for each in results] == [0, 73, 70]


@pytest.mark.parametrize(
    "change",
    [
        {"linear_key_head_dim": 8},
        {"linear_num_key_heads": 4},
        {"layer_types": ["sliding_attention"] * 4},
    ],
)
def test_other_mathematics_is_refused_by_name(tmp_path, change):
    with pytest.raises(CheckpointError, match=f"config.json: {next(iter(change))} is "):
        load(write_qwen3_5(tmp_path, **change))


def test_the_default_sizes_are_the_35_billion_of_the_release(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe"}))
    plan = as_json("plan", tmp_path, "--bits", 32, "--total-ram", 256)["plan"]
    assert round((plan["trunk_bytes"] + plan["expert_bytes"]) / 4e9) == 35
