"""Whatever happens to a file, and whenever: the right logits, or an error that names the file."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colibri_py
from colibri_py import ColibriError
from tests.properties.seeded import seeded
from tests.support.tiny_models import write_granite, write_k3
from tests.weights.defaults import IDS, converted, flip, replace, shards

FOLDER_OF = {"shard": "model", "container": "model", "prepared": "cache", "state": "state"}


def outcome(model):
    """A reply that resumes from any snapshot, and logits that read the weights afresh."""
    reply = model.generate(IDS, max_tokens=4, temperature=1, seed=0)
    return reply.ids, model.logits(IDS).tobytes()


def load(root, **chosen):
    folders = {"cache_dir": root / "cache", "state_dir": root / "state"}
    return colibri_py.load(root / "model", **folders, **chosen)


def files_of(root, kind):
    folder = root / FOLDER_OF[kind]
    if kind == "shard":
        return shards(folder)
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)
    return files + 3 * shards(folder)  # the weights are drawn most often


@pytest.fixture(scope="module", params=[write_k3, write_granite])
def worlds(request, tmp_path_factory):
    """For a release and its container: a model, the same with other weights, and their outcomes."""
    made = {}
    for seed in 0, 1:
        release, container = (tmp_path_factory.mktemp("world") for _ in range(2))
        converted(request.param(release / "model", seed=seed), container / "model")
        for is_container, root in enumerate((release, container)):
            with load(root) as model:
                made[is_container, seed] = root, outcome(model)
    return made


@pytest.mark.parametrize("kind", FOLDER_OF)
@pytest.mark.parametrize("during", [False, True], ids=["before a start", "during a run"])
@settings(seeded, max_examples=8)
@given(
    harm=st.sampled_from(["change", "overwrite", "replace", "cut", "remove"]),
    streamed=st.sampled_from([True, True, False]),
    random=st.integers(0, 2**32).map(Random),
)
def test_right_logits_or_an_error_that_names_the_file(worlds, kind, during, harm, streamed, random):
    (source, right), (other, _) = (worlds[kind == "container", seed] for seed in (0, 1))
    chosen = {"expert_cache": 0} if streamed else {}
    with TemporaryDirectory() as scratch, ExitStack() as running:
        root = Path(scratch)
        shutil.copytree(source / "model", root / "model")
        model = running.enter_context(load(root, **chosen))
        assert outcome(model) == right
        if kind == "state" or not during:  # so that the snapshots are on disk alone
            running.close()
            model = running.enter_context(load(root, **chosen)) if during else None

        path = random.choice(files_of(root, kind))
        twins = files_of(other, kind)
        twin = next((twin for twin in twins if twin.name == path.name), twins[-1])
        place = random.randrange(path.stat().st_size)
        {
            "change": lambda: flip(path, place, 1 << random.randrange(8)),
            "overwrite": lambda: shutil.copyfile(twin, path),
            "replace": lambda: replace(path, twin),
            "cut": lambda: os.truncate(path, place),
            "remove": path.unlink,
        }[harm]()

        try:
            found = outcome(model or running.enter_context(load(root, **chosen)))
        except ColibriError as error:
            assert path.name in str(error)
            assert kind in ("shard", "container") or (kind == "prepared" and during)
            assert not (during and harm in ("replace", "remove"))
            return
        if kind == "shard" and not during:  # now another model, which nothing stale may leak into
            with colibri_py.load(root / "model", cache_dir=root / "empty") as untouched:
                right = outcome(untouched)
        assert found == right
