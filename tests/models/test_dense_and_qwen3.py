"""Llama, dense Granite and Qwen3: their mathematics, and a model without experts."""

import json

import pytest
import tokenizers

import colibri_py
from colibri_py.engine import Cursor, load_engine
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.options import Settings
from colibri_py.text import load_tokenizer
from tests.cli.command import as_json
from tests.engine.running import assert_same_bits, load
from tests.models.float64 import IDS, assert_moves_logits, assert_near_float64
from tests.support.building import from_files
from tests.support.tiny_families import ALL_WRITERS, write_llama, write_qwen3

WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
UNSCALED = {"rope_scaling": None}
# A family, a change to its config, and another that leaves the feature out.
FEATURES = {
    "llama3": ("llama", {}, UNSCALED),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}, UNSCALED),
    "yarn": ("qwen3", {}, {"rope_scaling": YARN | {"attention_factor": 1.0}}),
    "yarn untruncated": ("qwen3", {"rope_scaling": YARN | {"truncate": False}}, {}),
    "yarn's betas": ("qwen3", {"rope_scaling": YARN | {"beta_fast": 4.0, "beta_slow": 0.2}}, {}),
    "mscale": ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}, {}),
    "multipliers": ("granite", {}, {"residual_multiplier": 1.0}),
    "embedding's multiplier": ("granite", {}, {"embedding_multiplier": 1.0}),
    "attention's multiplier": ("granite", {}, {"attention_multiplier": 0.25}),
    "logits' divisor": ("granite", {}, {"logits_scaling": 1.0}),
    "biases": ("llama", {"attention_bias": True}, {}),
    "a window in later layers": ("qwen3", WINDOW, WINDOW | {"sliding_window": None}),
    "a window in all": ("qwen3_moe", WINDOW, WINDOW | {"sliding_window": 10}),
    "normalized routing": ("qwen3_moe", {}, {"norm_topk_prob": False}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_it_is_as_near_to_float64_as_transformers_own_float32(tmp_path, feature):
    family, given, left_out = FEATURES[feature]
    expected, bound = assert_near_float64(ALL_WRITERS[family](tmp_path / "with", **given))
    assert_moves_logits(ALL_WRITERS[family](tmp_path / "without", **left_out), expected, bound)


def test_a_dense_model_streams_its_layers_with_the_same_bits(tmp_path, monkeypatch):
    folder = write_llama(tmp_path, num_hidden_layers=12)
    expected = load(folder, bits=16).forward(IDS)
    needs = Footprint(*from_files(folder), 16, 256, page_bits=32)
    budget = Budget(needs.trunk_bytes // 2 + needs.state.bytes_for(256) + needs.scratch_bytes(32))
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: budget)
    engine = load_engine(folder, Settings("cpu", 16, exact=True, ctx=256))
    assert_same_bits(Cursor(engine).prefill(IDS), expected)
    assert engine.counters()["disk_bytes"] and engine.summary.endswith("from disk, no experts")


def test_yarn_extends_the_context_as_qwens_owners_turn_it_on(tmp_path):
    assert colibri_py.load(write_qwen3(tmp_path, max_position_embeddings=1200)).context == 4096


# The published sizes of Llama 3.1 8B, Qwen3-32B and Qwen3-30B-A3B, and their billions of weights.
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
PUBLISHED = [
    ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128256}, 8.03),
    ("qwen3", (5120, 25600, 64, 64, 8), {}, 32.8),
    ("qwen3_moe", (2048, 6144, 48, 32, 4), {"head_dim": 128}, 30.5),
]


@pytest.mark.parametrize(("family", "sizes", "others", "billions"), PUBLISHED)
def test_plan_agrees_with_the_published_count(tmp_path, family, sizes, others, billions):
    config = {"model_type": family, **dict(zip(_KEYS, sizes, strict=True)), **others}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = as_json("plan", tmp_path, "--bits", 32, "--total-ram", 256)["plan"]
    assert (plan["trunk_bytes"] + plan["expert_bytes"]) / 4e9 == pytest.approx(billions, rel=0.003)


def test_a_letter_that_a_vocabulary_adds_stays_text(tmp_path):
    path = write_llama(tmp_path) / "tokenizer.json"
    theirs = tokenizers.Tokenizer.from_file(str(path))
    theirs.add_tokens(["ü"])
    theirs.save(str(path))
    expected = theirs.encode("für", add_special_tokens=False).ids
    assert load_tokenizer(tmp_path).encode("für", allow_control=False) == expected
