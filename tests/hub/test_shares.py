"""`pull --share`: which bytes it fetches, and that its holes are never taken for weights."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from colibri_py.errors import CheckpointError
from colibri_py.hub import download, sparse
from colibri_py.hub.locate import locate_share
from colibri_py.models.families import build
from colibri_py.weights.share import held_experts, holds_trunk, require_whole
from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.opening import open_source
from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.mock_hub import HUB_ID, mock_hub
from tests.support.tiny_families import ALL_WRITERS

EXPERTS = 12  # in each layer of the tiny K3


@pytest.fixture(autouse=True)
def hub(tiny_k3, tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files = contents(tiny_k3)
        hub.share = hub.snapshot.parents[1] / "colibri" / "share"
        yield hub


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pull(*shares):
    return colibri("pull", HUB_ID, *(word for share in shares for word in ("--share", share)))


def shards(hub):
    return sorted(path.name for path in hub.share.glob("*.safetensors"))


def times_asked(hub, name):
    counts = np.zeros(len(hub.files[name]), int)
    for _, first, end in (look for look in hub.looks if look[0] == name):
        counts[first:end] += 1
    return counts


def k3_mask(content, experts, *, trunk):
    """The bytes that a share needs, by the names of the tensors alone."""
    start = 8 + int.from_bytes(content[:8], "little")
    mask = np.arange(len(content)) < start
    for name, entry in json.loads(content[8:start]).items():
        expert = re.search(r"\.experts\.(\d+)\.", name)
        if name != "__metadata__" and (int(expert[1]) in experts if expert else trunk):
            mask[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]] = True
    return mask


def assert_k3_holds(hub, experts, *, trunk, fetched_once=True):
    assert len(shards(hub)) > 1
    for name in shards(hub):
        mask = k3_mask(hub.files[name], {0, *experts}, trunk=trunk)
        expected = np.frombuffer(hub.files[name], np.uint8) * mask
        assert (hub.share / name).read_bytes() == expected.tobytes()
        assert not fetched_once or np.array_equal(times_asked(hub, name), mask)
    assert not [name for name, _ in hub.sent if name.endswith(".safetensors")]
    assert held_experts(hub.share, EXPERTS) == list(experts)
    assert holds_trunk(hub.share) == trunk


@pytest.mark.parametrize(
    ("shares", "experts"),
    [(["1/4"], [0, 1, 2]), (["2-3/4"], range(3, 9)), (["2/4", "6/6"], [3, 4, 5, 10, 11])],
)
def test_just_the_bytes_of_a_share_are_fetched(hub, shares, experts):
    assert pull(*shares).stdout == f"{hub.share}\n"
    assert_k3_holds(hub, experts, trunk=shares == ["1/4"])
    assert (hub.share / "tiktoken.model").read_bytes() == hub.files["tiktoken.model"]
    assert locate_share(HUB_ID) == hub.share


def test_a_later_share_is_added_from_the_same_revision(hub):
    pull("2/4")
    first, hub.commit = hub.commit, "1" * 40
    pull("1/4")
    assert_k3_holds(hub, range(6), trunk=True)
    assert json.loads((hub.share / "colibri-share.json").read_text())["commit"] == first
    times = [path.stat().st_mtime_ns for path in hub.share.glob("*.safetensors")]
    hub.looks.clear()
    assert pull("1/4").returncode == 0
    assert not hub.looks
    assert times == [path.stat().st_mtime_ns for path in hub.share.glob("*.safetensors")]


def test_an_interrupted_share_is_unusable_and_goes_on(hub, monkeypatch):
    monkeypatch.setattr(download, "_CONNECTIONS", 1)
    monkeypatch.setattr(sparse, "_PIECE_BYTES", 2_000)
    real, calls = sparse.SparseFile._fetch_rest, iter(range(10**6))

    def fail_once(*arguments):
        if next(calls) == 25:
            raise OSError("the line is dead")
        real(*arguments)

    monkeypatch.setattr(sparse.SparseFile, "_fetch_rest", fail_once)
    assert_fails(pull("2/2"), "the line is dead")
    with pytest.raises(CheckpointError, match=f"colibri pull {HUB_ID} --share 2/2"):
        held_experts(hub.share, EXPERTS)
    assert "--share 2/2` fetches the rest" in succeed("list").stdout
    done = list(hub.looks)
    assert pull("2/2").returncode == 0
    assert_k3_holds(hub, range(6, 12), trunk=False, fetched_once=False)
    assert all(hub.looks.count(look) == 1 for look in done[:25])


def test_a_lost_shard_is_fetched_again(hub):
    pull("2/4")
    (hub.share / shards(hub)[1]).unlink()
    pull("3/4")
    assert_k3_holds(hub, range(3, 9), trunk=False, fetched_once=False)


def expert_bytes(folder, ids):
    source = open_source(folder)
    matrices = (
        source.find(part, entry)
        for entry in build(source).manifest.experts
        for expert in ids(entry.count)
        for part in entry.parts(expert)
    )
    planes = (plane for stored in matrices for plane, _ in stored.planes(stored.layout))
    return b"".join(read_bytes(*plane).tobytes() for plane in planes)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "container"])
def test_stacked_experts_and_containers(hub, tiny_k3, tmp_path, family):
    whole = tmp_path / "whole"
    if family == "container":
        succeed("convert", tiny_k3, whole, "--threads", 1)
    else:
        ALL_WRITERS[family](whole)
    hub.files = contents(whole)
    assert pull("2/2").returncode == 0

    def ours(count):
        return [0, *range(count // 2, count)]

    assert expert_bytes(hub.share, ours) == expert_bytes(whole, ours)
    if family == "container":
        with pytest.raises(CheckpointError, match="damaged"):
            expert_bytes(hub.share, lambda count: [2])
    else:
        assert not any(expert_bytes(hub.share, lambda count: [1]))
    assert pull("1/2").returncode == 0
    assert all((hub.share / name).read_bytes() == hub.files[name] for name in shards(hub))


def test_damage_to_a_container_is_found_and_mended(hub, tiny_k3, tmp_path):
    succeed("convert", tiny_k3, tmp_path / "whole", "--threads", 1)
    hub.files = contents(tmp_path / "whole")
    source = open_source(tmp_path / "whole")
    entry = build(source).manifest.experts[0]
    codes = source.find(entry.parts(EXPERTS - 1).gate, entry).codes
    sound = hub.files[codes.path.name]
    damaged = bytearray(sound)
    damaged[codes.offset] ^= 1
    hub.files[codes.path.name] = bytes(damaged)
    assert_fails(pull("2/2"), "arrived damaged")
    with pytest.raises(CheckpointError, match="unfinished"):
        locate_share(HUB_ID)
    hub.files[codes.path.name] = sound
    assert pull("2/2").returncode == 0


def test_a_share_never_passes_for_the_model(hub, tiny_k3, tmp_path):
    pull("1/2")
    assert not list(hub.snapshot.glob("*.safetensors"))
    for command in (
        ("check", HUB_ID),
        ("check", hub.share),
        ("convert", hub.share, tmp_path / "out"),
    ):
        assert_fails(colibri(*command), "holds only share 1/2")
    with pytest.raises(CheckpointError, match="only a share"):
        open_source(tiny_k3, [hub.share])

    assert succeed("pull", HUB_ID).stdout == f"{hub.snapshot}\n"
    require_whole(hub.snapshot)
    assert locate_share(HUB_ID) is None
    assert pull("2/2").stdout == f"{hub.snapshot}\n"


def test_list_and_rm_know_a_share(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("COLIBRI_CACHE_DIR", str(tmp_path / "cache"))  # without other tests' models
    pull("4/4")
    (model,) = as_json("list")["models"]
    assert (model["state"], model["share"]) == ("share", {"held": ["4/4"], "pending": []})
    assert model["download_bytes"] < sum(len(hub.files[name]) for name in shards(hub))
    assert "with share 4/4" in succeed("rm", HUB_ID, "--yes").stderr
    assert not hub.share.exists()


def test_room_and_consent_are_for_the_share_alone(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(download, "ASK_ABOVE_BYTES", 0)
        assert_fails(pull("2/4"), "--yes")
    needed = sum(
        (k3_mask(hub.files[name], {0, 3, 4, 5}, trunk=False) > times_asked(hub, name)).sum()
        for name in shards(hub)
    )
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed - 1))
    assert_fails(pull("2/4"), "are free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=needed))
    assert pull("2/4").returncode == 0


def test_refusals(hub, tmp_path):
    for share in "0/4", "5/4", "3-2/4", "two":
        assert_fails(pull(share), share)
    assert_fails(colibri("pull", f"{HUB_ID}:Q4_K_M", "--share", "1/2"), "GGUF")
    hub.files = contents(ALL_WRITERS["llama"](tmp_path / "dense"))
    hub.ignores_ranges = True
    assert_fails(pull("1/2"), "range of bytes")
    hub.ignores_ranges = False
    assert_fails(pull("1/2"), "no experts")


def test_ranges_are_subtracted_as_sets_are():
    random = np.random.default_rng(0)

    def as_set(ranges):
        return {byte for start, end in ranges for byte in range(start, end)}

    for _ in range(300):
        starts = random.integers(0, 40, (2, 5))
        kept, removed = np.stack([starts, starts + random.integers(0, 9, (2, 5))], -1).tolist()
        assert as_set(sparse.without(kept, removed)) == as_set(kept) - as_set(removed)
