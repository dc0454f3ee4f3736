"""A model whose shards are split or copied over several folders."""

import os
import re
import shutil

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.shards import INDEX_FILE, Checkpoint
from tests.cli.command import EXACT, as_json
from tests.drives import shim
from tests.engine.running import assert_same_bits, load, prefill_then_decode, prompt

IDS = prompt(24)


@pytest.fixture(scope="module")
def resident_logits(tiny_k3):
    return prefill_then_decode(load(tiny_k3), IDS)


@pytest.fixture
def home(tiny_k3, tmp_path):
    return shutil.copytree(tiny_k3, tmp_path / "home")


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


def spread(home, name, place=shutil.copy, which=slice(None)):
    """A new folder beside `home`, with some of its shards copied or moved there."""
    folder = home.with_name(name)
    folder.mkdir()
    for shard in shards(home)[which]:
        place(shard, folder)
    return folder


def stream(home, dirs, expert_cache=0.00005):
    with shim.folders_as_drives():
        return load(home, dirs=dirs, expert_cache=expert_cache, threads=3)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize("moved", [slice(1, None, 2), slice(None)])
def test_split_folders_give_the_same_bits(home, resident_logits, indexed, moved):
    if not indexed:
        (home / INDEX_FILE).unlink()
    other = spread(home, "other", shutil.move, moved)
    for engine in load(home, dirs=[str(other)]), stream(home, [other]):
        assert_same_bits(prefill_then_decode(engine, IDS), resident_logits)


def stream_with_delays(home, dirs, expert_cache):
    for folder in home, *dirs:
        shim.behave(folder, longest_delay_us=3000)
    engine = stream(home, dirs, expert_cache)
    return prefill_then_decode(engine, IDS), engine.counters(), shim.count(home, "reads")


@pytest.mark.parametrize("expert_cache", [0, 0.00005])
@pytest.mark.parametrize("copies", [0, 2])
def test_copies_and_random_delays_change_no_bit(
    shimmed, home, resident_logits, copies, expert_cache
):
    dirs = [spread(home, f"copy{number}") for number in range(copies)]
    logits, counters, delayed_reads = shimmed(stream_with_delays, home, dirs, expert_cache)
    assert_same_bits(logits, resident_logits)
    by_drive = [counters[f"drive{number}_bytes"] for number in range(1 + copies)]
    assert sum(by_drive) == counters["disk_bytes"]
    assert delayed_reads > 0
    if expert_cache:  # with one slot, the quickest drive may get every read
        assert all(by_drive)


def test_a_run_outlives_the_loss_of_its_own_shards(home, resident_logits):
    engine = load(home, dirs=[spread(home, "copy")], expert_cache=0, threads=3)
    first, *others = shards(home)[1:]
    os.truncate(first, 100)
    for shard in others:
        shard.unlink()
    assert_same_bits(prefill_then_decode(engine, IDS), resident_logits)
    assert engine.counters()["dropped_copies"] == 1  # the others are still open


def test_each_distinct_file_is_listed_once(home):
    other = spread(home, "other", which=slice(1))
    first, *rest = shards(home)
    expected = [(first, other / first.name), *((shard,) for shard in rest)]
    assert Checkpoint(home, [other, home, other]).copies == expected


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "it has .* bytes, not"),
        (lambda content: content.replace(b"layers.1", b"layers.7", 1), "their headers differ"),
    ],
)
def test_a_different_copy_is_refused_by_name(home, damage, cause):
    copy = shards(spread(home, "other"))[1]
    copy.write_bytes(damage(copy.read_bytes()))
    named = re.escape(f"{copy} is not a copy of {home / copy.name}: ")
    with pytest.raises(CheckpointError, match=named + cause):
        Checkpoint(home, [copy.parent])


@pytest.mark.parametrize("indexed", [True, False])
def test_a_useless_folder_is_refused(home, tiny_granite, indexed):
    if not indexed:
        (home / INDEX_FILE).unlink()
    for folder, cause in [
        (home / "absent", "is missing"),
        (home / "config.json", "cannot be read: Not a directory"),
        (tiny_granite, "holds no shard of this model"),
    ]:
        with pytest.raises(CheckpointError, match=re.escape(f"{folder} {cause}")):
            Checkpoint(home, [folder])


def test_a_shard_in_no_folder_is_named(home):
    other = spread(home, "other", shutil.move, slice(2))
    lost = shards(other)[1]
    lost.unlink()
    with pytest.raises(CheckpointError, match=f"{lost.name} is missing"):
        Checkpoint(home, [other])


def test_the_option_and_the_variable_name_folders(home, tiny_k3):
    first, second = (spread(home, name, shutil.move, slice(2)) for name in ("one 1", "two"))

    def reply(model, *options, env=None):
        options = (*EXACT, "--max-tokens", 4, "--temp", 0, *options)
        return as_json("run", model, "Hello", *options, env=env)["ids"]

    expected = reply(tiny_k3)
    assert reply(home, "--dir", first, "--dir", second) == expected
    assert reply(home, env={"K3_DIRS": f"{first}{os.pathsep}{second}"}) == expected
