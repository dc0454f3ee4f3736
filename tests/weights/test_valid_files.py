"""What the format and transformers accept runs, whatever else lies in a file or a folder."""

import json
import shutil

import pytest

from colibri_py import CheckpointError
from colibri_py.weights.sources.shards import INDEX_FILE, SINGLE_FILE
from tests.support.tiny_models import write_granite
from tests.weights.defaults import fresh_answer
from tests.weights.running import join_file, split_file

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def expected(tiny_granite):
    return fresh_answer(tiny_granite)


@pytest.fixture(scope="module")
def other_weights(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("other"), seed=1) / SINGLE_FILE


@pytest.fixture
def folder(tiny_granite, tmp_path):
    return shutil.copytree(tiny_granite, tmp_path / "model")


def put(path, name, dtype, shape, size):
    header, data = split_file(path) if path.exists() else ({}, b"")
    header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + size]}
    join_file(path, header, data + bytes(size))


def test_unused_tensors_of_any_type_or_shape(folder, expected):
    for number, tensor in enumerate(
        [
            ("F4", [2, 3], 3),
            ("F6_E2M3", [4], 3),
            ("F6_E3M2", [8], 6),
            ("F8_E4M3FNUZ", [5], 5),
            ("F64", [], 8),
            ("BF16", [0, 7], 0),
            ("NOT_YET_INVENTED", [3], 1),
        ]
    ):
        put(folder / SINGLE_FILE, f"unused.{number}", *tensor)
    assert fresh_answer(folder) == expected


@pytest.mark.parametrize("padding", [1, 4099])
def test_a_padded_header_with_null_metadata(folder, expected, padding):
    header, data = split_file(folder / SINGLE_FILE)
    text = json.dumps(header | {"__metadata__": None}).encode() + b" " * padding
    (folder / SINGLE_FILE).write_bytes(len(text).to_bytes(8, "little") + text + data)
    assert fresh_answer(folder) == expected


@pytest.mark.parametrize("name", [NORM, "model.embed_tokens.weight"])
@pytest.mark.parametrize("dtype", ["F64", "NOT_YET_INVENTED"])
def test_a_weight_that_cannot_be_read_is_refused_by_name(folder, name, dtype):
    entry = split_file(folder / SINGLE_FILE)[0][name]
    rows, cols = [1, *entry["shape"]][-2:]
    put(folder / SINGLE_FILE, name, dtype, entry["shape"], 8 * rows * cols)
    with pytest.raises(CheckpointError, match=f"{SINGLE_FILE}: tensor {name} is {dtype}"):
        fresh_answer(folder)


@pytest.mark.parametrize("own", [SINGLE_FILE, "model-00001-of-00001.safetensors"])
def test_stray_files_are_left_alone(folder, other_weights, expected, own):
    (folder / SINGLE_FILE).rename(folder / own)
    for name in "adapter_model", "consolidated", "model.fp16", "backup-00001-of-00002":
        shutil.copy(other_weights, folder / f"{name}.safetensors")
    (folder / "empty.safetensors").touch()
    assert fresh_answer(folder) == expected


def test_a_single_file_wins_over_an_index(folder, other_weights, expected):
    shutil.copy(other_weights, folder / "model-00001-of-00002.safetensors")
    files = {NORM: "model-00001-of-00002.safetensors", "w": "model-00002-of-00002.safetensors"}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    assert fresh_answer(folder) == expected


@pytest.mark.parametrize("second", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_shards_that_repeat_a_tensor(folder, expected, second):
    header, _ = split_file((folder / SINGLE_FILE).rename(folder / "m.safetensors"))
    put(folder / second, NORM, "F32", header[NORM]["shape"], 4 * header[NORM]["shape"][0])
    files = dict.fromkeys(header, "m.safetensors") | {"unused": second}
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    assert fresh_answer(folder) == expected
