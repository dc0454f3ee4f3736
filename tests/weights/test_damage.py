"""What colibri writes has checksums: a cache is made again, and a container is refused by name."""

import json
import shutil

import numpy as np
import pytest

import colibri_py
from colibri_py import CheckpointError
from colibri_py._native import CHECKSUM_BLOCK, File, crc32c
from colibri_py.weights import cache
from colibri_py.weights.sources.open_files import read_bytes
from colibri_py.weights.sources.safetensors import header_bytes, read_header, read_tensors
from tests.cli.command import colibri, succeed
from tests.support.tiny_models import write_granite
from tests.weights.defaults import STREAMED, answer, converted, flip, fresh_answer, shards
from tests.weights.running import join_file, split_file

EXPERT = "model.layers.1.block_sparse_moe.output_linear.from_row_128.weight"


@pytest.fixture(scope="module")
def expected(tiny_granite):
    return fresh_answer(tiny_granite)


@pytest.fixture(scope="module")
def sound_container(tiny_granite, tmp_path_factory):
    return converted(tiny_granite, tmp_path_factory.mktemp("container"))


@pytest.fixture
def container(sound_container, tmp_path):
    return shutil.copytree(sound_container, tmp_path / "container")


@pytest.fixture
def prepared(tiny_granite, tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    fresh_answer(tiny_granite)
    [path] = shards(tmp_path / "cache")
    return path


def rot(path, place):
    """As a drive does it, which leaves the file's times as the cache noted them."""
    flip(path, place)
    cache.note_sound(File(path), path.parent)


@pytest.mark.parametrize("plain", [False, True])
def test_the_checksum_is_crc32c(plain):
    assert crc32c(b"123456789", plain=plain) == 0xE3069283  # its published check value
    content = np.random.default_rng(0).bytes(1001)
    assert crc32c(content[13:], crc32c(content[:13]), plain=plain) == crc32c(content)


def test_the_checksums_are_written_as_documented(container):
    [shard] = shards(container)
    content, (header, data) = shard.read_bytes(), split_file(shard)
    begin, end = header[header["__metadata__"]["colibri.origin"] + ".checksums"]["data_offsets"]
    opening, covered = content[: -len(data)], content[: begin - end]
    blocks = [covered[at : at + CHECKSUM_BLOCK] for at in range(0, len(covered), CHECKSUM_BLOCK)]
    seed = crc32c(opening, plain=True)
    sums = [crc32c(block, seed, plain=True) for block in blocks]
    assert np.frombuffer(data[begin:], "<u4").tolist() == sums
    listed = json.loads((container / "config.json").read_text())["colibri_container"]["checksums"]
    assert listed[shard.name] == f"{seed:08x}"


def test_a_read_fails_just_if_it_touches_the_damaged_block(container):
    [shard] = shards(container)
    first = 100 * CHECKSUM_BLOCK
    flip(shard, first + 1000)
    content, random = shard.read_bytes(), np.random.default_rng(0)
    file = File(shard)
    read_tensors(file)
    outcomes = set()
    for _ in range(300):
        size = int(random.choice([1, 5000, 4 * CHECKSUM_BLOCK, 300_000]))
        start = int(first + random.integers(-size - 9000, 9000))
        touches = start < first + CHECKSUM_BLOCK and start + size > first
        outcomes.add(touches)
        if touches:
            with pytest.raises(CheckpointError, match=f"from byte {first} do not match"):
                read_bytes(file, start, size)
        else:
            assert read_bytes(file, start, size).tobytes() == content[start : start + size]
    assert outcomes == {False, True}


@pytest.mark.parametrize("settings", [{}, STREAMED])
def test_an_overwritten_prepared_file_is_made_again(tiny_granite, prepared, expected, settings):
    sound = prepared.read_bytes()
    for place in (20, read_header(prepared)[EXPERT].offset, len(sound) - 1):
        flip(prepared, place)
        assert fresh_answer(tiny_granite, **settings) == expected
        assert prepared.read_bytes() == sound


def test_rot_that_loading_meets_is_mended_at_once(tiny_granite, prepared, expected):
    sound = prepared.read_bytes()
    rot(prepared, read_header(prepared)[EXPERT].offset)
    assert fresh_answer(tiny_granite) == expected
    assert prepared.read_bytes() == sound


def test_rot_that_streaming_meets_is_named_and_then_mended(tiny_granite, prepared, expected):
    rot(prepared, read_header(prepared)[EXPERT].offset)
    with (
        colibri_py.load(tiny_granite, **STREAMED) as model,
        pytest.raises(CheckpointError, match=f"{prepared} is damaged"),
    ):
        answer(model)
    assert fresh_answer(tiny_granite, **STREAMED) == expected


def test_a_prepared_file_of_another_model_is_not_taken(tiny_granite, prepared, expected, tmp_path):
    fresh_answer(write_granite(tmp_path / "other", seed=1), cache_dir=tmp_path / "elsewhere")
    shutil.copyfile(shards(tmp_path / "elsewhere")[0], prepared)
    assert fresh_answer(tiny_granite) == expected


@pytest.mark.parametrize("tensor", [EXPERT, "model.norm.weight", "model.embed_tokens.weight", None])
def test_a_damaged_container_is_refused_by_name(container, tensor):
    [shard] = shards(container)
    if tensor:
        flip(shard, read_header(shard)[tensor].offset + 1)
    else:  # a space becomes a tab, so the header still parses
        flip(shard, len(header_bytes(File(shard))) - 1, ord(" ") ^ ord("\t"))
    for settings in {}, STREAMED:
        with pytest.raises(CheckpointError, match=f"{shard} is damaged"):
            fresh_answer(container, **settings)


def test_a_deep_check_finds_damage_and_converting_again_mends_it(container, tiny_granite):
    [shard] = shards(container)
    assert "1 match, 0 do not, 0 unknown" in succeed("check", container, "--deep").stdout
    sound = shard.read_bytes()
    flip(shard, len(sound) // 2)
    checked = colibri("check", container, "--deep")
    assert checked.returncode == 1 and f"{shard} is damaged" in checked.stdout
    converted(tiny_granite, container)
    assert shard.read_bytes() == sound


def test_what_was_found_sound_is_checked_again_after_a_write(container, tmp_path):
    other = converted(write_granite(tmp_path / "other", seed=1), tmp_path / "converted")
    [shard] = shards(container)
    with colibri_py.load(container, **STREAMED) as model:
        answer(model)
        shutil.copyfile(other / shard.name, shard)  # with checksums that suit its own bytes
        with pytest.raises(CheckpointError, match=f"{shard} is damaged"):
            answer(model)
    with pytest.raises(CheckpointError, match=f"{shard} is damaged, or is not the shard"):
        fresh_answer(container)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_small_file_is_checked_until_its_owner_says_otherwise(container, expected, name):
    path, config = container / name, container / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": "1.0"}, indent=1))
    with pytest.raises(CheckpointError, match=f"{path} is damaged.*on purpose"):
        fresh_answer(container)
    values = json.loads(config.read_text())
    del values["colibri_container"]["checksums"][name]
    config.write_text(json.dumps(values))
    assert fresh_answer(container) == expected


def test_a_lost_file_of_a_container_is_named(container):
    for path in container / "generation_config.json", *shards(container):
        path.unlink()
        with pytest.raises(CheckpointError, match=f"{path} is missing"):
            fresh_answer(container)


@pytest.mark.parametrize("unfinished", [False, True])
def test_a_container_without_checksums_gains_them(container, tiny_granite, expected, unfinished):
    [shard], config = shards(container), container / "config.json"
    sound, (header, data) = shard.read_bytes(), split_file(shard)
    table = header.pop(header["__metadata__"].pop("colibri.origin") + ".checksums")
    join_file(shard, header, data[: table["data_offsets"][0]])
    values = json.loads(config.read_text())
    del values["colibri_container"]["checksums"]
    config.write_text(json.dumps(values))
    assert fresh_answer(container) == expected
    if unfinished:
        values["colibri_container"]["unfinished"] = "colibri convert"
        config.write_text(json.dumps(values))
    converted(tiny_granite, container)
    assert shard.read_bytes() == sound
    assert fresh_answer(container) == expected
