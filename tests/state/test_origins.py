"""On the default settings: a seed repeats, owners are kept apart, and no prompt is lost."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import colibri_py
from colibri_py.generate.sampler import Sampler
from tests.engine.running import assert_same_bits, prompt
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import STATE_KINDS, WRITERS

BACKENDS = ["cpu", *(pytest.param(name, marks=needs_gpu(name)) for name in GPU_NAMES)]
START, TAIL = prompt(21), prompt(2)


@pytest.fixture(scope="module", params=STATE_KINDS)
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("model") / request.param)


@pytest.fixture
def ask(monkeypatch):
    """Gives a result, and the logits that each of its tokens was drawn from."""
    rows, sample = [], Sampler.sample

    def noting_sample(sampler, logits, *others):
        rows.append(logits.copy())
        return sample(sampler, logits, *others)

    def ask(model, ids, **options):
        rows.clear()
        return model.generate(ids, max_tokens=3, **options), np.array(rows)

    monkeypatch.setattr(Sampler, "sample", noting_sample)
    return ask


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_seed_gives_the_same_bits_whatever_came_before(ask, folder, backend):
    with colibri_py.load(folder, backend=backend) as model:
        reply = ask(model, START, seed=5)[0].ids
        ids = START + reply + TAIL
        after_a_turn, resumed = ask(model, ids, seed=1)
    with colibri_py.load(folder, backend=backend) as model:
        _, alone = ask(model, ids, seed=1)
    with colibri_py.load(folder, backend=backend, chunk=5) as model:
        ask(model, ids[:-1])
        _, after_no_seed = ask(model, ids, seed=1)
    assert after_a_turn.stats.cached_tokens == len(START)
    assert_same_bits(resumed, alone)
    assert_same_bits(after_no_seed, alone)


def test_a_seed_repeats_after_a_restart(ask, folder, tmp_path):
    with colibri_py.load(folder, state_dir=tmp_path) as model:
        ask(model, START, seed=5)
        ask(model, START + TAIL[:1])
    with colibri_py.load(folder, state_dir=tmp_path) as model:
        result, resumed = ask(model, START + TAIL, seed=1)
    with colibri_py.load(folder) as model:
        assert_same_bits(resumed, ask(model, START + TAIL, seed=1)[1])
    assert result.stats.cached_tokens == len(START)


def test_an_owner_resumes_only_from_what_it_computed(folder, tmp_path, caplog):
    def cached(model, owner):
        return model.generate(START, max_tokens=2, owner=owner).stats.cached_tokens

    with colibri_py.load(folder, state_dir=tmp_path) as model:
        assert [cached(model, owner) for owner in ("a", "b", "")] == [0, 0, 0]
        assert cached(model, "a") == len(START)
    with colibri_py.load(folder, state_dir=tmp_path) as model:
        assert cached(model, "c") == 0
        assert cached(model, "b") >= len(START) - 1
    assert not caplog.messages


@pytest.mark.parametrize("name", ["tiny_k3", "tiny_granite"])
def test_a_prompt_outlasts_a_process_that_is_killed_in_its_reply(request, name, tmp_path):
    folder = request.getfixturevalue(name)
    program = (
        "import os, sys, colibri_py\n"
        "model = colibri_py.load(sys.argv[1], state_dir=sys.argv[2])\n"
        f"next(model.stream({START}))\n"
        "os.kill(os.getpid(), 9)"
    )
    killed = subprocess.run([sys.executable, "-c", program, folder, tmp_path], timeout=120)
    assert killed.returncode == -signal.SIGKILL
    with colibri_py.load(folder, state_dir=tmp_path) as model:
        assert model.generate(START + TAIL, max_tokens=1).stats.cached_tokens == len(START)


def test_a_shard_that_is_replaced_during_the_load_gets_no_snapshots(tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "model")
    shard = folder / "model.safetensors"

    def replace_shard(fraction):
        shutil.copy(shard, tmp_path / "new").replace(shard)

    with pytest.raises(colibri_py.CheckpointError, match=r"model\.safetensors .* changed while"):
        colibri_py.load(folder, state_dir=tmp_path / "state", progress=replace_shard)


def test_a_relative_state_dir_stays_where_it_was(tiny_granite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with colibri_py.load(tiny_granite, state_dir="state") as model:
        os.chdir("/")
        model.generate(START, max_tokens=1)
    assert list((tmp_path / "state").glob("*.colibri-state"))
