"""Finding and downloading a model, from a hub that each test serves for itself."""

import io
import json
import shutil
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled

from colibri_py.errors import CheckpointError, InputError
from colibri_py.hub import download
from colibri_py.hub.locate import locate, locate_offline, preview
from colibri_py.weights.sources.shards import INDEX_FILE
from tests.support.mock_hub import HUB_ID, mock_hub

WEIGHT_MAP = {"a": "1.safetensors", "b": "2.safetensors", "vision_tower.c": "3.safetensors"}
NEEDED = {"config.json", "tokenizer.json", INDEX_FILE, "1.safetensors", "2.safetensors"}
UNWANTED = {"modeling.py", "pytorch_model.bin", "3.safetensors", "consolidated.safetensors"}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        hub.files = {name: name.encode() * 100 for name in NEEDED | UNWANTED}
        hub.files[INDEX_FILE] = json.dumps({"weight_map": WEIGHT_MAP}).encode()
        hub.files["config.json"] = b"{}"
        yield hub


def shards_sent(hub):
    return sorted(sent for sent in hub.sent if sent[0].endswith(".safetensors"))


def test_a_folder_is_taken_as_given(hub, tmp_path, monkeypatch):
    (tmp_path / HUB_ID).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert locate(tmp_path) == tmp_path
    assert locate("~/owner") == tmp_path / "owner"
    assert locate(HUB_ID) == locate(f"./{HUB_ID}") == tmp_path / HUB_ID
    assert hub.requests == 0


@pytest.mark.parametrize("name", ["./k3", "/no/k3", "~/k3/no", "~no-such-user/k3", "k3", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(CheckpointError, match=name):
        locate(name)
    assert hub.requests == 0


def test_a_file_or_an_empty_name_is_refused():
    with pytest.raises(CheckpointError, match="is a file"):
        locate(__file__)
    with pytest.raises(CheckpointError, match="empty"):
        locate("")


def test_only_what_the_text_model_needs_is_fetched_and_only_once(hub):
    assert locate(HUB_ID) == hub.snapshot
    assert hub.cached() == NEEDED
    hub.requests = 0
    assert locate(HUB_ID) == hub.snapshot
    assert hub.requests == 0


def test_weights_without_an_index_are_fetched(hub):
    hub.files = dict.fromkeys(["config.json", "model.safetensors", "modeling.py"], b"{}")
    locate(HUB_ID)
    assert hub.cached() == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("lost", ["2.safetensors", "tokenizer.json", "config.json"])
def test_an_incomplete_copy_is_completed(hub, lost):
    (locate(HUB_ID) / lost).unlink()
    locate(HUB_ID)
    assert hub.cached() == NEEDED


def test_cached_weights_serve_offline_without_a_tokenizer(hub, monkeypatch):
    (locate(HUB_ID) / "tokenizer.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(HUB_ID) == hub.snapshot


def test_no_weights_are_fetched_for_what_is_not_a_model(hub):
    del hub.files["config.json"]
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        locate(HUB_ID)
    assert "1.safetensors" not in hub.cached()


def test_a_failed_download_gives_one_line(hub, monkeypatch):
    hub.snapshot.parents[2].write_text("a file in the cache's place")
    with pytest.raises(CheckpointError, match=f"^{HUB_ID} is not a folder, and .*Not a dir.*$"):
        locate(HUB_ID)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=f"^{HUB_ID} is not a folder, and cannot be fetched"):
        locate(HUB_ID)


def test_an_unknown_model_is_named():
    with pytest.raises(CheckpointError, match=r"^owner/other is not a folder.*no such model"):
        locate("owner/other")


def test_a_pipe_gets_no_bars_or_remarks(caplog, capsys):
    bars_before = are_progress_bars_disabled()
    locate(HUB_ID)
    assert not caplog.records
    assert capsys.readouterr() == ("", "")
    assert are_progress_bars_disabled() == bars_before


def test_a_download_that_was_cut_off_goes_on_from_there(hub):
    hub.cut_off_at["2.safetensors"] = 500
    with pytest.raises(CheckpointError, match="download failed"):
        locate(HUB_ID)
    assert "2.safetensors" not in hub.cached()
    hub.cut_off_at.clear()
    assert (locate(HUB_ID) / "2.safetensors").read_bytes() == hub.files["2.safetensors"]
    assert shards_sent(hub) == [("1.safetensors", 0), ("2.safetensors", 0), ("2.safetensors", 500)]


def test_a_damaged_first_part_is_noticed_and_fetched_again(hub):
    shard = locate(HUB_ID) / "2.safetensors"
    blob = shard.resolve()
    shard.unlink()
    blob.rename(blob.with_suffix(".partial")).write_bytes(bytes(500))
    locate(HUB_ID)
    assert hub.sent[-2:] == [("2.safetensors", 500), ("2.safetensors", 0)]
    assert shard.read_bytes() == hub.files["2.safetensors"]


def test_shards_in_other_folders_are_not_fetched(hub, tmp_path):
    (tmp_path / "2.safetensors").touch()
    locate(HUB_ID, [tmp_path])
    assert shards_sent(hub) == [("1.safetensors", 0)]


@pytest.mark.parametrize(
    ("free", "yes", "message"),
    [(1e12, False, r"of 21\.0 GB.*--yes"), (5e9, True, r"21\.0 GB more.*only 5\.0 GB are free")],
)
def test_a_large_download_needs_room_and_consent(hub, monkeypatch, free, yes, message):
    hub.claimed_sizes = {"1.safetensors": 11 * 10**9, "2.safetensors": 10**10}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    with pytest.raises((CheckpointError, InputError), match=message):
        locate(HUB_ID, yes=yes)
    assert shards_sent(hub) == []


def test_a_terminal_is_asked(hub, monkeypatch):
    monkeypatch.setattr(download, "ASK_ABOVE_BYTES", 1000)
    monkeypatch.setattr(sys, "stdin", Terminal("n\ny\n"))
    monkeypatch.setattr(sys, "stderr", Terminal())
    with pytest.raises(InputError, match="was not downloaded"):
        locate(HUB_ID)
    assert shards_sent(hub) == []
    locate(HUB_ID)
    assert hub.cached() == NEEDED


def test_yes_spares_the_question(hub, monkeypatch):
    monkeypatch.setattr(download, "ASK_ABOVE_BYTES", 1000)
    locate(HUB_ID, yes=True)
    assert hub.cached() == NEEDED


def test_a_look_at_a_model_fetches_the_config_or_nothing(hub):
    with pytest.raises(CheckpointError, match="nor in the Hugging Face cache"):
        locate_offline(HUB_ID)
    assert hub.requests == 0
    with preview(HUB_ID) as model:
        assert model.path == locate_offline(HUB_ID) == hub.snapshot
    assert hub.cached() == {"config.json"}


def test_nvfp4_is_not_downloaded(hub):
    hub.files["config.json"] = b'{"quantization_config": {"format": "nvfp4-pack-quantized"}}'
    with pytest.raises(CheckpointError, match="NVFP4 format"):
        locate(HUB_ID)
    assert shards_sent(hub) == []


def test_an_mlx_model_is_fetched_as_any_other(hub):
    hub.files["config.json"] = b'{"quantization": {"bits": 4, "group_size": 64}}'
    locate(HUB_ID)
    assert hub.cached() == NEEDED
