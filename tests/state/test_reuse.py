"""A resumed prompt has the bits of a cold one, and only its tail is computed."""

import hashlib
import json
import shutil
import stat
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colibri_py
from colibri_py.engine import Engine
from colibri_py.errors import InputError
from colibri_py.generate import opening, prefixes
from colibri_py.generate.sampler import Sampler
from colibri_py.state.matching import common_length
from tests.engine.running import assert_same_bits, prompt
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import STATE_KINDS, WRITERS

BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]
REWINDING = {"glm_moe_dsa", "granitemoe"}
FIRST, TAIL, REPLY = prompt(30), prompt(5), 6


@pytest.fixture(scope="module", params=STATE_KINDS)
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("model") / request.param)


def load(folder, backend="cpu", **options):
    """Without drafts, whose rejected rows would count among those computed."""
    options = {"bits": 16, "exact": True, "ctx": 512, "threads": 1, "no_draft": True} | options
    return colibri_py.load(folder, backend=backend, **options)


@pytest.fixture
def ask(monkeypatch):
    """Gives a result and all its logits, having checked that just the tail was computed."""
    rows, computed = [], []
    sample, run = Sampler.sample, Engine.run

    def noting_sample(sampler, logits, *others):
        rows.append(logits.copy())
        return sample(sampler, logits, *others)

    def counting_run(engine, batch, progress):
        computed.extend(len(span.ids) for span in batch.spans)
        return run(engine, batch, progress)

    monkeypatch.setattr(Sampler, "sample", noting_sample)
    monkeypatch.setattr(Engine, "run", counting_run)

    def ask(model, question, **options):
        rows.clear()
        computed.clear()
        request = model.chat if isinstance(question[0], dict) else model.generate
        result = request(question, **{"max_tokens": REPLY, "temperature": 0} | options)
        tail = len(result.prompt_ids) - result.stats.cached_tokens
        assert sum(computed) == tail + len(result.ids) - 1
        return result, np.array(rows)

    return ask


def assert_resumes(ask, model, question, cached, **options):
    result, logits = ask(model, question, **options)
    with load(model.folder, reuse=False) as cold_model:
        cold, cold_logits = ask(cold_model, question, **options)
    assert_same_bits(logits, cold_logits)
    assert (cold.stats.cached_tokens, result.stats.cached_tokens) == (0, cached)
    return result


@pytest.mark.parametrize("backend", BACKENDS)
def test_turns_resume_from_the_longest_snapshot(ask, folder, backend):
    model = load(folder, backend)
    reply = assert_resumes(ask, model, FIRST, 0).ids
    taken_in = len(FIRST) + len(reply) - 1
    ask(model, prompt(9))  # another conversation takes the engine
    assert_resumes(ask, model, FIRST + reply + TAIL, taken_in)
    assert_resumes(ask, model, FIRST, len(FIRST))

    changed = [*reply[:2], reply[2] ^ 1, *reply[3:]]
    kept = 2 if folder.name in REWINDING else 0
    assert_resumes(ask, model, FIRST + changed + TAIL, len(FIRST) + kept)


def test_after_a_restart(ask, folder, tmp_path):
    with load(folder, state_dir=tmp_path / "state") as model:
        reply = ask(model, FIRST)[0].ids
    files = list((tmp_path / "state").iterdir())
    assert len(files) == (1 if folder.name in REWINDING else 2)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    with load(folder, state_dir=tmp_path / "state", ctx=300) as model:
        assert_resumes(ask, model, FIRST + reply + TAIL, len(FIRST) + len(reply) - 1)


def test_after_a_prefill_that_was_cancelled(ask, folder, monkeypatch):
    monkeypatch.setattr(prefixes, "INTERVAL", 16)
    model, ids = load(folder, chunk=8), prompt(48)
    stream = model.stream(ids, progress=lambda done: done > 0.7 and stream.cancel())
    assert (list(stream), stream.ids) == ([], [])
    assert_resumes(ask, model, ids, 32)


def test_after_a_reply_that_was_left_or_cancelled(ask, folder):
    model = load(folder)
    stream = model.stream(FIRST, temperature=0)
    for _ in range(3):
        next(stream)
    stream.cancel()
    assert list(stream) == []
    with pytest.raises(InputError, match="cancelled"):
        _ = stream.result
    ask(model, prompt(9))
    assert_resumes(ask, model, FIRST + stream.ids + TAIL, len(FIRST) + 2)


def test_a_reply_that_comes_back_without_its_reasoning(ask, golden):
    folder = golden / "kimi-k3-tiny"
    chats = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["chats"]
    model, turn = load(folder, ctx=512), chats[0]["request"]["messages"]
    first, _ = ask(model, turn, max_tokens=100)
    assert first.reasoning and first.text
    turn += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "More."}]
    assert_resumes(ask, model, turn, len(first.prompt_ids))


