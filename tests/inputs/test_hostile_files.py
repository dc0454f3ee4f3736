"""Each limit of docs/formats.md on a checkpoint's files."""

import json
import os

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.safetensors import read_header
from tests.inputs.using import edit_json, invoke, refusal
from tests.support.tiny_families import ALL_WRITERS
from tests.weights.test_safetensors import ENTRY, content

INDEX = "model.safetensors.index.json"
JSON_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    INDEX,
]


def consulted(folder, name):
    """The path of a file that loading will read. An index beside a single file is not."""
    if name == INDEX:
        (folder / "model.safetensors").rename(folder / "shard.safetensors")
    return folder / name


@pytest.mark.parametrize(
    "name", [*JSON_FILES, "tiktoken.model", "chat_template.jinja", "model.safetensors"]
)
def test_a_huge_file_a_fifo_and_a_device(folder, name):
    path = consulted(folder, name)
    path.write_bytes(b"\xff" * 8)
    os.truncate(path, 300_000_000)  # sparse
    cause = "is not a safetensors file" if name == "model.safetensors" else "has 300,000,000 bytes"
    assert f"{name} {cause}" in refusal(folder)
    path.unlink()
    os.mkfifo(path)
    assert f"{name} is not a regular file" in refusal(folder)
    path.unlink()
    path.symlink_to(os.devnull)
    assert f"{name} is not a regular file" in refusal(folder)


@pytest.mark.parametrize("name", JSON_FILES)
def test_endless_nesting(folder, name):
    consulted(folder, name).write_text('{"a":' * 200_000)
    assert f"{name} is not valid JSON" in refusal(folder)


def test_nesting_that_parses_and_a_flood_of_values(folder):
    edit_json(folder / "config.json", quantization_config=json.loads("[" * 65 + "]" * 65))
    assert "more than 64 levels" in refusal(folder)
    (folder / "config.json").write_text("[" + "[]," * 4_000_001 + "0]")
    assert "more than 8,000,000 JSON values" in refusal(folder)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (content({"a": ENTRY, "b": ENTRY | {"data_offsets": [10, 22]}}, bytes(22)), "overlap"),
        (content({"a": ENTRY | {"data_offsets": [2**64, 2**64 + 12]}}), "as a size or offset"),
        (content({"a": ENTRY | {"shape": [0, 2**64], "data_offsets": [0, 0]}}), "as a size"),
        (content({"a": ENTRY | {"shape": [2**61] * 10_000}}), "more than 16 dimensions"),
        ((200_000).to_bytes(8, "little") + b"[" * 200_000, "not a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_header(tmp_path, damaged, cause):
    (path := tmp_path / "model.safetensors").write_bytes(damaged)
    with pytest.raises(CheckpointError, match=cause):
        read_header(path)


@pytest.mark.parametrize(
    "file", ["../model/model.safetensors", "{folder}/model.safetensors", "\ud800.safetensors"]
)
def test_an_index_entry_that_is_not_in_the_folder(folder, file):
    index = {"weight_map": {"w": file.format(folder=folder)}}
    consulted(folder, INDEX).write_text(json.dumps(index))
    assert "not a safetensors file beside it" in refusal(folder)


def test_too_many_shards(folder):
    (folder / "model.safetensors").rename(folder / "model-1-of-999999.safetensors")
    assert "more than 10,000 shards" in refusal(folder)
    weight_map = {str(number): f"{number}.safetensors" for number in range(10_001)}
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    assert "more than 10,000 shards" in refusal(folder)


def test_a_token_that_is_not_unicode(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="\ud800")
    assert "eos_token must spell a token" in refusal(folder)


def test_an_absurd_token_id(folder):
    description = json.loads((folder / "tokenizer.json").read_text())
    description["model"]["vocab"]["absurd"] = 2**31
    edit_json(folder / "tokenizer.json", **description)
    assert "tokenizer.json has a token id of" in refusal(folder)


def replacing(pattern, content, times=1):
    step = {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
    return {"normalizer": {"type": "Sequence", "normalizers": [step] * times}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (replacing("H", "H" * 9, times=9), "more than 64 times as long"),
        (replacing("H", "", times=1000), "more than 10,000 characters"),
        (replacing("", "x"), "index out of bounds"),
        (replacing(r"(H|i|)(.|.?|.*){40}\1(?<!.)", ""), "retry-limit"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "Precompiled"),
        ({"model": {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "absent"}}, "Missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tokenizer_that_explodes_or_fails(folder, changes, cause):
    edit_json(folder / "tokenizer.json", **changes)
    message = refusal(folder)
    assert "tokenizer.json is not a valid tokenizer" in message
    assert cause in message


@pytest.mark.parametrize("family", ALL_WRITERS)
def test_absurd_sizes_in_a_config_alone(tmp_path, family):
    config = json.loads((ALL_WRITERS[family](tmp_path / "model") / "config.json").read_text())
    level = config.get("text_config", config)
    counts = [
        key for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in level
    ]
    cases = [
        {"num_hidden_layers": 513},
        *({key: 8193} for key in counts[:1]),
        {"vocab_size": 2**64},
        {"hidden_size": 2**31},
        {"max_position_embeddings": 2**64},
        {"num_attention_heads": 2**22, "num_key_value_heads": 1, "head_dim": 2**22},
    ]
    for case in cases:
        changed = config | {"text_config": level | case}
        (tmp_path / "config.json").write_text(json.dumps(changed))
        result = invoke("plan", tmp_path, "--backend", "cpu")
        assert "config.json" in result.stderr, case
        assert "the limit" in result.stderr, case
