"""A model's own prediction head: its mathematics, its files and its memory."""

import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

import colibri_py
from colibri_py.engine.drafter_plan import Described, plan_with_drafters
from colibri_py.engine.head import LoadedHead
from colibri_py.errors import DeviceError, WatchdogError
from colibri_py.memory.budget import Budget
from colibri_py.memory.planner import make_plan
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from tests.cli.command import as_json, succeed
from tests.drafting.models import GREEDY, drafted, only_models_draft, rewrite, tensors_of
from tests.drafting.oracle import load_twice, outcome
from tests.engine.pretend_gpu import PretendCard
from tests.engine.running import FLOAT32_BOUND, assert_close, assert_same_bits, load, prompt, trace
from tests.models.float64 import distance
from tests.reference import heads as reference
from tests.support import gguf_families
from tests.support.backends import each_gpu
from tests.support.building import from_files
from tests.support.random_tensors import write_json
from tests.support.tiny_families import write_glm
from tests.support.tiny_qwen3_5 import write_qwen3_5, write_qwen3_5_moe

_QWEN = {"head": True, "rms_norm_eps": 1e-6, "linear_conv_kernel_dim": 4}
WRITERS = {
    "glm": partial(write_glm, head=True, max_position_embeddings=4096),
    "qwen": partial(write_qwen3_5, **_QWEN),
    "qwen_moe": partial(write_qwen3_5_moe, **_QWEN),
}
EXACT = {"backend": "cpu", "bits": 32, "exact": True, "threads": 1, "ctx": 512}
WINDOW, STEPS = 150, 3
each_family = pytest.mark.parametrize("family", WRITERS)


@pytest.fixture(autouse=True)
def _free(monkeypatch):
    only_models_draft(monkeypatch, STEPS)
    monkeypatch.setattr("colibri_py.nn.head.HEAD_WINDOW", WINDOW)


def write_apt(family, folder):
    """A model that goes mostly by its latest token, with a head that does too."""
    tensors = tensors_of(WRITERS[family](folder))

    def named(*endings):
        return next(values for name, values in tensors.items() if name.endswith(endings))

    named("embed_tokens.weight")[:] *= 16
    named("eh_proj.weight", "fc.weight")[:, :96] += 16 * np.eye(96)
    named("enorm.weight", "norm_embedding.weight")[:] = family == "glm"
    named("shared_head.norm.weight", "mtp.norm.weight")[:] = named("model.norm.weight")
    return rewrite(folder, tensors)


def guessed(model, ids, tokens=6):
    """The text at each of the head's drafts, with the logits of its steps."""
    drafts, guess, best = [], LoadedHead.guess, LoadedHead._best

    def noting_guess(head, sequence, *arguments, **options):
        drafts.append((sequence.ids.copy(), []))
        return guess(head, sequence, *arguments, **options)

    def noting_best(head, recorded, known):
        drafts[-1][1].append(recorded.logits(head._backend)[0][0])
        return best(head, recorded, model.vocab_size)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LoadedHead, "guess", noting_guess)
        patch.setattr(LoadedHead, "_best", noting_best)
        model.generate(ids, **GREEDY | {"max_tokens": tokens, "logprobs": None})
    assert len(drafts[0][1]) == STEPS
    return [(text, np.array(logits)) for text, logits in drafts]


def first_logits(model, **settings):
    return guessed(colibri_py.load(model, **EXACT | settings), prompt(9))[0][1]


def hidden_rows(folder, ids):
    return trace(load(folder), ids)["final_norm"]


@each_family
def test_its_logits_are_the_references_and_each_feature_moves_them(family, tmp_path):
    """The prompt comes in chunks, and is longer than the window."""
    folder = WRITERS[family](tmp_path)
    drafts = guessed(colibri_py.load(folder, **EXACT, chunk=100), prompt(290))
    hidden = hidden_rows(folder, drafts[-1][0])
    for text, logits in drafts:
        inputs = folder, hidden[: len(text) - 1], text, len(logits), WINDOW
        assert_close(logits, reference.chained_logits(*inputs))
    text, logits = drafts[0]
    for mistake in reference.MISTAKES + reference.QWEN_MISTAKES * (family != "glm"):
        wrong = reference.chained_logits(folder, hidden[:290], text, STEPS, WINDOW, mistake)
        assert distance(logits, wrong) > 100 * FLOAT32_BOUND, mistake


def test_it_takes_the_kept_rows_of_drafts_and_frees_what_leaves_its_window(tmp_path):
    folder = write_apt("qwen", tmp_path)
    model = colibri_py.load(folder, **EXACT)
    drafts = guessed(model, prompt(140), tokens=200)
    assert len(set(np.diff([len(text) for text, _ in drafts]))) > 2
    text, logits = drafts[-1]
    hidden = hidden_rows(folder, text)[:-1]
    assert_close(logits, reference.chained_logits(folder, hidden, text, len(logits), WINDOW))
    (track,) = model._engine.head._tracks.values()
    assert sorted(number for _, number in track.own.pages) == [1, 2]


