"""The commands, given a GGUF model by the names that people use."""

import json
import shutil

import pytest

import colibri_py
from tests.cli.command import as_json, assert_fails, colibri, succeed
from tests.support.gguf_files import GraniteMoe
from tests.support.mock_hub import HUB_ID, mock_hub

QUANTIZED, FLOATS = f"{HUB_ID}:Q8_0", f"{HUB_ID}:BF16"
ELSEWHERE = "--total-ram", 16


@pytest.fixture(scope="module")
def folder(tiny_granite, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    GraniteMoe(tiny_granite, "Q8_0").write(folder / "M-Q8_0.gguf", tensors_per_part=20)
    GraniteMoe(tiny_granite, "BF16").write(folder / "M-BF16.gguf")
    return folder


@pytest.fixture(autouse=True)
def hub(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("COLIBRI_CACHE_DIR", str(tmp_path / "cache"))
    with mock_hub(tmp_path) as hub:
        hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        yield hub


def continuation(model, **settings):
    with colibri_py.load(model, backend="cpu", threads=1, **settings) as loaded:
        return loaded.generate([1, 2, 3], max_tokens=4, temperature=0).ids


def listed():
    return {model["name"]: model for model in as_json("list")["models"]}


def test_quantizations_are_pulled_listed_and_removed_one_by_one(hub, folder):
    parts = sorted(folder.glob("*Q8_0*"))
    assert succeed("pull", QUANTIZED).stdout == f"{hub.snapshot / parts[0].name}\n"
    assert hub.cached() == {part.name for part in parts}
    assert continuation(QUANTIZED) == continuation(parts[-1]) == continuation(f"{folder}:q8_0")
    assert "PASSED" in succeed("check", QUANTIZED, "--deep").stdout
    continuation(FLOATS, bits=4)

    models = listed()
    assert {name: model["state"] for name, model in models.items()} == {
        FLOATS: "ready",
        QUANTIZED: "ready",
    }
    assert 0 <= models[QUANTIZED]["download_bytes"] - sum(p.stat().st_size for p in parts) < 1000
    assert models[FLOATS]["prepared_bytes"] > models[QUANTIZED]["prepared_bytes"] == 0
    assert "with BF16, Q8_0" in colibri("rm", HUB_ID).stderr
    assert "prepared at 4 bits" in succeed("rm", FLOATS, "--yes").stderr
    assert list(listed()) == [QUANTIZED]
    continuation(FLOATS, bits=4)
    succeed("rm", HUB_ID, "--yes")
    assert listed() == {}


def test_of_a_users_file_only_the_prepared_weights_go(folder):
    file = folder / "M-BF16.gguf"
    assert_fails(colibri("pull", file), "is a file here")
    continuation(file, bits=4)
    assert listed()[str(file.resolve())]["state"] == "folder"
    succeed("rm", f"{folder}:BF16", "--yes")
    assert listed() == {}
    assert file.exists()


def test_a_plan_needs_only_the_headers(hub, folder):
    local = as_json("plan", f"{folder}:Q8_0", *ELSEWHERE)
    assert as_json("plan", QUANTIZED, *ELSEWHERE) == local
    here = as_json("plan", QUANTIZED, "--backend", "cpu", "--ram-speed", 10)
    assert here["disk"]["download_bytes"] == local["disk"]["model_bytes"] > 0
    assert hub.looks
    assert hub.sent == []
    assert listed() == {}


def test_an_unknown_architecture_is_not_downloaded(hub, tiny_granite, tmp_path):
    converter = GraniteMoe(tiny_granite, "Q8_0")
    converter.architecture = "bert"
    hub.files = {"M.gguf": converter.write(tmp_path / "M.gguf").read_bytes()}
    refused = colibri("pull", HUB_ID)
    assert_fails(refused, "bert")
    assert f"{HUB_ID}/M.gguf" in refused.stderr
    assert hub.sent == []


def test_a_batch_may_lie_beside_the_model_but_not_replace_a_part(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    (requests := own / "requests.jsonl").write_text(json.dumps({"prompt": [1, 2]}) + "\n")
    options = "--batch", requests, "-n", 2, "--backend", "cpu"
    last = sorted(own.glob("*Q8_0*"))[-1]
    assert_fails(colibri("run", f"{own}:Q8_0", *options, "--output", last), "another --output")
    succeed("run", f"{own}:Q8_0", *options)
    again = succeed("run", last, *options)  # the same model under another name
    assert "1 of 1 requests are answered" in again.stderr
    assert "generated" not in again.stderr
