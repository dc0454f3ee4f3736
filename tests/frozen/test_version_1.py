"""Files as version 1 wrote them. Users have such files, so the ones beside this never change.

A container is frozen as its config and its shard's header. Its weights are filled in here.
"""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest

import colibri_py
from colibri_py.prefixes.file import read_header
from colibri_py.runtime.backend import cpu_backend
from tests.engine.running import assert_close, load
from tests.storage.running import join_file
from tests.support.snapshots import restore, small_state

HERE = Path(__file__).parent
SCALE_GROUP = 32
# Sums of a saved state under four patterns of weights. They change if its tensors change places.
STATE_SUMS = {
    "granite": [1.096846, 2.133156, -1.508348, 0.362964],
    "k3": [5.611616, 0.830453, -3.461801, 1.386008],
}


def noise(name, count):
    """Bytes that no release of NumPy changes."""
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(count), np.uint8)


def tensor_bytes(name, entry, record):
    begin, end = entry["data_offsets"]
    if record:  # codes, and then scales of a size that keeps the logits tame
        steps = noise(name + ".scales", math.prod(record["shape"]) // SCALE_GROUP) % 3
        scales = {
            "Q4": ((steps + 1) / 2**7).astype("<f2"),
            "Q8": ((steps + 1) / 2**11).astype("<f2"),
            "MXFP4": steps + 121,
        }[record["format"]]
        return noise(name, end - begin - scales.nbytes).tobytes() + scales.tobytes()
    values = (noise(name, math.prod(entry["shape"])).astype("<f4") - 128) / 256
    stored = {"F32": values, "BF16": values.view("<u2")[1::2], "U8": np.zeros(end - begin, "u1")}
    return stored[entry["dtype"]].tobytes()


def thaw(frozen, folder):
    (folder / "config.json").write_text(json.dumps(frozen["config"]))
    header = frozen["header"]
    records = json.loads(header["__metadata__"]["colibri.matrices"])
    record_of = {name: record for record in records for name in record["tensors"]}
    entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
    data = bytearray(max(entry["data_offsets"][1] for entry in entries.values()))
    for name, entry in entries.items():
        data[slice(*entry["data_offsets"])] = tensor_bytes(name, entry, record_of.get(name))
    join_file(folder / frozen["shard"], header, data)


def first_logits(folder):
    return load(folder, bits=None).forward([1, 2, 3])[:, :8]


@pytest.mark.parametrize("family", ["granite", "k3"])
def test_a_container_still_gives_its_logits(tmp_path, family):
    frozen = json.loads((HERE / f"container_{family}.json").read_text())
    thaw(frozen, tmp_path)
    assert_close(first_logits(tmp_path), np.array(frozen["logits"]))


def test_a_state_file_still_opens():
    backend = cpu_backend(threads=1)
    state, (recurrent, cache) = small_state(backend)
    ids, logits = restore(HERE / "state.bin", backend, state)
    assert (ids, logits.tolist()) == ([7, 70000], [[0.5, -2.0, 3.0]])
    assert backend.read(recurrent).tolist() == [[1, 2], [3, 4]]
    heads = backend.read(cache).reshape(2, -1, 3)
    assert heads[:, :2].tolist() == [[[1, 2, 3], [4, 5, 6]], [[13, 14, 15], [16, 17, 18]]]


@pytest.mark.parametrize("family", STATE_SUMS)
def test_a_state_file_holds_a_model_in_the_same_order(tmp_path, family):
    folder, state_dir = tmp_path / "model", tmp_path / "state"
    folder.mkdir()
    thaw(json.loads((HERE / f"container_{family}.json").read_text()), folder)
    with colibri_py.load(folder, backend="cpu", exact=True, state_dir=state_dir) as model:
        model.generate([1, 2, 3], max_tokens=1)
    (path,) = state_dir.iterdir()
    content = path.read_bytes()[: -hashlib.sha256().digest_size]
    state = np.frombuffer(content[-read_header(path).state_bytes :], "<f4")
    patterns = noise("patterns", 4 * state.size).reshape(4, -1) / 255 - 0.5
    assert_close(patterns @ state, np.array(STATE_SUMS[family]))