def test_after_a_reused_prefix_it_sees_only_the_rest(tmp_path):
    folder, first = WRITERS["glm"](tmp_path), prompt(40)
    model = colibri_py.load(folder, **EXACT)
    model.generate(first, max_tokens=1)
    text, logits = guessed(model, first + prompt(7))[0]
    hidden = hidden_rows(folder, text)[40:-1]
    assert_close(logits, reference.chained_logits(folder, hidden, text[40:], STEPS, WINDOW))


@each_family
@pytest.mark.parametrize(
    "settings", [{"exact": True, "expert_cache": 0}, {}], ids=["exact and streamed", "fast"]
)
def test_replies_are_the_undrafted_ones_alone_and_together(family, settings, tmp_path):
    plain, drafting = load_twice(write_apt(family, tmp_path), **settings)
    stats = drafted(plain, drafting, prompt(115)).stats
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert "prediction head" in drafting.summary and "head" not in plain.summary
    if settings:
        reads = drafting._engine.head.placement.counters()["disk_bytes"]
        assert (reads > 0) == (family != "qwen")
        prompts, options = [prompt(n) for n in (5, 6, 7, 8, 9)], GREEDY | {"max_tokens": 8}
        results = drafting.generate_many(prompts, **options)
        assert [*map(outcome, results)] == [*map(outcome, plain.generate_many(prompts, **options))]
        assert all(result.stats.drafted_tokens for result in results[:4])


def test_state_files_serve_with_and_without_it(tmp_path):
    folder, states = WRITERS["qwen"](tmp_path / "model"), tmp_path / "states"
    for mtp, cached in (False, 0), (True, 300):
        with colibri_py.load(folder, **EXACT, state_dir=states, mtp=mtp) as model:
            assert model.generate(prompt(300), max_tokens=3).stats.cached_tokens == cached


@each_gpu
@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
def test_a_gpu_has_the_cpus_logits(gpu, exact, tmp_path):
    folder, settings = WRITERS["glm" if exact else "qwen"](tmp_path), {"bits": 8, "exact": exact}
    expected, model = (
        first_logits(folder, bits=8),
        colibri_py.load(folder, **EXACT | settings | {"backend": gpu}),
    )
    logits = guessed(model, prompt(9), tokens=5)[0][1]
    assert model._engine.counters()["gpu_operations"] > 0
    if exact:
        assert_same_bits(logits, expected)
    else:  # The least mistake moves them by more.
        assert_close(logits, expected, bound=100 * FLOAT32_BOUND)


@pytest.mark.parametrize(
    "error", [MemoryError(), DeviceError("lost"), WatchdogError("ended"), KeyboardInterrupt()]
)
def test_a_reply_outlasts_a_fault_in_it(error, tmp_path, monkeypatch, caplog):
    plain, drafting = load_twice(write_apt("qwen_moe", tmp_path), exact=True, expert_cache=0)
    pending, best = [error], LoadedHead._best

    def failing(*arguments):
        if pending and len(stream.ids) > 5:
            raise pending.pop()
        return best(*arguments)

    monkeypatch.setattr(LoadedHead, "_best", failing)
    stream = drafting.stream(prompt(9), **GREEDY)
    if isinstance(error, KeyboardInterrupt):
        with pytest.raises(KeyboardInterrupt):
            stream.run_to_end()
    assert outcome(stream.run_to_end()) == outcome(plain.generate(prompt(9), **GREEDY))
    assert not pending
    has_failed = isinstance(error, MemoryError)
    assert ("prediction head failed" in caplog.text) == has_failed
    assert (drafted(plain, drafting, prompt(8)).stats.accepted_tokens == 0) == has_failed


@pytest.mark.parametrize("fault", ["missing", "misshapen", "not finite"])
def test_a_model_with_a_faulty_head_runs_without_it(fault, tmp_path):
    tensors, name = tensors_of(WRITERS["qwen"](tmp_path)), "mtp.layers.0.mlp.up_proj.weight"
    values = tensors.pop(name)
    tensors |= {"misshapen": {name: values[:32]}, "not finite": {name: values * np.nan}}.get(
        fault, {}
    )
    plain, drafting = load_twice(rewrite(tmp_path, tensors))
    assert drafted(plain, drafting, prompt(9)).stats.drafted_tokens == 0
    assert "head" not in drafting.summary


@pytest.mark.parametrize(
    ("family", "converter"),
    [
        ("glm", gguf_families.Glm),
        ("qwen", gguf_families.Qwen35),
        ("qwen_moe", gguf_families.Qwen35Moe),
    ],
)
def test_a_gguf_file_has_the_head_of_its_twin(family, converter, tmp_path):
    converted = converter(WRITERS[family](tmp_path / "release"), "Q8_0")
    model, twin = converted.write(tmp_path / "m.gguf"), converted.write_twin(tmp_path / "twin")
    assert_close(first_logits(model, bits=None), first_logits(twin))


