"""A model that is named by its id: refused early, waited for, and whole in the end."""

import json
import shutil
import time
from email.utils import formatdate

import huggingface_hub
import pytest
from huggingface_hub import constants

import colibri_py
from colibri_py.errors import CheckpointError, ColibriError
from colibri_py.hub import client as hub_module
from colibri_py.hub.client import MOST_TRIES, Hub
from colibri_py.hub.locate import locate, preview
from colibri_py.weights.sources.safetensors import read_header
from colibri_py.weights.sources.shards import INDEX_FILE
from tests.inputs.using import invoke
from tests.support.mock_hub import DROP, HUB_ID, REVISION, mock_hub
from tests.support.tiny_families import WRITERS, write_glm, write_olmoe
from tests.text.vocabularies import TEMPLATE

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
NAMED_TEMPLATE = "additional_chat_templates/tool_use.jinja"
REQUESTS = [
    ("GET", "model"),  # its latest commit
    ("GET", REVISION),  # that commit's files
    *((method, name) for method in ("HEAD", "GET") for name in ("config.json", SECOND)),
]


def in_two_shards(folder, is_in_second=None):
    """The files of a model that was written in one. By default its tensors take turns."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    whole, weight_map = files.pop("model.safetensors"), {}
    tensors = list(read_header(folder / "model.safetensors").values())
    second = [t for t in tensors if is_in_second(t.name)] if is_in_second else tensors[1::2]
    for shard, own in (FIRST, [t for t in tensors if t not in second]), (SECOND, second):
        header, body = {}, bytearray()
        for tensor in own:
            offsets = [len(body), len(body) + tensor.nbytes]
            header[tensor.name] = {
                "dtype": tensor.dtype,
                "shape": tensor.shape,
                "data_offsets": offsets,
            }
            body += whole[tensor.offset : tensor.offset + tensor.nbytes]
            weight_map[tensor.name] = shard
        text = json.dumps(header).encode()
        files[shard] = len(text).to_bytes(8, "little") + text + body
    return files | {INDEX_FILE: json.dumps({"weight_map": weight_map}).encode()}


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return in_two_shards(write_olmoe(tmp_path_factory.mktemp("olmoe"))) | {
        "generation_config.json": b'{"eos_token_id": [0, 7]}',
        "chat_template.jinja": TEMPLATE.encode(),
        NAMED_TEMPLATE: TEMPLATE.encode() + b"{# tools #}",
    }


@pytest.fixture
def hub(tmp_path, olmoe):
    with mock_hub(tmp_path) as hub:
        hub.files = dict(olmoe)
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """The seconds that a download would have slept."""
    asked = []
    monkeypatch.setattr(Hub, "_sleep", lambda hub, seconds: asked.append(seconds))
    return asked


def assert_whole(hub):
    folder = locate(HUB_ID)
    assert {name: (folder / name).read_bytes() for name in hub.files} == hub.files
    hub.requests = 0
    assert locate(HUB_ID) == folder
    assert hub.requests == 0


def change_json(hub, name, changes):
    hub.files[name] = json.dumps(json.loads(hub.files[name]) | changes).encode()


def assert_refused_early(hub, cause, *arguments):
    result = invoke(*(arguments or ("run", HUB_ID, "Hi")))
    assert result.exit_code in (1, 2)
    assert cause in result.stderr
    assert ("config.json", 0) in hub.sent
    assert not [name for name, _ in hub.sent if name.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "made_up"}, "unknown model type 'made_up'"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"is_causal": False}, "is_causal is false"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_scaling.type"),
        ({"num_experts_per_tok": 9}, "has only 8 experts"),
        ({"num_hidden_layers": 5}, "has no tensor model.layers.4."),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "[1, 32]"),
    ],
)
def test_a_config_is_refused_before_the_shards(hub, changes, cause):
    change_json(hub, "config.json", changes)
    assert_refused_early(hub, cause)


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json", INDEX_FILE]
)
def test_so_is_a_broken_file(hub, name):
    hub.files[name] = b"{"
    assert_refused_early(hub, name)


def test_so_is_a_broken_template(hub):
    hub.files["chat_template.jinja"] = b"{% if %}"
    assert_refused_early(hub, "chat_template.jinja")


def test_so_is_a_shard_that_the_hub_lacks(hub):
    del hub.files[SECOND]
    assert_refused_early(hub, f"has no {SECOND}")


def test_so_is_a_chat_without_a_tokenizer(hub):
    del hub.files["tokenizer.json"]
    assert_refused_early(hub, "a chat needs a tokenizer", "chat", HUB_ID)


def test_so_is_a_context_that_the_model_does_not_have(hub, tmp_path):
    assert_refused_early(hub, "at most 4096", "run", HUB_ID, "Hi", "--ctx", 4097)
    hub.files, hub.commit = in_two_shards(write_glm(tmp_path / "glm", indexer=False)), "1" * 40
    assert_refused_early(hub, "lack the indexer's", "run", HUB_ID, "Hi", "--ctx", 13)


@pytest.mark.parametrize("command", ["serve", "chat", "bench", "verify", "convert"])
def test_by_every_command(hub, tmp_path, command):
    change_json(hub, "config.json", {"model_type": "made_up"})
    more = {"convert": [tmp_path / "out"], "serve": ["--port", 0]}.get(command, [])
    assert_refused_early(hub, "made_up", command, HUB_ID, *more)


@pytest.mark.parametrize("family", WRITERS)
def test_no_sound_model_is_refused(hub, tmp_path, family):
    folder = WRITERS[family](tmp_path / "model")
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    if "model.safetensors" in hub.files:
        hub.files = in_two_shards(folder)
    with colibri_py.load(HUB_ID) as fetched, colibri_py.load(folder) as local:
        assert (fetched.logits([5, 6]) == local.logits([5, 6])).all()


def test_a_rate_limit_is_waited_out(hub):
    hub.failures["HEAD", SECOND] = pending = [(429, {"Retry-After": 1})]
    start = time.monotonic()
    assert invoke("run", HUB_ID, "Hi", "-n", 1).exit_code == 0
    assert not pending
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("request_", REQUESTS, ids=str)
def test_passing_failures_of_any_request(hub, waits, request_):
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    hub.failures[request_] = [
        (503, {}),
        DROP,
        (429, {"Retry-After": 7}),
        (429, {"RateLimit": '"api";r=0;t=55'}),
        (503, {"Retry-After": in_a_minute}),
    ]
    assert_whole(hub)
    assert waits[:4] == [0.5, 1, 7, 55]
    assert 8 < waits[4] <= 60


@pytest.mark.parametrize("request_", REQUESTS, ids=str)
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_ends_it_at_once(hub, waits, request_, status):
    hub.failures[request_] = pending = [(status, {})] * 2
    with pytest.raises(CheckpointError, match=HUB_ID):
        locate(HUB_ID)
    assert (len(pending), waits) == (1, [])


def test_patience_has_its_bounds(hub, waits):
    hub.failures["GET", SECOND] = pending = [(502, {})] * (MOST_TRIES + 1)
    with pytest.raises(CheckpointError, match="answered 502"):
        locate(HUB_ID)
    assert (len(pending), sum(waits)) == (1, 63.5)
    pending[:] = [(429, {"Retry-After": hub_module.MOST_WAIT_S + 1})]
    with pytest.raises(CheckpointError, match="a wait of 601 s"):
        locate(HUB_ID)
    assert sum(waits) == 63.5


def test_a_hub_that_is_not_there_is_given_up_soon(hub, waits):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(CheckpointError, match="cannot be fetched"):
        locate(HUB_ID)
    assert waits == [0.5, 1]


def test_a_connection_may_drop_any_number_of_times_while_it_gets_on(hub, waits):
    size = len(hub.files[SECOND])
    hub.most_bytes_a_reply = step = size // (2 * MOST_TRIES)
    assert_whole(hub)
    assert [first for name, first in hub.sent if name == SECOND] == list(range(0, size, step))


def test_a_mirror_that_cannot_resume(hub, waits):
    hub.cut_off_at[SECOND], hub.ignores_ranges = 500, True
    with pytest.raises(CheckpointError, match="download failed"):
        locate(HUB_ID)
    hub.cut_off_at.clear()
    hub.sent.clear()
    assert_whole(hub)
    assert hub.sent.count((SECOND, 0)) == 1


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose_the_link_and_cut_the_blob(path):
    cut(path)
    path.unlink()


def replace_with_a_cut_copy(path):
    content = path.read_bytes()
    path.resolve().unlink()
    path.unlink()
    path.write_bytes(content[:-1])


DAMAGE = {
    "cut": cut,
    "longer": lambda path: path.write_bytes(path.read_bytes() + b" "),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "dangling": lambda path: path.resolve().unlink(),
    "gone": lambda path: (path.resolve().unlink(), path.unlink()),
    "bad blob": lose_the_link_and_cut_the_blob,
    "bad copy": replace_with_a_cut_copy,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_alone_is_fetched_again(hub, damage):
    folder = locate(HUB_ID)
    hub.commit = "1" * 40  # the model has moved on, but the cache is mended as it was
    for name in hub.files:
        DAMAGE[damage](folder / name)
        hub.sent.clear()
        assert_whole(hub)
        assert hub.sent == [(name, 0)]
    assert locate(HUB_ID) == folder


@pytest.mark.parametrize("name", [SECOND, "generation_config.json", "chat_template.jinja"])
def test_offline_a_lost_file_is_named(hub, monkeypatch, name):
    (locate(HUB_ID) / name).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ColibriError, match=f"{name} is missing or damaged.*offline"):
        colibri_py.load(HUB_ID)


def test_a_cache_that_a_plan_began(hub):
    with preview(HUB_ID) as model:
        cut(model.path / "config.json")
    with preview(HUB_ID) as model:
        assert (model.path / "config.json").read_bytes() == hub.files["config.json"]
    assert hub.cached() == {"config.json"}
    assert_whole(hub)


def test_a_cache_that_huggingface_hub_filled(hub):
    folder = huggingface_hub.snapshot_download(HUB_ID)
    hub.requests = 0
    assert str(locate(HUB_ID)) == folder
    assert hub.requests == 0
    (hub.snapshot / "generation_config.json").unlink()
    assert_whole(hub)


def test_a_cache_without_a_listing(hub, monkeypatch):
    shutil.rmtree(locate(HUB_ID).parents[1] / "colibri")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert locate(HUB_ID) == hub.snapshot
        cut(hub.snapshot / SECOND)
        with pytest.raises(CheckpointError, match=f"{SECOND} is missing or damaged"):
            locate(HUB_ID)
    (hub.snapshot / "generation_config.json").unlink()
    assert_whole(hub)


def test_huggingface_hub_can_use_what_colibri_fetched(hub):
    locate(HUB_ID)
    hub.sent.clear()
    assert huggingface_hub.snapshot_download(HUB_ID) == str(hub.snapshot)
    assert not hub.sent
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_a_drive_without_links(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    cut(locate(HUB_ID) / SECOND)
    assert_whole(hub)
    assert not any(path.is_symlink() for path in hub.snapshot.iterdir())
