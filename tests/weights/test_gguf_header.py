"""What a GGUF header may hold, and the errors for one that is damaged or no model's."""

import struct
from time import process_time

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_py.errors import CheckpointError
from colibri_py.weights.config import Config
from colibri_py.weights.sources.gguf.header import is_gguf, read_header
from colibri_py.weights.sources.gguf.types import TYPES
from tests.fuzz.files import GgufFile
from tests.support.gguf_files import Type, write_file

STRING, ARRAY = 8, 9


def text(content):
    return struct.pack("<Q", len(content)) + content


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def array(kind, count, items=b""):
    return struct.pack("<IQ", kind, count) + items


def tensor(name, sides=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset)


def file(keys=(), tensors=()):
    opening = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    return opening + b"".join([*keys, *tensors]) + bytes(128)


REFUSED = {
    "is incomplete: it has 0 bytes": b"",
    "is not a GGUF file": b"ggjt" + bytes(40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1 of GGUF": b"GGUF" + struct.pack("<III", 1, 0, 0),
    "version 4 of GGUF": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "65,537 tensors, but the limit": b"GGUF" + struct.pack("<IQQ", 3, 65_537, 0),
    "65,537 keys, but the limit": b"GGUF" + struct.pack("<IQQ", 3, 0, 65_537),
    "1,025 bytes in a name": file([key(b"k" * 1025, 0, b"1")]),
    "64,000,001 bytes in k": file([key(b"k", STRING, struct.pack("<Q", 64_000_001))]),
    "4,000,001 strings": file([key(b"k", ARRAY, array(STRING, 4_000_001))]),
    "65,537 arrays": file([key(b"k", ARRAY, array(ARRAY, 65_536))]),
    "5 levels in k": file([key(b"k", ARRAY, array(ARRAY, 1) * 5)]),
    "header, but the limit is 200,000,000": file([key(b"k", ARRAY, array(6, 2**62))]),
    "needs at least 4,049": file([key(b"k", ARRAY, array(6, 1000))]),
    "k has the unknown type 13": file([key(b"k", 13, b"")]),
    "repeats the key k": file([key(b"k", 0, b"1")] * 2),
    "not a power of two": file([key(b"general.alignment", 0, b"\3")]),
    "5 dimensions in tensor a": file([], [tensor(b"a", (1,) * 5)]),
    "values along tensor a": file([], [tensor(b"a", (2**31,))]),
    "tensor a is of type TQ1_0": file([], [tensor(b"a", (256,), kind=34)]),
    "tensor a is of type 999": file([], [tensor(b"a", kind=999)]),
    "rows of 32, but Q4_K has blocks of 256": file([], [tensor(b"a", (32, 8), kind=12)]),
    "repeats tensor a": file([], [tensor(b"a"), tensor(b"a", offset=32)]),
    "tensor a is not aligned": file([], [tensor(b"a", offset=4)]),
    "tensors a and b overlap": file([], [tensor(b"a", (9,)), tensor(b"b", offset=32)]),
    "it has 185 bytes and needs 464": file([], [tensor(b"a", (100,))]),
    "is a projector": file([key(b"general.architecture", STRING, text(b"clip"))]),
    "is an adapter": file([key(b"general.type", STRING, text(b"adapter"))]),
    "no general.architecture": file(),
    "unknown architecture 'mamba'": file([key(b"general.architecture", STRING, text(b"mamba"))]),
    "Ollama's own exports": file([key(b"general.architecture", STRING, text(b"gptoss"))]),
    "llama.block_count is missing": file([key(b"general.architecture", STRING, text(b"llama"))]),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_error_names_the_file_and_the_cause(tmp_path, cause):
    path = tmp_path / "model.gguf"
    path.write_bytes(REFUSED[cause])
    with pytest.raises(CheckpointError) as raised:
        Config.read(path)
    assert str(raised.value).startswith(str(path))
    assert cause in str(raised.value)


def test_types_are_those_of_the_gguf_package():
    for number, kind in TYPES.items():
        assert Type(number).name == kind.name
        assert gguf.GGML_QUANT_SIZES[Type(number)] == (kind.block_cols, kind.block_bytes)


def test_values_and_places_are_those_that_were_written(tmp_path):
    values = {
        "count": -3,
        "ratio": 0.5,
        "flag": True,
        "name": "caf\xe9",
        "names": ["a", "", "\xe9"],
    }
    tensors = {"a": (Type.F32, np.ones((2, 3), "f4")), "b": (Type.Q8_0, np.ones((5, 68), "u1"))}
    path = write_file(tmp_path / "blob", "llama", values | {"flags": [True, False]}, tensors)
    header = read_header(path)
    assert is_gguf(path)
    assert not is_gguf(tmp_path)
    assert {name: header.metadata[name] for name in values} == values
    assert header.metadata["flags"].tolist() == [True, False]
    assert [(t.shape, t.offset, t.nbytes) for t in header.tensors.values()] == [
        (tuple(t.shape[::-1]), t.data_offset, t.n_bytes) for t in gguf.GGUFReader(path).tensors
    ]
    assert read_header(path) is header
    assert read_header(write_file(path, "qwen3", {}, tensors)) is not header


def test_a_vocabulary_of_250_000_takes_less_than_a_second(tmp_path):
    words = array(STRING, 250_000, b"".join(text(b"word %d" % n) for n in range(250_000)))
    path = tmp_path / "model.gguf"
    path.write_bytes(file([key(b"tokens", ARRAY, words), key(b"merges", ARRAY, words)]))
    started = process_time()
    metadata = read_header(path).metadata
    assert metadata["tokens"][-1] == metadata["merges"][-1] == "word 249999"
    assert process_time() - started < 1


def test_damage_anywhere_in_a_header_is_refused_or_harmless(tmp_path):
    target = GgufFile(tmp_path)
    (seed,) = target.seeds
    places = st.sampled_from(range(len(seed)))

    @settings(max_examples=150)
    @given(st.dictionaries(places, st.sampled_from([0, 1, 2, 6, 8, 9, 127, 255]), max_size=2))
    def survive(changes):
        target.survive(bytes(changes.get(place, byte) for place, byte in enumerate(seed)))

    survive()