def test_a_container_keeps_it_and_prepared_weights_serve_with_and_without_it(tmp_path):
    folder, cache = WRITERS["qwen_moe"](tmp_path / "model"), tmp_path / "cache"
    colibri_py.load(folder, bits=8, mtp=False, cache_dir=cache)
    (own,) = cache.rglob("*.safetensors")
    expected = first_logits(folder, bits=8, cache_dir=cache)
    assert len({*cache.rglob("*.safetensors")} - {own}) == 1 and own.exists()
    Conversion(folder, Settings(bits=8)).write(tmp_path / "out", lambda _: None)
    assert_same_bits(first_logits(tmp_path / "out", bits=8), expected)


def test_a_shard_of_its_own_may_be_there_or_not(tmp_path):
    whole = WRITERS["qwen"](tmp_path / "whole")
    folder = shutil.copytree(whole, tmp_path / "parted", ignore=lambda *_: ["model.safetensors"])
    tensors = tensors_of(whole)
    files = {name: f"{'b' if name.startswith('mtp.') else 'a'}.safetensors" for name in tensors}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    assert_same_bits(first_logits(folder), first_logits(whole))
    (folder / "b.safetensors").unlink()
    assert "head" not in colibri_py.load(folder, **EXACT).summary


def test_upstreams_container_has_the_head_of_its_release(golden):
    """Its head is int8, in a shard of its own, and its experts do not widen the model's slots."""
    settings = {"bits": 8, "ctx": None, "expert_cache": 0}
    model = colibri_py.load(golden / "glm-tiny-container", **EXACT | settings)
    plan = model._engine.plan
    assert plan.head.slot_bytes > plan.slot_bytes
    text, logits = guessed(model, list(range(1, 10)))[0]
    hidden = trace(load(model.folder, **settings), text)["final_norm"][:-1]
    inputs = golden / "glm-tiny", hidden, text, 1, WINDOW
    # It has the release's head, but the container's embedding and output head.
    assert distance(logits[:1], reference.chained_logits(*inputs)) < 0.1
    assert distance(logits[:1], reference.chained_logits(*inputs, "hidden first")) > 0.5


def test_the_real_glms_takes_a_small_share_of_a_machine_that_streams(golden, tmp_path):
    config = json.loads((golden / "glm-real" / "config.json").read_text())
    write_json(tmp_path / "config.json", config)
    report = as_json("plan", tmp_path, "--total-ram", 128)
    assert 0.3e9 < report["drafters"]["head"]["bytes"] < 2e9
    assert report["drafters"]["head"]["cache_slots"] < 256


def test_it_never_makes_experts_stream_and_stays_within_the_budget(tmp_path):
    main, settings = Described(*from_files(WRITERS["qwen_moe"](tmp_path))), Settings(**EXACT)
    alone = partial(make_plan, *main, settings)

    def plan(size):
        return plan_with_drafters(alone, Budget(size), settings, main, None)

    roomy = plan(10**8)
    assert roomy.trunk_bytes + roomy.shared_bytes + roomy.head.size == 10**8
    tight = plan(roomy.held_bytes + roomy.first_bytes + roomy.head.size // 2)
    assert (tight.head, tight.cache_slots) == (None, None)


def test_behind_a_card_its_experts_are_in_ram_if_the_models_are(tmp_path, monkeypatch):
    folder = write_apt("qwen_moe", tmp_path)
    plain, _ = load_twice(folder, exact=True, chunk=1)
    own = plain._engine.plan
    card = Budget(own.held_bytes + own.first_bytes - own.expert_bytes // 2, 10**8)
    # So small a model leaves no room for a head or for drafts, which get their memory besides.
    room = Budget(10**8, 10**8)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: room)
    monkeypatch.setattr(
        "colibri_py.engine.loader.make_plan",
        lambda *arguments: replace(make_plan(*arguments[:3], card), shared_bytes=10**7),
    )
    monkeypatch.setattr("colibri_py.engine.selection.cpu_backend", lambda **_: PretendCard())
    drafting = colibri_py.load(folder, **EXACT | {"bits": 4, "chunk": 1})
    assert drafting._engine.plan.head.host.cache_slots is None
    stats = drafted(plain, drafting, prompt(9)).stats
    assert stats.accepted_tokens > 0 == stats.disk_bytes


def test_the_commands_show_it_and_obey_upstreams_variables(tmp_path):
    plan = "plan", WRITERS["qwen"](tmp_path), "--total-ram", 8
    assert "prediction head" in succeed(*plan).stdout
    assert as_json(*plan, env={"DRAFT": "3"})["drafters"]["head"]
    for flags, env in (["--no-mtp"], {}), ([], {"MTP": "0"}), ([], {"DRAFT": "0"}):
        assert as_json(*plan, *flags, env=env)["drafters"]["head"] is None
