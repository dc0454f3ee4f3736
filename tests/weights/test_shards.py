import json
import os
import shutil

import numpy as np
import psutil
import pytest

from colibri_py.errors import CheckpointError
from colibri_py.weights.sources.shards import INDEX_FILE, Checkpoint
from tests.reference.weights import Weights, read_safetensors
from tests.support.random_tensors import normal, write_safetensors


@pytest.fixture(params=["index", "no index"])
def folder(request, tiny_k3, tmp_path):
    copy = shutil.copytree(tiny_k3, tmp_path / "k3")
    if request.param == "no index":
        (copy / INDEX_FILE).unlink()
    return copy


def shard(folder, number):
    return folder / f"model-{number:05}-of-000006.safetensors"


def test_every_tensor_is_found_and_the_files_close_with_the_checkpoint(folder):
    expected = Weights.read(folder)
    (folder / "._model-00001-of-000006.safetensors").write_bytes(b"left by macOS")
    checkpoint = Checkpoint(folder)
    for number in range(1, 7):
        content = shard(folder, number).read_bytes()
        for stored_name, stored in read_safetensors(shard(folder, number))[0].items():
            name = stored_name.removeprefix("language_model.")
            tensor = checkpoint.tensor(name, stored.shape)
            assert (tensor.name, tensor.path) == (name, shard(folder, number))
            assert content[tensor.offset :][: tensor.nbytes] == stored.tobytes()
            if tensor.dtype != "U8":
                floats = expected[name].astype(np.float32)
                np.testing.assert_array_equal(checkpoint.floats(name), floats, strict=True)
    del checkpoint, tensor
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]


def test_names_need_no_prefix_on_disk(tiny_granite):
    checkpoint = Checkpoint(tiny_granite)
    assert "model.norm.weight" in checkpoint
    assert "lm_head.weight" not in checkpoint
    with pytest.raises(CheckpointError, match=r"model\.safetensors has no tensor lm_head\.weight"):
        checkpoint.tensor("lm_head.weight")


def test_half_precision_is_read(tmp_path):
    header = json.dumps({"w": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    data = np.array([1.5, -(2**-24)], "<f2").tobytes()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert Checkpoint(tmp_path).floats("w").tolist() == [1.5, -(2**-24)]


def test_a_wrong_shape_or_dtype_names_tensor_and_file(tiny_k3):
    checkpoint = Checkpoint(tiny_k3)
    with pytest.raises(CheckpointError, match=r"00006-.*model\.norm\.weight.*\[96\].*\[97\]"):
        checkpoint.floats("model.norm.weight", (97,))
    with pytest.raises(CheckpointError, match=r"00002-.*weight_scale is U8"):
        checkpoint.floats("model.layers.1.block_sparse_moe.experts.0.w1.weight_scale")


def test_all_bad_shards_are_named_at_once(folder):
    shard(folder, 1).unlink()
    shard(folder, 3).unlink()
    os.truncate(shard(folder, 4), 20_000)
    with pytest.raises(CheckpointError, match="3 shards") as caught:
        Checkpoint(folder)
    assert f"{shard(folder, 1)} is missing" in str(caught.value)
    assert f"{shard(folder, 3)} is missing" in str(caught.value)
    assert f"{shard(folder, 4)} is incomplete: it has 20,000 bytes" in str(caught.value)


def test_a_missing_last_shard_is_named(folder):
    shard(folder, 6).unlink()
    with pytest.raises(CheckpointError, match=f"{shard(folder, 6).name} is missing"):
        Checkpoint(folder).tensor("lm_head.weight")


def test_a_tensor_that_its_shard_lacks_is_named(folder):
    write_safetensors(shard(folder, 6), {"other": normal(1)}, seed=0)
    where = shard(folder, 6) if (folder / INDEX_FILE).exists() else folder
    with pytest.raises(CheckpointError) as caught:
        Checkpoint(folder).tensor("lm_head.weight")
    assert str(caught.value) == f"{where} has no tensor lm_head.weight"


def test_a_shard_cut_after_opening_is_noticed(folder):
    checkpoint = Checkpoint(folder)
    os.truncate(shard(folder, 6), checkpoint.tensor("lm_head.weight").offset + 2)
    with pytest.raises(CheckpointError, match=f"{shard(folder, 6).name} is cut short"):
        checkpoint.floats("lm_head.weight")


@pytest.mark.parametrize("indexed", [True, False])
def test_vision_shards_may_be_absent(tmp_path, indexed):
    names = ["language_model.lm_head.weight", "mm_projector.weight", "vision_tower.weight"]
    files = [f"model-0000{number}-of-000003.safetensors" for number in (1, 2, 3)]
    write_safetensors(tmp_path / files[0], {names[0]: normal(2)}, seed=0)
    if indexed:
        index = {"weight_map": dict(zip(names, files, strict=True))}
        (tmp_path / INDEX_FILE).write_text(json.dumps(index))
    assert "lm_head.weight" in Checkpoint(tmp_path)


@pytest.mark.parametrize(
    "weight_map", [None, {}, {"w": 3}, {"w": "../a.safetensors"}, {"w": "a.py"}]
)
def test_a_bad_index_is_refused(tmp_path, weight_map):
    (tmp_path / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(CheckpointError, match=INDEX_FILE):
        Checkpoint(tmp_path)


def test_a_folder_without_weights_or_with_two_copies_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="holds no model weights"):
        Checkpoint(tmp_path)
    for name in ("a", "b"):
        write_safetensors(tmp_path / f"{name}.safetensors", {"w": normal(1)}, seed=0)
    with pytest.raises(CheckpointError, match=r"b\.safetensors repeats tensor w of a\.safetensors"):
        Checkpoint(tmp_path)
