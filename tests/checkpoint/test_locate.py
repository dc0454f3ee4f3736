"""The hub's download is replaced by a copy into a temporary cache, so nothing here connects."""

import json
import logging
from fnmatch import fnmatch

import huggingface_hub
import pytest
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled

from colibri_py.checkpoint.locate import locate
from colibri_py.checkpoint.shards import INDEX_FILE
from colibri_py.errors import CheckpointError

HUB_ID = "owner/model"
REVISION = "0" * 40
WEIGHT_MAP = {"a": "1.safetensors", "b": "2.safetensors", "vision_tower.c": "3.safetensors"}
NEEDED = {"config.json", "tokenizer.json", INDEX_FILE, "1.safetensors", "2.safetensors"}
UNWANTED = {"modeling.py", "pytorch_model.bin", "3.safetensors", "consolidated.safetensors"}


class FakeHub:
    def __init__(self, cache):
        self.repository = cache / "models--owner--model"
        self.snapshot = self.repository / "snapshots" / REVISION
        self.files = dict.fromkeys(NEEDED | UNWANTED, "{}")
        self.files[INDEX_FILE] = json.dumps({"weight_map": WEIGHT_MAP})
        self.failure = None
        self.calls = 0

    def download(self, hub_id, allow_patterns):
        self.calls += 1
        self.showed_bars = not are_progress_bars_disabled()
        logging.getLogger("huggingface_hub.utils").warning("a remark on rate limits")
        if self.failure:
            raise self.failure
        self.snapshot.mkdir(parents=True, exist_ok=True)
        (self.repository / "refs").mkdir(exist_ok=True)
        (self.repository / "refs" / "main").write_text(REVISION)
        for name, text in self.files.items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (self.snapshot / name).write_text(text)
        return str(self.snapshot)

    def cached(self):
        return {path.name for path in self.snapshot.iterdir()}


class UnknownRepository(errors.RepositoryNotFoundError):
    def __init__(self):
        """The real error wants a response of whichever HTTP client the hub uses."""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = FakeHub(tmp_path.resolve() / "cache")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.repository.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    return hub


def test_a_folder_is_taken_as_given(hub, tmp_path, monkeypatch):
    (tmp_path / HUB_ID).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert locate(tmp_path) == tmp_path
    assert locate("~/owner") == tmp_path / "owner"
    assert locate(HUB_ID).samefile(tmp_path / HUB_ID)
    assert hub.calls == 0


@pytest.mark.parametrize("name", ["./k3", "/no/k3", "~/k3/no", "~no-such-user/k3", "k3", "a/b/c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, name):
    with pytest.raises(CheckpointError, match=name):
        locate(name)
    assert hub.calls == 0


def test_a_file_or_an_empty_name_is_refused():
    with pytest.raises(CheckpointError, match="is a file"):
        locate(__file__)
    with pytest.raises(CheckpointError, match="empty"):
        locate("")


def test_only_what_the_text_model_needs_is_fetched_and_only_once(hub):
    assert locate(HUB_ID) == hub.snapshot
    assert hub.cached() == NEEDED
    hub.calls = 0
    assert locate(HUB_ID) == hub.snapshot
    assert hub.calls == 0


def test_weights_without_an_index_are_fetched(hub):
    hub.files = dict.fromkeys(["config.json", "model.safetensors", "modeling.py"], "{}")
    locate(HUB_ID)
    assert hub.cached() == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("lost", ["2.safetensors", "tokenizer.json", "config.json"])
def test_an_incomplete_copy_is_completed(hub, lost):
    (locate(HUB_ID) / lost).unlink()
    locate(HUB_ID)
    assert hub.cached() == NEEDED


def test_cached_weights_serve_offline_without_a_tokenizer(hub):
    (locate(HUB_ID) / "tokenizer.json").unlink()
    hub.failure = errors.LocalEntryNotFoundError("offline")
    assert locate(HUB_ID) == hub.snapshot


def test_no_weights_are_fetched_for_what_is_not_a_model(hub):
    del hub.files["config.json"]
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        locate(HUB_ID)
    assert "1.safetensors" not in hub.cached()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (UnknownRepository(), "no such model"),
        (errors.LocalEntryNotFoundError("offline\nand more"), "cannot be fetched.*offline$"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_a_failed_download_gives_one_line(hub, failure, cause):
    hub.failure = failure
    with pytest.raises(CheckpointError, match=f"^{HUB_ID} is not a folder, and .*{cause}"):
        locate(HUB_ID)


def test_a_pipe_gets_no_bars_or_remarks(hub, caplog, capsys):
    bars_before = are_progress_bars_disabled()
    locate(HUB_ID)
    assert not hub.showed_bars
    assert not caplog.records
    assert capsys.readouterr() == ("", "")
    assert are_progress_bars_disabled() == bars_before
