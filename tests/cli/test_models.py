"""`pull`, `list` and `rm`, on a hub and caches that each test has for itself."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
from filelock import FileLock

import colibri_py
from colibri_py.hub import download
from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.mock_hub import HUB_ID, mock_hub

SHARD = "model.safetensors"


@pytest.fixture(autouse=True)
def hub(tiny_granite, tmp_path, monkeypatch):
    monkeypatch.setenv("COLIBRI_CACHE_DIR", str(tmp_path / "cache"))
    with mock_hub(tmp_path) as hub:
        hub.files = contents(tiny_granite) | {"modeling.py": b"raise SystemExit"}
        hub.root = hub.snapshot.parents[1]
        yield hub


@pytest.fixture
def own(tiny_granite, tmp_path):
    return shutil.copytree(tiny_granite, tmp_path / "own")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def load(model, bits=4):
    return colibri_py.load(model, backend="cpu", bits=bits, threads=1)


def listed():
    return {model["name"]: model for model in as_json("list")["models"]}


def test_a_model_is_pulled_listed_and_removed(hub, tmp_path):
    assert "no models yet" in succeed("list").stderr
    assert succeed("pull", HUB_ID).stdout == f"{hub.snapshot}\n"
    assert "modeling.py" not in hub.cached()
    hub.requests = 0
    load(HUB_ID).close()
    load(HUB_ID, bits=8).close()

    model = listed()[HUB_ID]
    assert model["state"] == "ready"
    fetched = sum(len(hub.files[name]) for name in hub.cached())
    assert fetched <= model["download_bytes"] < fetched + 1000  # with the listing and the ref
    prepared = list((tmp_path / "cache").rglob("*.safetensors"))
    assert model["prepared_bytes"] == sum(path.stat().st_size for path in prepared) > 0
    assert "4, 8  ready" in succeed("list").stdout

    shown = succeed("rm", HUB_ID, "--yes").stderr
    assert all(str(path) in shown for path in (hub.root, *prepared))
    assert not hub.root.exists()
    assert list((tmp_path / "cache" / "prepared").iterdir()) == []
    assert listed() == {}
    assert hub.requests == 0
    assert_fails(colibri("rm", HUB_ID, "--yes"), "neither a folder nor in the cache")


def test_pull_has_the_preflight_and_consent_of_a_run(hub, own, monkeypatch):
    assert_fails(colibri("pull", own), "is a folder")
    monkeypatch.setattr(download, "ASK_ABOVE_BYTES", 10)
    assert_fails(colibri("pull", HUB_ID), "--yes")
    shutil.rmtree(hub.root)
    hub.files["config.json"] = json.dumps({"model_type": "bert"}).encode()
    assert_fails(colibri("pull", HUB_ID, "--yes"), "unknown model type")
    assert SHARD not in dict(hub.sent)
    assert listed() == {}


def test_a_cut_download_is_marked_and_counted(hub):
    half = hub.cut_off_at[SHARD] = len(hub.files[SHARD]) // 2
    assert colibri("pull", HUB_ID).returncode == 1
    model = listed()[HUB_ID]
    assert model["state"] == "incomplete"
    assert model["download_bytes"] > half
    hub.cut_off_at.clear()
    succeed("pull", HUB_ID)
    assert (SHARD, half) in hub.sent
    assert listed()[HUB_ID]["state"] == "ready"


def test_rm_needs_a_yes(hub, monkeypatch):
    succeed("pull", HUB_ID)
    assert_fails(colibri("rm", HUB_ID, stdin="y\n"), "--yes")
    terminal = SimpleNamespace(isatty=lambda: True)
    monkeypatch.setattr(
        "colibri_py.cli.models.sys", SimpleNamespace(stdin=terminal, stderr=terminal)
    )
    declined = colibri("rm", HUB_ID, stdin="\n")
    assert declined.returncode == 1
    assert re.search(r"This removes:.*Remove [\d.]+ MB\?", declined.stderr, re.DOTALL)
    assert SHARD in hub.cached()
    succeed("rm", HUB_ID, stdin="y\n")
    assert not hub.root.exists()


def test_of_a_users_folder_only_the_prepared_weights_go(own):
    before = contents(own)
    succeed("pull", HUB_ID)
    for model in own, HUB_ID:
        load(model).close()
    assert listed()[str(own)]["state"] == "folder"
    succeed("rm", own, "--yes")
    assert contents(own) == before
    assert listed().keys() == {HUB_ID}
    assert listed()[HUB_ID]["prepared"]
    assert_fails(colibri("rm", own, "--yes"), "has no prepared weights")

    succeed("rm", HUB_ID, "--prepared", "--yes")
    assert [listed()[HUB_ID][key] for key in ("state", "prepared")] == ["ready", []]


def test_weights_of_a_folder_that_is_gone_can_be_removed(own):
    load(own).close()
    shutil.rmtree(own)
    assert listed()[str(own)]["state"] == "gone"
    succeed("rm", own, "--yes")
    assert listed() == {}


def test_no_link_is_followed_out_of_the_cache(hub, own, tmp_path):
    before = contents(own)
    succeed("pull", HUB_ID)
    size = listed()[HUB_ID]["download_bytes"]
    (hub.snapshot / "folder").symlink_to(own)
    (hub.root / "blobs" / "file").symlink_to(own / SHARD)
    assert listed()[HUB_ID]["download_bytes"] == size
    succeed("rm", HUB_ID, "--yes")
    assert contents(own) == before

    succeed("pull", HUB_ID)
    moved = hub.root.rename(tmp_path / "moved")
    hub.root.symlink_to(moved)
    assert "not its target" in succeed("rm", HUB_ID, "--yes").stderr
    assert not hub.root.is_symlink()
    assert next(moved.glob(f"snapshots/*/{SHARD}")).read_bytes() == hub.files[SHARD]


def test_nothing_is_removed_during_a_download(hub, monkeypatch):
    attempts, check_room = [], download._check_room

    def remove_meanwhile(*arguments):
        attempts.append(colibri("rm", HUB_ID, "--yes"))
        check_room(*arguments)

    monkeypatch.setattr(download, "_check_room", remove_meanwhile)
    load(HUB_ID).close()
    with FileLock(hub.root.parent / ".locks" / hub.root.name / "blob.lock"):  # huggingface_hub's
        attempts.append(colibri("rm", HUB_ID, "--yes"))
    assert len(attempts) == 3
    for attempt in attempts:
        assert_fails(attempt, "is downloading")
    assert listed()[HUB_ID]["prepared"]


def test_nothing_is_removed_while_the_weights_are_in_use(hub):
    with colibri_py.load(HUB_ID, backend="cpu", bits=4, threads=1, expert_cache=0):
        assert_fails(colibri("rm", HUB_ID, "--yes"), "is running")
    assert listed()[HUB_ID]["state"] == "ready"
