"""MLX conversions give the logits of their dequantized weights, from the files as they are."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from colibri_py.engine.preflight import locate_for
from colibri_py.errors import CheckpointError
from colibri_py.memory.budget import Budget
from colibri_py.memory.footprint import Footprint
from colibri_py.options import Settings
from colibri_py.tools.convert import Conversion
from colibri_py.weights.config import Config
from colibri_py.weights.problems import tensor_problems
from tests.engine.running import assert_same_bits, fixed_bytes, load, prefill_then_decode, prompt
from tests.support.building import from_config, from_files
from tests.support.mlx_files import write_mlx, write_tensors
from tests.support.mock_hub import HUB_ID, mock_hub
from tests.support.random_tensors import write_json
from tests.support.tiny_families import ALL_WRITERS
from tests.support.tiny_gpt_oss import write_gpt_oss

# mlx-lm lacks the first two, and does to the others only what it does to Llama.
LEFT_OUT = "inkling_mm_model", "kimi_k31", "granite", "qwen3"
FAMILIES = {family: write for family, write in ALL_WRITERS.items() if family not in LEFT_OUT}
# Square, as in the release, so that no shape shows whether a matrix is transposed.
FAMILIES["gpt_oss_floats"] = partial(write_gpt_oss, packed=False, intermediate_size=96)
DOWN = "model.layers.0.mlp.switch_mlp.down_proj"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @cache
    def convert(family, quantized=True):
        root = tmp_path_factory.mktemp(family)
        return write_mlx(FAMILIES[family](root / "release"), root, quantized=quantized)

    return convert


def logits(folder, **settings):
    return prefill_then_decode(load(folder, **settings), prompt(6), decoded=1)


def problems(folder):
    model, source = from_files(folder)
    return tensor_problems(model.manifest, source)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_streams_from_its_files(converted, family, tmp_path):
    mlx, twin = converted(family)
    assert problems(mlx) == []
    assert_same_bits(logits(mlx, bits=None, expert_cache=0, cache_dir=tmp_path), logits(twin))
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("family", ["gpt_oss_floats", "kimi_k3", "qwen3_5_moe"])
def test_an_export_of_floats_has_no_sign_in_its_config(converted, family):
    mlx, twin = converted(family, quantized=False)
    assert not Config.read(mlx).has("quantization")
    assert_same_bits(logits(mlx), logits(twin))


@pytest.mark.parametrize("family", ["gpt_oss_floats", "kimi_k3", "qwen3_5_moe"])
def test_a_container_keeps_what_was_undone(converted, family, tmp_path):
    mlx, _ = converted(family)
    Conversion(mlx, Settings(bits=8)).write(tmp_path / "out", lambda done: None)
    assert_same_bits(logits(tmp_path / "out", bits=8, expert_cache=0), logits(mlx, bits=8))


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_k3"])
def test_an_index_with_mlx_names_passes_the_check_before_a_download(converted, family, tmp_path):
    files = {path.name: path.read_bytes() for path in converted(family)[0].iterdir()}
    with mock_hub(tmp_path) as hub:
        hub.files = files
        assert problems(locate_for("weights", HUB_ID, Settings(), yes=True)) == []


def test_mixed_stacks_stream_with_their_layers(converted, monkeypatch):
    mlx, twin = converted("llama")
    expected = logits(twin)
    needs = Footprint(*from_files(mlx), 16, context=512, page_bits=32)
    assert any(len(held.runs) > 1 for held in needs.layouts.matrices.values())
    room = Budget(fixed_bytes(needs, 512) - 1024)
    monkeypatch.setattr("colibri_py.engine.loader.plannable_memory", lambda *_: room)
    engine = load(mlx, bits=None)
    assert_same_bits(prefill_then_decode(engine, prompt(6), decoded=1), expected)
    assert engine.counters()["disk_bytes"] > 0


@pytest.mark.parametrize("family", ["gemma4", "glm_moe_dsa", "gpt_oss", "kimi_linear"])
def test_the_config_alone_gives_the_sizes(converted, family):
    mlx, _ = converted(family)

    def sizes(model, source):
        layouts = Footprint(model, source, 32, context=1).layouts
        trunk = [held.size for held in layouts.matrices.values()]
        return trunk, [group.size for group in layouts.experts.values()]

    assert sizes(*from_config(mlx)) == sizes(*from_files(mlx))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization": {"mode": "mxfp8", "bits": 8, "group_size": 32}}, "mode mxfp8"),
        ({"quantization": {"lm_head": {"mode": "nvfp4"}}}, "of lm_head is in MLX's mode nvfp4"),
        ({"quantization": {"bits": 1, "group_size": 128}}, "has 1 bits in groups of 128"),
        ({"quantization": {"bits": "4"}}, "needs integers"),
        ({"quantization": {}, "model_type": "inkling_text"}, "mlx-lm does not define"),
        ({"quantization": {}, "rope_traditional": True}, "rope_traditional"),
    ],
)
def test_a_config_is_refused_by_name(tmp_path, change, message):
    write_json(tmp_path / "config.json", {"model_type": "llama"} | change)
    with pytest.raises(CheckpointError, match=message):
        Config.read(tmp_path)


@pytest.mark.parametrize(
    ("planes", "damage", "message"),
    [
        ("biases", None, f"no tensor {DOWN}.biases"),
        ("scales", None, f"no tensor {DOWN}.scales"),
        ("biases", lambda a: a.astype(np.float32), "must be F16 like its scales"),
        ("scales", lambda a: a[1:], f"{DOWN}.scales has shape"),
        ("scales", lambda a: np.tile(a, 2).astype(np.uint8), "MLX's mode"),
        ("weight scales biases", lambda a: a[1:], "96 rows of 32 values for each of its experts"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_named(converted, tmp_path, planes, damage, message):
    mlx = shutil.copytree(converted("olmoe")[0], tmp_path / "mlx")
    assert json.loads((mlx / "config.json").read_text())["quantization"][DOWN]
    tensors = load_file(mlx / "model.safetensors")
    for name in (f"{DOWN}.{plane}" for plane in planes.split()):
        tensor = tensors.pop(name)
        tensors |= {name: damage(tensor)} if damage else {}
    write_tensors(mlx, tensors)
    (problem,) = problems(mlx)
    assert message in problem
