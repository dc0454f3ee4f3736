"""The cache of prepared weights stays within its bound."""

import os
import shutil
from types import SimpleNamespace

import pytest

import colibri_py
from colibri_py.weights.cache import CACHE_VARIABLE, SIZE_VARIABLE, locked
from tests.weights.defaults import STREAMED, answer, fresh_answer, shards


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def models(tiny_granite, tmp_path):
    return [shutil.copytree(tiny_granite, tmp_path / name) for name in "abcd"]


def kept(cache):
    return "".join(path.parent.name[0] for path in shards(cache))


def start(*models):
    for model in models:
        colibri_py.load(model).close()


def let_time_pass(cache):
    for path in cache.rglob("*.json"):
        os.utime(path, (0, path.stat().st_mtime - 10))


def bound_to(files, cache, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, str(files * shards(cache)[0].stat().st_size / 1e9))


def test_the_least_recently_used_goes_first(cache, models, monkeypatch):
    a, b, c, d = models
    for model in a, b, c, a:
        start(model)
        let_time_pass(cache)
    bound_to(3.5, cache, monkeypatch)
    start(d)
    assert kept(cache) == "acd"


def test_what_is_in_use_stays(cache, models, monkeypatch):
    a, b, c, d = models
    with colibri_py.load(a, **STREAMED) as running:
        before = answer(running)
        start(b)
        bound_to(0, cache, monkeypatch)
        start(c)
        assert kept(cache) == "ac"
        assert answer(running) == before
    start(d)
    assert kept(cache) == "d"


def test_by_default_half_of_the_room_on_the_drive_is_left(cache, models, monkeypatch):
    start(models[0])
    size = shards(cache)[0].stat().st_size

    def usage(path):
        return SimpleNamespace(free=(5 - len(shards(cache))) * size)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    start(*models)
    assert len(kept(cache)) == 2


def test_leftovers_go_but_not_a_file_that_is_being_written(cache, models):
    a, b, c, d = models
    start(a, b, c)
    gone, killed, busy = shards(cache)
    shutil.rmtree(a)
    killed, busy = (path.rename(f"{path}.partial") for path in (killed, busy))
    with locked(busy.parent):
        start(d)
    assert not gone.parent.exists() and not killed.parent.exists() and busy.exists()


def test_a_bound_that_is_no_size_is_refused(cache, tiny_granite, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "lots")
    with pytest.raises(colibri_py.InputError, match=SIZE_VARIABLE):
        fresh_answer(tiny_granite)
