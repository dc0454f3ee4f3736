"""What every family gets from the shared layers, on every backend."""

import functools

import numpy as np
import pytest

import colibri_py
from colibri_py.errors import CheckpointError, ContextError, InputError
from colibri_py.models.families import FAMILIES
from colibri_py.options import Settings
from colibri_py.runtime.backend import TILE_ROWS
from tests.cli.command import as_json, succeed
from tests.engine.running import (
    assert_close,
    assert_same_bits,
    load,
    load_engine,
    prefill_then_decode,
    prompt,
)
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import ALL_WRITERS, INDEX_TOP_K, write_glm, write_k31

BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]
IDS, DECODED = prompt(140), 24  # decoding crosses into attention's second block
SCHEDULES = {
    "whole": {},
    "chunked and streamed": {"chunk": 11, "expert_cache": 0.0001},
}


@pytest.fixture(scope="module", params=[name for name in FAMILIES if not name.endswith("_text")])
def folder(request, tmp_path_factory):
    return ALL_WRITERS[request.param](tmp_path_factory.mktemp(request.param))


@functools.cache
def one_at_a_time(folder):
    engine = load(folder, bits=4, instruction_set="portable")
    return np.concatenate([engine.forward([token]) for token in IDS])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_exact_has_the_same_bits(folder, backend, schedule):
    settings = Settings(backend, 4, exact=True, threads=2, ctx=256, **SCHEDULES[schedule])
    engine = load_engine(folder, settings)
    assert_same_bits(prefill_then_decode(engine, IDS, DECODED), one_at_a_time(folder))
    counters = engine.counters()
    assert bool(counters.get("cpu_operations")) == (backend == "cpu")
    has_experts = engine.plan.expert_bytes > 0
    assert bool(counters["expert_misses"]) == (has_experts and schedule != "whole")


def test_a_prompt_of_several_tiles_has_the_bits_of_its_chunks(folder):
    ids = prompt(TILE_ROWS + 21)
    assert_same_bits(load(folder).forward(ids), load(folder, chunk=50).forward(ids))


def test_the_commands_take_it_on_the_defaults(folder, tmp_path, brief_measuring):
    run = "--ids", "5 6 7", "-n", 20, "--seed", 1
    with colibri_py.load(folder) as model:
        assert "8 bits" in model.summary
        expected = model.generate([5, 6, 7], max_tokens=20, seed=1).ids
    assert as_json("run", folder, *run)["ids"] == expected
    succeed("convert", folder, tmp_path / "converted")
    assert as_json("run", tmp_path / "converted", *run)["ids"] == expected
    assert as_json("plan", folder)["estimate"]["tok_s"] > 0
    assert as_json("bench", folder, "-p", 16, "-n", 2, "-r", 1)["decode_tok_s"] > 0
    assert as_json("verify", folder, "--exact")["passed"]
    # In fast arithmetic a near-tie may flip one of a tiny indexer's few choices, so it gets none.
    has_indexer = "index_topk" in (folder / "config.json").read_text()
    verified = as_json("verify", folder, *(["--ctx", INDEX_TOP_K] if has_indexer else []))
    assert verified["passed"] and not verified["exact"]


def test_a_conversion_to_4_bits_changes_no_bit(folder, tmp_path):
    succeed("convert", folder, tmp_path, "--bits", 4)
    converted = load(tmp_path, bits=4)
    assert_same_bits(prefill_then_decode(converted, IDS, DECODED), one_at_a_time(folder))


@pytest.mark.parametrize("write", [write_glm, write_k31])
def test_without_its_indexer_a_model_stops_where_attention_would_differ(tmp_path, write):
    folder = write(tmp_path / "dense", indexer=False)
    why = f"lack the indexer's weights.* up to {INDEX_TOP_K} tokens"
    with colibri_py.load(folder) as dense, colibri_py.load(write(tmp_path / "sparse")) as sparse:
        assert dense.context == INDEX_TOP_K < sparse.context
        assert_close(dense.logits(IDS[:INDEX_TOP_K]), sparse.logits(IDS[:INDEX_TOP_K]))
        assert len(dense.generate(IDS[: INDEX_TOP_K - 2], temperature=0, max_tokens=9).ids) == 2
        for length in INDEX_TOP_K, INDEX_TOP_K + 1:
            with pytest.raises(ContextError, match=why):
                dense.generate(IDS[:length])
    with pytest.raises(InputError, match=f"ctx is {INDEX_TOP_K + 1}, but .*{why}"):
        colibri_py.load(folder, ctx=INDEX_TOP_K + 1)
    with colibri_py.load(folder, ctx=5) as short, pytest.raises(ContextError, match=r"of 5$"):
        short.generate(IDS[:6])


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FSFS"},
        {"index_topk_freq": 2, "index_skip_topk_offset": 1},
    ],
)
def test_glm_names_its_full_layers_in_other_ways(tmp_path, spelling):
    other = load(write_glm(tmp_path / "other", indexer_types=None, **spelling))
    assert_same_bits(other.forward(IDS), load(write_glm(tmp_path / "listed")).forward(IDS))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n_group", 2),
        ("scoring_func", "softmax"),
        ("indexer_rope_interleave", False),
        ("indexer_types", ["shared", "full", "full", "full"]),
        ("indexer_types", ["full"]),
    ],
)
def test_glm_refuses_other_mathematics(tmp_path, key, value):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{key}"):
        load(write_glm(tmp_path, **{key: value}))
