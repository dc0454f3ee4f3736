"""A config.json means what it means to transformers, or is refused by its key."""

import json
import math

import numpy as np
import pytest

import colibri_py
from colibri_py.errors import CheckpointError
from colibri_py.models.families import family_named
from colibri_py.models.stop_ids import stop_ids
from colibri_py.text.generation_config import model_sampling
from colibri_py.weights.config import Config
from colibri_py.weights.sources.safetensors import read_header
from tests.engine.running import assert_close, assert_same_bits, prompt
from tests.inputs.using import invoke
from tests.models.config_cases import ABSENT, CASES, GLM, GRANITE, KIMI, OLMOE, Case, write_changed

IDS = prompt(20)
IN_TRANSFORMERS = GLM, GRANITE, KIMI, OLMOE, "granite", "llama", "qwen3", "qwen3_moe"
IN_TRANSFORMERS += "qwen3_5_text", "qwen3_5_moe_text"
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
LINEAR = {"factor": 4.0, "rope_theta": 1e4}


def logits(folder, **settings):
    with colibri_py.load(folder, **settings) as model:
        return model.logits(IDS)


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers", minversion="5.27")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_another_spelling_gives_the_same_model(tmp_path, case):
    written = write_changed(case.family, tmp_path / "written", case.written)
    meant = write_changed(case.family, tmp_path / "meant", case.meant)
    assert_same_bits(logits(written), logits(meant))


@pytest.mark.parametrize(
    "case",
    [
        *(case for case in CASES if case.transformers_reads_it),
        Case(KIMI, {"num_experts_per_token": 1}, {}),
    ],
    ids=str,
)
def test_transformers_reads_it_so(tmp_path, transformers, case):
    import torch

    folder = write_changed(case.family, tmp_path, case.written)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = np.asarray(model(torch.tensor([IDS])).logits[0])
    assert_close(logits(folder, bits=32, exact=True), expected)


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_the_defaults_are_those_of_transformers(transformers, family):
    theirs = transformers.AutoConfig.for_model(family)
    ours = {"eos_token_id": family_named(family).eos_token_id}
    for name, field in family_named(family).schema.model_fields.items():
        if isinstance(field.default, int | float) and math.isfinite(field.default):
            keys = field.validation_alias.choices if field.validation_alias else [name]
            ours |= dict.fromkeys(keys, field.default)
    rope = getattr(theirs, "rope_parameters", None) or {}
    declared = {key: getattr(theirs, key, rope.get(key)) for key in ours}
    declared = {key: value for key, value in declared.items() if value is not None}
    assert len(declared) >= 12  # the rest are no attributes there
    assert declared == {key: ours[key] for key in declared}


@pytest.mark.parametrize("family", IN_TRANSFORMERS)
def test_a_config_with_nothing_but_its_type_can_be_planned(tmp_path, family, brief_measuring):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    result = invoke("plan", tmp_path, "--ram", 64, "--json")
    assert result.exit_code == 0, result.output
    longest = family_named(family).schema.of(Config.read(tmp_path)).max_position_embeddings
    assert json.loads(result.stdout)["plan"]["context"] == longest


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        (OLMOE, {"rope_parameters": {"type": "dynamic", **LINEAR}}, r"rope_parameters\.type"),
        (OLMOE, {"rope_scaling": {"type": "longrope", **LINEAR}}, r"rope_scaling\.type"),
        ("llama", {"rope_scaling": {"type": "llama3", **LINEAR}}, r"rope_scaling\.low_freq_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 4}, "use_sliding_window"),
        ("qwen3_moe", WINDOW | {"sliding_window": 2.5}, "sliding_window"),
        ("qwen3_5", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (OLMOE, {"rope_parameters": {"full_attention": LINEAR}}, "rope_parameters"),
        (OLMOE, {"sliding_window": 4095}, "sliding_window"),
        (OLMOE, {"is_causal": False}, "is_causal"),
        (OLMOE, {"per_layer_config": {"1": {"num_experts_per_tok": 1}}}, "per_layer_config"),
        (OLMOE, {"num_local_experts": 8.5}, "num_local_experts"),
        (GRANITE, {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        (GRANITE, {"attention_chunk_size": 8}, "attention_chunk_size"),
        (GLM, {"rope_parameters": {"type": "yarn", **LINEAR}}, r"rope_parameters\.type"),
        (GLM, {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        (GLM, {"hidden_act": "gelu"}, "hidden_act"),
        (KIMI, {"n_group": 2}, "n_group"),
        (KIMI, {"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        (KIMI, {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_k3", {"rms_norm_eps": ABSENT}, "rms_norm_eps"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tmp_path, family, changes, named):
    with pytest.raises(CheckpointError, match=rf"config\.json: {named} is "):
        colibri_py.load(write_changed(family, tmp_path, changes))


def test_a_tied_matrix_may_be_saved_under_the_heads_name(tmp_path):
    folder = write_changed(GRANITE, tmp_path / "renamed", {})
    shard, name = folder / "model.safetensors", b'"model.embed_tokens.weight"'
    content = shard.read_bytes()
    assert name in content
    shard.write_bytes(content.replace(name, b'"lm_head.weight"'.ljust(len(name))))
    assert_same_bits(logits(folder), logits(write_changed(GRANITE, tmp_path / "usual", {})))


@pytest.mark.parametrize(
    ("family", "key"), [(GLM, "n_shared_experts"), (KIMI, "num_shared_experts")]
)
def test_a_model_may_have_no_shared_expert(tmp_path, family, key):
    none = logits(write_changed(family, tmp_path / "none", {key: 0}))
    shard = write_changed(family, tmp_path / "silent", {}) / "model.safetensors"
    with shard.open("r+b") as file:
        for name, tensor in read_header(shard).items():
            if "shared_experts.down_proj" in name:
                file.seek(tensor.offset)
                file.write(bytes(tensor.nbytes))
    assert_close(none, logits(shard.parent))


def test_the_familys_stop_token_counts_only_if_no_file_has_its_say(tmp_path):
    for content, expected in ({}, {50279}), ({"eos_token_id": None}, set()):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": OLMOE, **content}))
        assert stop_ids(tmp_path) == expected
    (tmp_path / "config.json").write_text(json.dumps({"model_type": OLMOE}))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert stop_ids(tmp_path) == {7}


def test_top_k_may_be_written_as_a_float(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 20.0}')
    assert repr(model_sampling(tmp_path)) == "{'top_k': 20}"
