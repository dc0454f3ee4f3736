import json

import pytest

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.safetensors import StoredTensor, read_header, read_tensors

ENTRY = {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}


def content(header, data=bytes(12)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_offsets_count_from_the_start_of_the_file(path):
    path.write_bytes(content({"__metadata__": {"format": "pt"}, "w": ENTRY}))
    offset = path.stat().st_size - 12
    file = File(path)
    assert read_tensors(file) == {"w": StoredTensor("w", file, offset, 12, "BF16", (2, 3))}


def test_a_file_cut_anywhere_says_how_much_it_has(path):
    whole = content({"w": ENTRY})
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=f"it has {length} bytes") as caught:
            read_header(path)
    assert str(caught.value).endswith(f"needs {len(whole)}")


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (b"<!DOCTYPE html><html>", "not a safetensors file"),
        (b"version 1\noid sha256:", "Git LFS pointer"),
        (bytes(100), "not a JSON object"),
        (content([]), "not a JSON object"),
        (content({"w": 3}), "lacks"),
        (content({"w": ENTRY | {"data_offsets": [0]}}), "lacks"),
        (content({"w": ENTRY | {"data_offsets": [-4, 8]}}), "-4 as a size"),
        (content({"w": ENTRY | {"shape": [2, 3.0]}}), "3.0 as a size"),
        (content({"w": ENTRY | {"shape": [2, 4]}}), "has 12 bytes, but BF16 [2, 4] needs 16"),
        (content({"w": ENTRY | {"dtype": "Q4"}}), "unknown dtype Q4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_with_the_file(path, damaged, cause):
    path.write_bytes(damaged)
    with pytest.raises(CheckpointError) as caught:
        read_header(path)
    assert str(path) in str(caught.value)
    assert cause in str(caught.value)