def test_a_new_chat_resumes_after_the_system_prompt(ask, tiny_k3):
    model, system = load(tiny_k3), {"role": "system", "content": "Answer briefly."}
    first, second = ([system, {"role": "user", "content": text}] for text in ("Hi!", "Who?"))
    ids = [model.stream_chat(chat, think="off").prompt_ids for chat in (first, second)]
    ask(model, first, think="off")
    assert_resumes(ask, model, second, common_length(*map(np.array, ids)), think="off")


def test_a_file_is_laid_out_as_version_1_says(ask, tiny_k3, tmp_path):
    result, logits = ask(load(tiny_k3, state_dir=tmp_path), FIRST, max_tokens=1)
    (path,) = tmp_path.glob("*.colibri-state")
    content = path.read_bytes()
    magic, version, _, tokens, count, state = struct.unpack_from("<8sI32sIIQ", content)
    assert (magic, version, tokens, count) == (b"colibri\x1a", 1, len(FIRST), logits.size)
    assert np.frombuffer(content, "<i4", tokens, 60).tolist() == result.prompt_ids
    assert_same_bits(np.frombuffer(content, "<f4", count, 60 + 4 * tokens), logits[0])
    assert content[60 + 4 * (tokens + count) + state :] == hashlib.sha256(content[:-32]).digest()


@pytest.mark.parametrize("place", [0, 9, 20, 45, 70, -1000, -1])
def test_a_damaged_snapshot_is_skipped_with_a_warning(ask, tiny_granite, tmp_path, caplog, place):
    with load(tiny_granite, state_dir=tmp_path) as model:
        ask(model, FIRST)
    (path,) = tmp_path.iterdir()
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    with load(tiny_granite, state_dir=tmp_path) as model:
        assert_resumes(ask, model, FIRST, 0)
    assert "skipping" in caplog.text


def test_other_weights_or_settings_do_not_resume(ask, tiny_k3, tmp_path, caplog):
    folder, state = shutil.copytree(tiny_k3, tmp_path / "model"), tmp_path / "state"
    ask(load(folder, state_dir=state), FIRST)
    assert ask(load(folder, state_dir=state, bits=8), FIRST)[0].stats.cached_tokens == 0
    assert "other weights or settings" in caplog.text
    next(folder.glob("*.safetensors")).touch()
    assert ask(load(folder, state_dir=state), FIRST)[0].stats.cached_tokens == 0


def test_weights_of_another_quantizer_do_not_resume(ask, tiny_k3, tmp_path, monkeypatch):
    ask(load(tiny_k3, state_dir=tmp_path, bits=8), FIRST)
    assert ask(load(tiny_k3, state_dir=tmp_path, bits=8), FIRST)[0].stats.cached_tokens
    monkeypatch.setattr(opening, "QUANTIZER_VERSION", opening.QUANTIZER_VERSION + 1)
    assert ask(load(tiny_k3, state_dir=tmp_path, bits=8), FIRST)[0].stats.cached_tokens == 0


def test_the_folder_stays_within_its_size_and_keeps_other_files(ask, tiny_k3, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model = load(tiny_k3, state_dir=tmp_path, state_size=0.0004)
    for length in range(20, 30):
        ask(model, prompt(length))
        assert 0 < sum(path.stat().st_size for path in tmp_path.glob("*-state*")) <= 400_000
    assert (tmp_path / "notes.txt").exists()
    assert_resumes(ask, load(tiny_k3, state_dir=tmp_path), prompt(29), 29)


def test_a_folder_that_cannot_be_written_costs_only_a_warning(ask, tiny_k3, tmp_path, caplog):
    model = load(tiny_k3, state_dir=tmp_path / "state")
    (tmp_path / "state").rmdir()
    assert_resumes(ask, model, FIRST, 0)
    assert len(caplog.messages) == 1 and "cannot be kept" in caplog.text
    with pytest.raises(InputError, match="inside the model's folder"):
        load(tiny_k3, state_dir=tiny_k3 / "state")


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    prompts=st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=6), min_size=2, max_size=8),
    room=st.sampled_from([0, 60_000, 200_000, 10**9]),
)
@pytest.mark.parametrize("name", ["tiny_k3", "tiny_granite"])
def test_any_order_of_prompts_in_any_room(ask, request, name, prompts, room):
    folder = request.getfixturevalue(name)
    model, cold = load(folder), load(folder, reuse=False)
    memory = model._engine.snapshots
    memory.room = room
    for ids in prompts:
        assert_same_bits(ask(model, ids, max_tokens=2)[1], ask(cold, ids, max_tokens=2)[1])
        assert memory.held_bytes() <= room
