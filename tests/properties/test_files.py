"""Safetensors files, containers, configs, snapshots and saved conversations."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import save

from colibri_py._native import MatrixLayout
from colibri_py.cli.chat.saved import THINK_LEVELS, SavedChat, read_chat, write_chat
from colibri_py.errors import CheckpointError
from colibri_py.state.file import UnusableError
from colibri_py.weights.config import Config
from colibri_py.weights.sources.container import QUANTIZED_FORMATS, metadata_for
from colibri_py.weights.sources.safetensors import read_header
from tests.ops.bounds import assert_same_bits
from tests.properties.seeded import seeded
from tests.support.snapshots import CAPACITY, SmallState
from tests.weights.test_config import Keys

names = st.text('ab.0\N{LATIN SMALL LETTER E WITH ACUTE}"\\', min_size=1, max_size=6)
dtypes = st.sampled_from([np.uint8, np.int32, np.int64, np.float16, np.float32])
shapes = array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=3)
tensor_sets = st.dictionaries(names, arrays(dtypes, shapes), min_size=1, max_size=4)
layouts = st.sampled_from(list(QUANTIZED_FORMATS.values())).flatmap(
    lambda format: st.builds(
        MatrixLayout.packed,
        st.just(format),
        st.integers(1, 3),
        st.sampled_from([256, 512]),
        st.sampled_from([32, 64, 128] if format.name.startswith("AFFINE") else [16, 48, 64]),
    )
)
layout_sets = st.dictionaries(names, layouts, min_size=1, max_size=4)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | names
json_values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(names, scalars, max_size=1)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant"]), "content": st.text()},
    optional={"reasoning_content": st.text()},
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@seeded
@given(tensors=tensor_sets)
def test_each_tensor_is_found_where_the_library_put_it(path, tensors):
    content = save(tensors)
    path.write_bytes(content)
    found = read_header(path)
    assert found.keys() == tensors.keys()
    for name, stored in found.items():
        assert stored.shape == tensors[name].shape
        assert content[stored.offset :][: stored.nbytes] == tensors[name].tobytes()


@seeded
@given(tensors=tensor_sets, data=st.data())
def test_a_shard_that_is_cut_anywhere_is_refused(path, tensors, data):
    content = save(tensors)
    path.write_bytes(content[: -data.draw(st.integers(1, len(content)))])
    with pytest.raises(CheckpointError, match="incomplete"):
        read_header(path)


def container_bytes(matrices, extra_bytes=0):
    planes = {name: np.zeros(m.end + extra_bytes, np.uint8) for name, m in matrices.items()}
    return save(planes, metadata_for(matrices))


@seeded
@given(matrices=layout_sets)
def test_a_container_gives_back_the_layouts_it_recorded(path, matrices):
    path.write_bytes(container_bytes(matrices))
    found = {name: (t.dtype, t.shape, t.group) for name, t in read_header(path).items()}
    assert found == {n: (m.format.name, (m.rows, m.cols), m.group) for n, m in matrices.items()}


@seeded
@given(matrices=layout_sets, extra_bytes=st.integers(-64, 64).filter(bool))
def test_a_recorded_matrix_of_another_size_is_refused(path, matrices, extra_bytes):
    path.write_bytes(container_bytes(matrices, extra_bytes))
    with pytest.raises(CheckpointError, match="damaged"):
        read_header(path)


@seeded
@given(value=json_values.filter(lambda value: value is not None))
def test_a_config_value_comes_back_unchanged_or_is_refused_by_name(path, value):
    kinds = {"size": int, "number": float, "flag": bool, "text": str, "integers": list}
    for key, kind in kinds.items():
        try:
            result = getattr(Keys.of(Config(path, [{key: value}])), key)
        except CheckpointError as error:
            assert str(error).startswith((f"{path}: {key} is", f"{path}: {key}["))
        else:
            assert type(result) is kind
            assert result == (float(value) if kind is float else value)
            assert isinstance(value, bool) == (kind is bool)


@seeded
@given(
    outer=st.dictionaries(st.sampled_from("abc"), st.none() | st.integers(1, 9)),
    inner=st.dictionaries(st.sampled_from("abc"), st.none() | st.integers(1, 9)),
)
def test_text_config_wins_over_the_top_level_unless_it_is_null(tmp_path, outer, inner):
    document = {"model_type": "kimi_k3", **outer, "text_config": inner}
    (tmp_path / "config.json").write_text(json.dumps(document))
    config = Config.read(tmp_path)
    for key in "abc":
        assert config.values.get(key) == (inner.get(key) or outer.get(key))


@st.composite
def snapshots(draw):
    """Its bytes, ids and logits, and the state that it was taken of."""
    state = SmallState()
    state.fill(*(draw(arrays(np.uint32, s)).view(np.float32) for s in [(2, 2), (2, CAPACITY, 3)]))
    ids = draw(st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=CAPACITY))
    logits = draw(st.none() | arrays(np.float32, (1, 3)))
    return state.snapshot_bytes(ids, logits), ids, logits, state


@seeded
@given(snapshot=snapshots())
def test_a_snapshot_restores_every_bit(path, snapshot):
    content, ids, logits, original = snapshot
    path.write_bytes(content)
    state = SmallState()
    restored_ids, restored_logits = state.restore(path)
    assert restored_ids == ids
    assert_same_bits(state.held(len(ids)), original.held(len(ids)))
    if logits is None:
        assert restored_logits is None
    else:
        assert_same_bits(restored_logits, logits)


@seeded
@given(snapshot=snapshots(), data=st.data())
def test_any_damage_to_a_snapshot_is_detected(path, snapshot, data):
    content = snapshot[0]
    place = data.draw(st.integers(0, len(content) - 1))
    before, after = content[:place], content[place + 1 :]
    other = bytes([content[place] ^ data.draw(st.integers(1, 255))])
    for damaged in (before, before + after, before + other + after, content + other):
        path.write_bytes(damaged)
        with pytest.raises(UnusableError):
            SmallState().restore(path)


@seeded
@given(chat=st.builds(SavedChat, st.lists(messages, max_size=3), st.sampled_from(THINK_LEVELS)))
def test_a_conversation_survives_saving(path, chat):
    write_chat(path, chat)
    assert read_chat(path) == chat
