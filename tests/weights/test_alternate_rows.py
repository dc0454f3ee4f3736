"""Gate and up as alternate rows of one tensor, in experts and in the trunk."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from colibri_py._native import Buffer, File, Format, Matrix, MatrixLayout, decode
from colibri_py.runtime.backend import cpu_backend
from colibri_py.runtime.slots import allocate_slots
from colibri_py.weights.builder import Weights
from colibri_py.weights.contents import all_experts
from colibri_py.weights.experts import ExpertParts, slot_size
from colibri_py.weights.loading import Loading
from colibri_py.weights.matrices import Part
from colibri_py.weights.sources.folder import FolderSource
from colibri_py.weights.sources.lookup import find_matrix
from colibri_py.weights.sources.safetensors import read_tensors
from colibri_py.weights.sources.shards import Checkpoint, text_name
from colibri_py.weights.writer import ContainerFile
from tests.support.random_tensors import matrix, write_safetensors

EXPERTS, HIDDEN = 3, 32


def parts(expert, width):
    gate, up = (
        Part("in", HIDDEN, width, (EXPERTS, 2 * HIDDEN, width), 2 * expert * HIDDEN + odd, 2)
        for odd in (0, 1)
    )
    return ExpertParts(
        gate, Part("out", width, HIDDEN, (EXPERTS, width, HIDDEN), expert * width), up
    )


def written(folder, width):
    """A source, a manifest of its experts, and the values."""
    recipes = {
        "in.weight": matrix(EXPERTS, 2 * HIDDEN, width),
        "out.weight": matrix(EXPERTS, width, HIDDEN),
    }
    write_safetensors(folder / "model.safetensors", recipes, seed=1)
    source = FolderSource(SimpleNamespace(path=folder), Checkpoint(folder))
    weights = Weights(source)
    weights.experts(EXPERTS, 1, lambda expert: parts(expert, width))
    return source, weights.manifest, *map(source.checkpoint.floats, recipes)


def values_in(buffer, offset, layout):
    content = np.ctypeslib.as_array((ctypes.c_uint8 * buffer.size).from_address(buffer.address))
    values = np.empty((layout.rows, layout.cols), np.float32)
    decode(content[offset:], layout, values)
    return values


def loaded_experts(source, entry, bits):
    """The gate, up and down of each."""
    backend, loading, group = cpu_backend(threads=1), Loading(), source.experts(entry, bits)
    slots = allocate_slots(backend, EXPERTS, slot_size(group.size))
    group.fill(slots, loading)
    loading.run(backend, 1, None)
    layouts = group.layout.gate, group.layout.up, group.layout.down
    return [[values_in(*slot, layout) for layout in layouts] for slot in slots]


@pytest.mark.parametrize("width", [64, 36])
@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_experts_are_the_same_from_a_release_and_once_prepared(tmp_path, width, bits):
    source, manifest, inputs, outputs = written(tmp_path, width)
    experts = loaded_experts(source, *manifest.experts, bits)
    for held, both, down in zip(experts, inputs, outputs, strict=True):
        for values, expected in zip(held, (both[::2], both[1::2], down), strict=True):
            step = np.abs(expected).max() / (2 ** (bits - 1) - 1) if bits < 16 else 0
            assert np.abs(values - expected).max() <= step

    file = ContainerFile(list(all_experts(manifest.experts, source, bits)), "test")
    file.write(tmp_path / "prepared", 1, lambda done: None)
    tensors = read_tensors(File(tmp_path / "prepared"))
    assert len(tensors) == 3 * EXPERTS
    prepared = FolderSource(source.config, source.checkpoint, tensors)
    np.testing.assert_equal(loaded_experts(prepared, *manifest.experts, bits), experts)


def test_an_expert_takes_one_read_for_gate_and_up(tmp_path):
    source, manifest, *_ = written(tmp_path, 64)
    group = source.experts(*manifest.experts, 16)
    _, reads = group.slot_transfers(2, Buffer.placeholder(slot_size(group.size)), 0)
    assert [read.size for read in reads] == [2 * HIDDEN * 64 * 2, 64 * HIDDEN * 2]


@pytest.mark.parametrize("held", [Format.BF16, Format.F32])
def test_the_trunk_gets_only_its_own_rows(tmp_path, held):
    source, _, inputs, _ = written(tmp_path, 64)
    backend, loading = cpu_backend(threads=1), Loading()
    layout = MatrixLayout.packed(held, HIDDEN, 64)
    target = Matrix(backend.buffer(layout.end), layout)
    find_matrix(source.checkpoint, parts(2, 64).up).fill(target, loading)
    loading.run(backend, 1, None)
    np.testing.assert_equal(values_in(target.buffer, 0, layout), inputs[2, 1::2])


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        ("model.llm.embed.weight", "model.embed.weight"),
        ("model.llm.layers.2.mlp.experts.w2_weight", "model.layers.2.mlp.experts.w2_weight.weight"),
        (
            "model.language_model.layers.0.experts.down_proj",
            "model.layers.0.experts.down_proj.weight",
        ),
    ],
)
def test_names_of_multimodal_releases(stored, name):
    assert text_name(stored) == name
