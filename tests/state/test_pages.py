"""Snapshots share full pages, in memory and on disk."""

import hashlib
import struct

import pytest

import colibri_py
from colibri_py.state.store import StateStore
from tests.engine.running import prompt

OPTIONS = {"temperature": 0, "max_tokens": 3}
FIRST = prompt(300)


@pytest.fixture(params=["tiny_k3", "tiny_granite"])
def folder(request):
    return request.getfixturevalue(request.param)


def load(folder, **settings):
    return colibri_py.load(folder, backend="cpu", **settings)


def next_turn(result):
    return result.prompt_ids + result.ids + prompt(100)


def test_a_snapshot_copies_no_full_page(folder, monkeypatch):
    model = load(folder)
    layout = model._engine.with_state(lambda room: room.store.layout)
    copied, read = [], StateStore.read
    monkeypatch.setattr(StateStore, "read", lambda *a: copied.append(a[1].size) or read(*a))
    second = next_turn(model.generate(FIRST, **OPTIONS))
    assert layout.page_bytes not in copied
    assert model.generate(second, **OPTIONS).stats.cached_tokens == len(FIRST) + 2
    assert copied.count(layout.page_bytes) == 1  # the one that the second turn goes on in
    pages = [b for b in model._engine.snapshots.blocks() if b.size == layout.page_bytes]
    assert (len(model._engine.snapshots), len(pages)) == (4, 5)


@pytest.mark.parametrize("exact", [False, True])
def test_a_turn_writes_only_its_new_pages(folder, tmp_path, exact):
    def pages():
        return {path: path.stat().st_ino for path in tmp_path.glob("*.colibri-page")}

    with load(folder, state_dir=tmp_path, exact=exact) as model:
        second = next_turn(model.generate(FIRST, **OPTIONS))
        expected = model.generate(second, **OPTIONS, owner="another")
    before = pages()
    with load(folder, state_dir=tmp_path, exact=exact) as model:
        result = model.generate(second, **OPTIONS)
    assert result.stats.cached_tokens == len(FIRST) + 2
    assert not exact or result.ids == expected.ids
    assert (len(before), len(pages())) == (2 + 3, 3 + 3)
    assert before.items() <= pages().items()


@pytest.mark.parametrize("kept", [100, 128, 200, 256, 280])
def test_a_file_serves_any_beginning_with_the_same_bits(tiny_granite, tmp_path, kept):
    ids = FIRST[:kept] + prompt(4)
    load(tiny_granite, state_dir=tmp_path, exact=True).generate(FIRST, **OPTIONS)
    sampled = {"temperature": 5, "seed": 1, "max_tokens": 8}
    result = load(tiny_granite, state_dir=tmp_path, exact=True).generate(ids, **sampled)
    assert result.stats.cached_tokens == kept
    assert result.ids == load(tiny_granite, exact=True).generate(ids, **sampled).ids


def test_files_are_laid_out_as_version_2_says(tiny_k3, tmp_path):
    load(tiny_k3, state_dir=tmp_path).generate(FIRST, max_tokens=1)
    (path,) = tmp_path.glob("*.colibri-state")
    content = path.read_bytes()
    _, version, identity, tokens, logits, state = struct.unpack_from("<8sI32sIIQ", content)
    assert (version, len(content)) == (2, 60 + 4 * (tokens + logits) + 2 * 32 + state + 32)
    for digest in struct.unpack_from("32s32s", content, 60 + 4 * tokens):
        page = tmp_path / f"{hashlib.sha256(identity + digest).hexdigest()[:32]}.colibri-page"
        assert hashlib.sha256(page.read_bytes()).digest() == digest
        assert page.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("damage", ["changed", "cut", "missing"])
def test_a_damaged_page_is_not_used_and_is_written_again(folder, tmp_path, caplog, damage):
    def cached():
        return load(folder, state_dir=tmp_path).generate(FIRST, max_tokens=1).stats.cached_tokens

    cached()
    page = next(tmp_path.glob("*.colibri-page"))
    content = page.read_bytes()
    page.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "changed" else b""))
    if damage == "missing":
        page.unlink()
    assert [cached(), cached()] == [0, len(FIRST)]
    assert ("fails its checksum" in caplog.text) == (damage != "missing")


def test_pages_count_towards_the_folders_size_and_outlast_their_snapshots(tiny_granite, tmp_path):
    def size():
        return sum(path.stat().st_size for path in tmp_path.iterdir())

    load(tiny_granite, state_dir=tmp_path).generate(prompt(290), **OPTIONS)
    room = int(2.5 * size())
    model = load(tiny_granite, state_dir=tmp_path, state_size=room / 1e9)
    for length in range(291, 297):
        model.generate(prompt(length), **OPTIONS)
        assert size() <= room
    assert len(list(tmp_path.glob("*.colibri-state"))) == 2
    for length in 295, 296:
        restarted = load(tiny_granite, state_dir=tmp_path)
        assert restarted.generate(prompt(length), **OPTIONS).stats.cached_tokens == length - 1
