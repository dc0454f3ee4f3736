"""Whole models on each GPU backend, against the CPU."""

import functools
import json
import math

import numpy as np
import pytest

import colibri_py
from colibri_py.options import Settings
from tests.engine.running import assert_same_bits, load_engine, prompt
from tests.support.backends import each_gpu, needs_gpu, needs_standin
from tests.support.tiny_families import write_olmoe
from tests.support.tiny_models import write_k3

LONG_PROMPT = prompt(131)  # into attention's second block
DECODE_STEPS = 50
# In GB. The cache holds the experts of one token and layer, but not all of any model here.
RESIDENT, ONE_SLOT = None, 0
SMALL_CACHE = {"tiny_k3": 0.0001, "tiny_granite": 0.0003, "golden_k3": 0.0005, "deep_k3": 0.0001}
# Layers, and those with routed experts.
LAYERS = {"tiny_k3": (5, 4), "tiny_granite": (3, 3)}

each_family = pytest.mark.parametrize("family", LAYERS)


@pytest.fixture(scope="module")
def golden_k3(golden):
    return golden / "kimi-k3-tiny"


@pytest.fixture(scope="module")
def deep_k3(tmp_path_factory):
    """The release's 93 layers and blocks of 12, at the least widths that MXFP4 allows."""
    return write_k3(
        tmp_path_factory.mktemp("deep-k3"),
        layers=93,
        experts=4,
        attn_res_block_size=12,
        hidden_size=32,
        intermediate_size=32,
        routed_expert_hidden_size=32,
        q_lora_rank=32,
        kv_lora_rank=32,
        num_experts_per_token=2,
        num_shared_experts=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        qk_nope_head_dim=8,
        qk_rope_head_dim=8,
        v_head_dim=8,
        linear_attn_config={"num_heads": 1, "head_dim": 8},
    )


def load(folder, name, *, bits=8, expert_cache=RESIDENT):
    """An engine in exact arithmetic that cannot fall back on the CPU."""
    settings = Settings(name, bits, exact=True, threads=1, ctx=256, expert_cache=expert_cache)
    return load_engine(folder, settings)


def prefill_and_decode(engine, ids=LONG_PROMPT, steps=DECODE_STEPS):
    """The logits after each of `ids`, and after each greedy token."""
    rows = [engine.forward(ids, all_logits=True)]
    for _ in range(steps):
        rows.append(engine.forward([int(rows[-1][-1].argmax())]))
    return np.concatenate(rows)


@functools.cache
def cpu_logits(folder, bits):
    return prefill_and_decode(load(folder, "cpu", bits=bits))


def assert_bits_of_the_cpu(folder, gpu, *, bits, expert_cache=RESIDENT):
    engine = load(folder, gpu, bits=bits, expert_cache=expert_cache)
    assert_same_bits(prefill_and_decode(engine), cpu_logits(folder, bits))
    counters = engine.counters()
    assert counters["kernel_launches"] > 0
    assert not counters.get("cpu_operations")
    assert (counters["expert_misses"] > 0) == (expert_cache is not RESIDENT)


def work_of_steps(engine, steps):
    """How far decode steps move each counter."""
    prefill_and_decode(engine, prompt(3), steps=1)
    before = engine.counters()
    for token in prompt(steps):
        engine.forward([token])
    return {name: total - before.get(name, 0) for name, total in engine.counters().items()}


@each_gpu
@each_family
@pytest.mark.parametrize("bits", [4, 8, 16, 32])
def test_resident_experts_give_the_bits_of_the_cpu(request, gpu, family, bits):
    assert_bits_of_the_cpu(request.getfixturevalue(family), gpu, bits=bits)


@each_gpu
@each_family
@pytest.mark.parametrize("one_slot", [False, True], ids=["small cache", "one slot"])
def test_streamed_experts_give_the_bits_of_the_cpu(request, gpu, family, one_slot):
    cache = ONE_SLOT if one_slot else SMALL_CACHE[family]
    assert_bits_of_the_cpu(request.getfixturevalue(family), gpu, bits=8, expert_cache=cache)


