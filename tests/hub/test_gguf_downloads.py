"""Fetching, listing and removing one quantization of a repository."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from gguf import GGUFWriter
from huggingface_hub import constants

from colibri_py.errors import CheckpointError, InputError
from colibri_py.hub import cache, download
from colibri_py.hub.locate import locate, locate_offline, preview
from colibri_py.hub.stored import find_stored, remove
from colibri_py.weights.sources.gguf.header import read_header
from tests.support.mock_hub import HUB_ID, mock_hub

SINGLE = "M-Q8_0.gguf"
PARTS = [f"Q4_K_M/M-Q4_K_M-0000{part}-of-00002.gguf" for part in (1, 2)]
SPLIT_ID = f"{HUB_ID}:Q4_K_M"


def gguf_bytes(folder, title, *, header_bytes=0, weights=8):
    writer = GGUFWriter(folder / "made.gguf", "llama")
    writer.add_name(title + " " * header_bytes)
    writer.add_tensor("output.weight", np.ones(weights, np.float32))
    writer.add_tensor("rope_freqs.weight", np.full(8, 3, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return (folder / "made.gguf").read_bytes()


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files = {name: gguf_bytes(tmp_path, name) for name in (SINGLE, *PARTS, "mmproj.gguf")}
        hub.files["config.json"] = b"{}"
        hub.root = hub.snapshot.parents[1]
        yield hub


def fetched(hub):
    return sorted(name for name, _ in hub.sent)


def test_only_the_named_quantization_is_fetched_and_only_once(hub, monkeypatch):
    assert locate(f"hf.co/{HUB_ID}:q4_k_m") == hub.snapshot / PARTS[0]
    assert fetched(hub) == PARTS
    hub.requests = 0
    monkeypatch.setattr(cache, "has_checksum", None)  # a start reads no file through
    assert locate(SPLIT_ID) == locate_offline(SPLIT_ID) == hub.snapshot / PARTS[0]
    assert locate(f"{hub.root}:Q4_K_M") == hub.snapshot / PARTS[0]
    assert hub.requests == 0


def test_a_repository_with_several_asks_for_one_even_offline(hub, monkeypatch):
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(CheckpointError, match=f"several GGUF models.*as in {SPLIT_ID}.*Q8_0"):
            locate(HUB_ID)
    assert hub.sent == []


def test_a_repository_with_one_needs_no_quantization(hub):
    del hub.files[SINGLE]
    assert locate(HUB_ID) == hub.snapshot / PARTS[0]
    hub.requests = 0
    assert locate(HUB_ID) == locate_offline(HUB_ID) == hub.snapshot / PARTS[0]
    assert hub.requests == 0


def test_safetensors_win_unless_a_quantization_is_named(hub):
    hub.files["model.safetensors"] = b"weights"
    assert locate(f"{HUB_ID}:Q8_0") == hub.snapshot / SINGLE
    assert locate(HUB_ID) == hub.snapshot
    assert fetched(hub) == [SINGLE, "config.json", "model.safetensors"]


def test_another_programs_download_serves_offline(hub, monkeypatch):
    locate(SPLIT_ID)
    shutil.rmtree(hub.root / "colibri")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(SPLIT_ID) == locate(HUB_ID) == hub.snapshot / PARTS[0]
    (hub.snapshot / PARTS[1]).unlink()
    with pytest.raises(CheckpointError, match=r"00002\.gguf is missing or damaged"):
        locate(SPLIT_ID)


def test_a_new_commit_leaves_the_cached_quantization_as_it_is(hub):
    first = locate(SPLIT_ID)
    (hub.snapshot / PARTS[1]).resolve().write_bytes(b"GGUF")
    hub.commit = "1" * 40
    assert locate(f"{HUB_ID}:Q8_0").parent.name == hub.commit
    assert locate(SPLIT_ID) == first
    assert (hub.snapshot / PARTS[1]).read_bytes() == hub.files[PARTS[1]]


def test_a_part_that_the_hub_lacks_is_named_first(hub):
    del hub.files[PARTS[1]]
    with pytest.raises(CheckpointError, match=f"has no {PARTS[1]}"):
        locate(SPLIT_ID)
    assert hub.sent == []


def test_a_large_download_needs_room_and_consent(hub, monkeypatch):
    monkeypatch.setattr(download, "ASK_ABOVE_BYTES", len(hub.files[PARTS[0]]))
    with pytest.raises(InputError, match="--yes"):
        locate(SPLIT_ID)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1))
    with pytest.raises(CheckpointError, match="are free"):
        locate(SPLIT_ID, yes=True)
    assert hub.sent == []


def test_parts_in_other_folders_are_not_fetched(hub, tmp_path):
    moved = [tmp_path / name.partition("/")[2] for name in PARTS]
    for path, name in zip(moved, PARTS, strict=True):
        path.write_bytes(hub.files[name])
    assert locate(SPLIT_ID, [tmp_path]) == moved[0]
    assert hub.sent == []
    moved[0].unlink()
    assert locate(SPLIT_ID, [tmp_path]) == hub.snapshot / PARTS[0]
    assert fetched(hub) == PARTS[:1]


@pytest.mark.parametrize(
    "hub_does", [{}, {"ignores_ranges": True}, {"most_bytes_a_reply": 900_000}]
)
def test_a_preview_has_the_header_and_no_weights(hub, tmp_path, hub_does):
    content = hub.files[SINGLE] = gguf_bytes(tmp_path, "M", header_bytes=1_500_000, weights=2**20)
    vars(hub).update(hub_does)
    with preview(f"{HUB_ID}:Q8_0") as model:
        header, outlined = read_header(model.path), model.path.read_bytes()
    assert model.download_bytes == len(content) == len(outlined)
    assert outlined[: header.size] == content[: header.size]
    assert outlined[-32:] == content[-32:]  # RoPE's divisors
    assert not any(outlined[2**21 : -32])
    assert not model.path.exists()
    assert hub.cached() == set()
    assert bool(hub.sent) == hub.ignores_ranges


def test_the_check_sees_every_part_before_a_download(hub):
    def refuse(first):
        titles = [
            read_header(part).metadata["general.name"] for part in sorted(first.parent.iterdir())
        ]
        assert titles == PARTS
        raise CheckpointError(f"{first} cannot run")

    with pytest.raises(CheckpointError, match=rf"^{HUB_ID}/M-Q4_K_M-00001-of-00002\.gguf cannot"):
        locate(SPLIT_ID, check=refuse)
    assert hub.sent == []


def test_a_quantization_is_counted_and_removed_on_its_own(hub, tmp_path):
    single = locate(f"{HUB_ID}:Q8_0")
    hub.cut_off_at[PARTS[0]] = hub.cut_off_at[PARTS[1]] = 100
    with pytest.raises(CheckpointError, match="download failed"):
        locate(SPLIT_ID)
    split = find_stored(SPLIT_ID.lower(), tmp_path)
    assert (split.name, split.state(())) == (SPLIT_ID, "incomplete")
    assert split.download_bytes >= 100
    remove(split)
    assert [p for p in (hub.root / "blobs").iterdir() if p.suffix != ".lock"] == [single.resolve()]
    with pytest.raises(CheckpointError, match="nor in the cache"):
        find_stored(SPLIT_ID, tmp_path)
    last = find_stored(f"{HUB_ID}:Q8_0", tmp_path)
    assert last.state(()) == "ready"
    remove(last)
    assert not hub.root.exists()
