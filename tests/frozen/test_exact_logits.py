"""Each family's exact logits keep the bits of the last release, on every backend.

The digests are of generated models, so they also change if their generator does.
"""

import hashlib
import json
from pathlib import Path

import pytest

import colibri_py
from tests.support.backends import GPU_NAMES, needs_gpu
from tests.support.tiny_families import ALL_WRITERS

DIGESTS = json.loads(Path(__file__).with_name("exact_logits.json").read_text())
IDS = [(7 * n * n + 3 * n) % 300 for n in range(133)]  # past the first block of attention
CASES = [
    ("cpu", 32),
    ("cpu", 8),
    *(pytest.param(gpu, 8, marks=needs_gpu(gpu)) for gpu in GPU_NAMES),
]


@pytest.mark.parametrize(("backend", "bits"), CASES)
@pytest.mark.parametrize("family", ALL_WRITERS)
def test_the_bits_are_those_of_the_release(tmp_path, family, backend, bits):
    folder = ALL_WRITERS[family](tmp_path / "model")
    with colibri_py.load(folder, backend=backend, exact=True, bits=bits) as model:
        digest = hashlib.sha256(model.logits(IDS).tobytes()).hexdigest()
        assert f" on {backend}" in model.summary.lower()
    assert digest.startswith(DIGESTS[f"{family} at {bits} bits"])
