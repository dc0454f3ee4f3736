"""Inkling: a bias by distance, short convolutions, and shared experts that the router weighs."""

import json

import numpy as np
import pytest

import colibri_py
from colibri_py.errors import CheckpointError, InputError
from tests.cli.command import as_json
from tests.engine.running import assert_close, assert_same_bits, greedy, load, prompt
from tests.models.config_cases import ABSENT
from tests.models.float64 import IDS, assert_moves_logits, assert_near_float64
from tests.support.random_tensors import normal
from tests.support.tiny_inkling import TEXT, write_inkling

TOKENS = TEXT["unpadded_vocab_size"]


def filled(ending, value):
    return {"replaced": {ending: lambda old: normal(*old.shape, mean=value, spread=0)}}


LEFT_OUT = {
    "length factor": {"log_scaling_n_floor": None},
    "route scale": {"route_scale": 1.0},
    "logit divisor": {"logits_mup_width_multiplier": 1.0},
    "distance bias": filled("rel_logits_proj.proj", 0),
    **{f"{part} conv": filled(f"{part}_sconv.weight", 0) for part in ("k", "v", "attn", "mlp")},
    **{f"{part} norm": filled(f"{part}_norm.weight", 1) for part in ("q", "k", "embed")},
    "router bias": filled("gate.bias", 0),
    "router scale": filled("gate.global_scale", 1),
    "dense scale": filled("mlp.global_scale", 1),
    "shared experts": filled("shared_w2_weight", 0),
}
OTHER_SIZES = {
    "unpadded_vocab_size": None,
    "hidden_size": 72,
    "local_layer_ids": [1],
    "num_hidden_layers": 2,
    "dense_mlp_idx": 0,
    "sconv_kernel_size": 2,
    "d_rel": 5,
    "rel_extent": 200,
    "sliding_window_size": 130,
    "log_scaling_n_floor": None,
    "intermediate_size": 24,
    "n_shared_experts": 3,
}


def their_model(folder, dtype="bfloat16"):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    model, report = transformers.InklingForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert all("_tower." in name for names in report.values() for name in names)
    return model


def their_logits(folder, dtype):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return np.asarray(their_model(folder, dtype)(torch.tensor([IDS])).logits[0])


def rewritten(folder, **changes):
    """The usual tensors under another config."""
    path = write_inkling(folder) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"] = {k: v for k, v in (TEXT | changes).items() if v is not ABSENT}
    path.write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("expert_cache", [None, 0], ids=["resident", "streamed"])
def test_golden_logits_and_greedy_tokens(golden, expert_cache):
    folder = golden / "inkling-tiny"
    engine = load(folder, expert_cache=expert_cache)
    for case in json.loads((folder / "expected.json").read_text())["prompts"]:
        engine.reset()
        tokens, logits = greedy(engine, case["ids"], len(case["greedy"]))
        assert tokens == case["greedy"]
        assert_close(logits[:1], np.array([case["last_logits"]]))
    assert bool(engine.counters()["expert_misses"]) == (expert_cache == 0)


def test_it_is_near_float64_and_needs_every_feature(tmp_path):
    expected, bound = assert_near_float64(write_inkling(tmp_path / "whole"), their_logits)
    for feature, change in LEFT_OUT.items():
        assert_moves_logits(write_inkling(tmp_path / feature, **change), expected, bound)


def test_so_is_a_model_of_other_sizes(tmp_path):
    assert_near_float64(write_inkling(tmp_path, **OTHER_SIZES), their_logits)


def test_what_transformers_saves_under_its_own_names_is_the_same_model(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    release = write_inkling(tmp_path / "release")
    whole = their_model(release)
    text = transformers.InklingForCausalLM(whole.config.text_config)
    text.model, text.lm_head = whole.model.language_model, whole.lm_head
    whole.save_pretrained(tmp_path / "again")
    whole.save_pretrained(tmp_path / "renamed", save_original_format=False)
    text.save_pretrained(tmp_path / "text")
    expected = load(release).forward(IDS)
    for saved in "again", "renamed", "text":
        assert_same_bits(load(tmp_path / saved).forward(IDS), expected)


def test_rows_that_only_pad_the_vocabulary_are_no_tokens(tmp_path):
    def with_poisoned_padding(old):
        is_token = np.arange(old.shape[0])[:, None] < TOKENS
        return old._replace(draw=lambda rng: np.where(is_token, old.draw(rng), np.float32("nan")))

    folder = write_inkling(tmp_path, replaced={"embed.weight": with_poisoned_padding})
    with colibri_py.load(folder) as model:
        logits = model.logits(IDS)
        assert logits.shape == (len(IDS), TOKENS) and np.isfinite(logits).all()
        with pytest.raises(InputError, match=f"ids run from 0 to {TOKENS - 1}"):
            model.logits([TOKENS])


def test_requests_together_and_resumed_get_their_solo_answers(tmp_path):
    folder, options = write_inkling(tmp_path), {"temperature": 0, "max_tokens": 5}
    prompts = [prompt(170) + prompt(n) for n in (3, 3, 9)]
    cold = colibri_py.load(folder, exact=True, reuse=False)
    results = colibri_py.load(folder, exact=True, expert_cache=0).generate_many(prompts, **options)
    assert [each.ids for each in results] == [cold.generate(ids, **options).ids for ids in prompts]
    assert [each.stats.cached_tokens for each in results] == [0, 173, 170]


def test_the_keys_that_transformers_writes_give_the_same_model(tmp_path):
    of_release = "local_layer_ids", "dense_mlp_idx", "dense_intermediate_size", "sconv_kernel_size"
    other = rewritten(
        tmp_path / "other",
        **dict.fromkeys(of_release, ABSENT),
        layer_types=["hybrid_sliding", "hybrid"] * 2,
        mlp_layer_types=["dense"] + ["sparse"] * 3,
        intermediate_size=TEXT["dense_intermediate_size"],
        moe_intermediate_size=TEXT["intermediate_size"],
        conv_kernel_size=TEXT["sconv_kernel_size"],
    )
    assert_same_bits(load(other).forward(IDS), load(write_inkling(tmp_path / "usual")).forward(IDS))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("q_bias", True),
        ("use_sconv", False),
        ("shared_expert_sink", False),
        ("gate_activation", "softmax"),
        ("final_logit_softcapping", 30.0),
        ("n_shared_experts", 0),
        ("num_experts_per_tok", 9),
        ("swa_num_key_value_heads", 3),
        ("layer_types", ["full_attention"] * 4),
        ("quantization_config", {"quant_method": "fp8"}),
    ],
)
def test_other_mathematics_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=f"config.json: {key} is "):
        load(rewritten(tmp_path, **{key: value}))


def billions_of_weights(folder):
    plan = as_json("plan", folder, "--bits", 32, "--total-ram", 256)["plan"]
    return plan["trunk_bytes"] / 4e9, plan["expert_bytes"] / 4e9


def test_plan_agrees_with_the_published_counts(golden, tmp_path):
    """The announced 975 billion count experts in all 66 layers, as the config's defaults do."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "inkling_text"}))
    assert round(sum(billions_of_weights(tmp_path))) == 975
    trunk, experts = billions_of_weights(golden / "inkling-real")
    assert round(trunk + experts * 6 / 256) == 41
    assert round(trunk + experts) == 947  # The release has 5 more, for images, sound and drafts.