@each_gpu
@pytest.mark.parametrize("streamed", [False, True], ids=["resident", "streamed"])
@pytest.mark.parametrize(
    ("model", "bits"), [("golden_k3", 16), pytest.param("deep_k3", 4, marks=pytest.mark.slow)]
)
def test_the_golden_and_the_93_layer_k3(request, gpu, model, bits, streamed):
    cache = SMALL_CACHE[model] if streamed else RESIDENT
    assert_bits_of_the_cpu(request.getfixturevalue(model), gpu, bits=bits, expert_cache=cache)


@each_gpu
@each_family
def test_every_operation_of_a_step_runs_on_the_gpu(request, gpu, family):
    folder = request.getfixturevalue(family)
    on_cpu = work_of_steps(load(folder, "cpu"), 1)
    on_gpu = work_of_steps(load(folder, gpu), 1)

    assert on_gpu["gpu_operations"] == on_cpu["cpu_operations"] > 0
    assert not [name for name, moved in on_cpu.items() if moved and on_gpu.get(name)]


@each_gpu
def test_neighbours_in_a_small_layer_share_launches(tmp_path, gpu):
    def launches(layers):
        folder = write_olmoe(tmp_path / str(layers), num_hidden_layers=layers, clip_qkv=None)
        return work_of_steps(load_engine(folder, Settings(gpu, 4)), 1)["kernel_launches"]

    assert launches(3) - launches(2) == 14  # for its 17 operations


@each_gpu
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 5, "top_p": 1}])
def test_a_reply_is_drawn_on_the_gpu(tiny_granite, gpu, sampling):
    with colibri_py.load(tiny_granite, backend=gpu) as model:
        result = model.generate(prompt(5), max_tokens=8, seed=1, **sampling)
        assert model.generate(prompt(5), max_tokens=8, seed=1, **sampling).ids == result.ids
        engine = model._engine
        assert engine.counters()["cb_draw_sums"] == 2 * (len(result.ids) - 1) > 0
        engine.can_draw = False
        on_host = model.generate(prompt(5), max_tokens=8, seed=1, **sampling).ids
    assert (on_host == result.ids) == (sampling["temperature"] == 0)


@needs_gpu("metal")
@each_family
def test_a_resident_token_takes_few_command_buffers_and_one_wait(request, family):
    work = work_of_steps(load(request.getfixturevalue(family), "metal"), 4)
    assert work["command_buffers"] == 4 * math.ceil(work["kernel_launches"] / 4 / 64)
    assert work["waits"] == 4


@needs_gpu("metal")
@each_family
def test_a_streamed_token_waits_at_most_once_a_layer(request, family):
    _, moe_layers = LAYERS[family]
    engine = load(request.getfixturevalue(family), "metal", expert_cache=SMALL_CACHE[family])
    work = work_of_steps(engine, 4)
    assert work["expert_misses"] > 0
    assert 0 < work["waits"] <= 4 * (moe_layers + 1)  # and once for the logits


@each_gpu
def test_the_golden_chats_hold_in_fast_at_16_bits(golden_k3, gpu):
    chats = json.loads((golden_k3 / "expected.json").read_text(encoding="utf-8"))["chats"]
    assert len(chats) == 3
    with colibri_py.load(golden_k3, backend=gpu, bits=16, ctx=1024) as model:
        for chat in chats:
            request = chat["request"]
            result = model.chat(
                request["messages"],
                request.get("tools"),
                think="max" if request.get("thinking", True) else "off",
                temperature=0,
                max_tokens=len(chat["greedy_ids"]) + 1,
            )
            assert result.ids == chat["greedy_ids"], chat["name"]
        assert f" on {gpu}" in model.summary.lower().partition(";")[0]


@needs_standin
@each_family
def test_lanes_and_groups_in_reverse_give_the_same_bits(request, monkeypatch, family):
    monkeypatch.setenv("COLIBRI_EMULATOR_REVERSED", "1")
    folder = request.getfixturevalue(family)
    reversed_logits = prefill_and_decode(load(folder, "metal"), steps=4)
    assert_same_bits(reversed_logits, cpu_logits(folder, 8)[: len(reversed_logits)])
