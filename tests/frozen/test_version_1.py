"""Files as version 1 wrote them. Users have such files, so the ones beside this never change.

A container is frozen as its config and its shard's header. Its weights are filled in here.
Each state file holds one of those containers after SAVED_IDS, with its files' times taken as 0.
"""

import hashlib
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import colibri_py
from colibri_py.generate import opening
from colibri_py.generate.sampler import Sampler
from tests.engine.running import assert_close, assert_same_bits, load
from tests.support.snapshots import SmallState
from tests.weights.running import join_file

HERE = Path(__file__).parent
SCALE_GROUP = 32
# Between them they have every kind of state: grouped and latent caches, KDA's, and an indexer's.
FAMILIES = ("granite", "k3", "glm", "k31")
SAVED_IDS = list(range(1, 15))  # more than an indexer selects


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


@pytest.mark.parametrize("family", FAMILIES)
def test_a_container_still_gives_its_logits(tmp_path, family):
    frozen = json.loads((HERE / f"container_{family}.json").read_text())
    thaw(frozen, tmp_path)
    assert_close(first_logits(tmp_path), np.array(frozen["logits"]))


@pytest.mark.parametrize("half", [False, True])
def test_a_state_file_still_opens(half):
    state = SmallState(half=half)
    ids, logits = state.restore(HERE / "state.bin")
    assert (ids, logits.tolist()) == ([7, 70000], [[0.5, -2.0, 3.0]])
    recurrent, heads = state.held(2)
    assert recurrent.tolist() == [[1, 2], [3, 4]]
    assert heads.tolist() == [[[1, 2, 3], [4, 5, 6]], [[13, 14, 15], [16, 17, 18]]]


@pytest.mark.parametrize("arithmetic", ["exact", "fast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_resumes_from_its_state_file(tmp_path, monkeypatch, family, arithmetic):
    folder, state_dir = tmp_path / "model", tmp_path / "state"
    for made in folder, state_dir:
        made.mkdir()
    thaw(json.loads((HERE / f"container_{family}.json").read_text()), folder)
    shutil.copy(HERE / f"{family}_{arithmetic}.colibri-state", state_dir)
    monkeypatch.setattr(opening, "file_stamp", lambda path: (path.name, 0, 0, 0))
    drawn_from = []
    monkeypatch.setattr(Sampler, "sample", lambda _, logits, *rest: drawn_from.append(logits) or 0)
    ids, exact = [*SAVED_IDS, 20], arithmetic == "exact"
    with colibri_py.load(folder, backend="cpu", exact=exact, state_dir=state_dir) as model:
        assert model.generate(ids, max_tokens=1).stats.cached_tokens == len(SAVED_IDS)
        cold, of_other_text = (
            model.logits(ids)[-1],
            model.logits([*SAVED_IDS[:-3], 7, 8, 9, 20])[-1],
        )
    if exact:
        assert_same_bits(drawn_from[0], cold)
    else:  # another processor rounds differently, but by far less than a few other tokens matter
        assert np.linalg.norm(drawn_from[0] - cold) < np.linalg.norm(of_other_text - cold) / 4
