"""No client learns of another's text, or of the server's folders."""

import json
import os
import shutil
from pathlib import Path

import pytest

from colibri_py.server.guards import owners_of_keys
from colibri_py.server.paths import PathHider
from tests.cli.command import TIMEOUT_S
from tests.server.process import CHAT, MESSAGES, ask, serving, serving_puppet

ANN, BOB = {"x-api-key": "ann"}, {"authorization": "Bearer bob"}


@pytest.fixture(scope="module")
def shared(tiny_k3):
    with serving(tiny_k3, "--api-key", "ann", "--api-key", "bob") as server:
        yield server


def test_each_key_opens_the_server_and_no_other(shared):
    keys = ANN, BOB, {"x-api-key": "eve"}, {}
    statuses = [shared.http.get("/v1/models", headers=key).status_code for key in keys]
    assert statuses == [200, 200, 401, 401]


def test_only_several_keys_make_owners():
    assert list(owners_of_keys(["ann", "ann"]).values()) == [""]
    assert len(set(owners_of_keys(["ann", "bob"]).values()) - {"", "ann", "bob"}) == 2


def test_the_variable_is_one_key_whatever_its_spaces():
    with serving_puppet(env=os.environ | {"COLI_API_KEY": "two words"}) as server:
        for key, status in [("two words", 200), ("two", 401)]:
            assert server.http.get("/metrics", headers={"x-api-key": key}).status_code == status


def cached_tokens(server, key, path):
    body = ask(f"A secret for {path}. " * 40, max_tokens=1)
    usage = server.http.post(path, json=body, headers=key).json()["usage"]
    if path == CHAT:
        return usage["prompt_tokens_details"]["cached_tokens"]
    return usage["cache_read_input_tokens"]


def test_each_key_has_its_own_snapshots_in_memory_and_on_disk(tiny_k3, tmp_path):
    keys = "--api-key", "ann", "--api-key", "bob"
    with serving(tiny_k3, *keys, "--state-dir", tmp_path) as server:
        ann, bob, ann_again = (cached_tokens(server, key, CHAT) for key in (ANN, BOB, ANN))
        assert ann == bob == 0 < ann_again
        cached_tokens(server, ANN, MESSAGES)
        server.process.terminate()
        assert server.process.wait(TIMEOUT_S) == 0
    with serving(tiny_k3, *keys, "--api-key", "eve", "--state-dir", tmp_path) as server:
        assert cached_tokens(server, {"x-api-key": "eve"}, MESSAGES) == 0
        assert cached_tokens(server, ANN, MESSAGES) > 0


def test_the_metrics_of_a_key_show_nothing_of_anothers_requests(shared):
    def figures(key):
        lines = shared.http.get("/metrics", headers=key).text.splitlines()
        return [line for line in lines if "colibri_responses" not in line]  # which count this

    anns, bobs = figures(ANN), figures(BOB)
    assert shared.http.post(CHAT, json=ask("Hi", max_tokens=2), headers=ANN).status_code == 200
    assert shared.http.post(CHAT, json={}, headers=ANN).status_code == 400
    assert figures(ANN) != anns and figures(BOB) == bobs
    assert 'status="400"' not in shared.http.get("/metrics", headers=BOB).text
    assert not any("expert" in line or "process_" in line for line in bobs)


@pytest.fixture
def private(tmp_path):
    return tmp_path / "Ann O'Hara: private" / "hidden"


def test_a_refusal_by_the_template_names_no_folder(tiny_granite, private):
    folder = shutil.copytree(tiny_granite, private / "granite")
    (folder / "chat_template.jinja").write_text(
        "{% if messages[0].content == 'no' %}{{ raise_exception('not that') }}{% endif %}Hi"
    )
    with serving(folder / "config.json") as server:
        for path in CHAT, MESSAGES, f"{MESSAGES}/count_tokens":
            refusal = server.http.post(path, json=ask("no", stream=True))
            assert refusal.status_code == 400 and "not that" in refusal.text
            assert "/" not in refusal.text and "hidden" not in refusal.text
        assert server.http.get("/v1/models").json()["first_id"] == "granite"


def test_a_failed_read_names_the_shard_and_no_folder(tiny_k3, private):
    folder = shutil.copytree(tiny_k3, private / "k3")
    with serving(folder, "--expert-cache", 0) as server:
        for shard in folder.glob("*.safetensors"):
            os.truncate(shard, 100)
        for path in CHAT, MESSAGES:
            whole = server.http.post(path, json=ask("Hi"))
            last = server.http.post(path, json=ask("Hi", stream=True)).text.split("data: ")[-1]
            assert whole.status_code == 500
            for error in whole.json(), json.loads(last):
                message = error["error"]["message"]
                assert ".safetensors" in message and "/" not in message and "Ann" not in message
        assert str(folder) in server.log()


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("/big disk/my model has no chat format", "the model has no chat format"),
        ("cannot read /big disk/my model/a.bin: Input/output", "cannot read a.bin: Input/output"),
        ("/big disk/my model/a.bin and /usr/a b/c.bin differ", "a.bin and c.bin differ"),
        ("No such file: 'states/ann/1.tmp'", "No such file: '1.tmp'"),
        ("cannot write in /x, y/cache.", "cannot write in a folder of the server."),
        ("in /x, y/cache/prepared/m-1/8.bin", "in 8.bin"),
        ("states and/or /v1/messages, </think>, #/defs/usr/a", None),
    ],
)
def test_paths_are_cut_down_to_names(message, told):
    paths = PathHider(Path("/big disk/my model"), [Path("states"), Path("/x, y/cache")])
    assert paths.hide(message) == (told or message)
