"""Two models never plan for the same free memory."""

import subprocess
import sys
import tempfile

import numpy as np
import pytest

import colibri_py
from colibri_py.memory.claims import Claim, pending_claims
from tests.support.tiny_models import write_granite

MB = 10**6


@pytest.fixture(autouse=True)
def _no_claims(tmp_path, monkeypatch):
    """In place of the suite's fixture: claims count here, but only those of the test."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)


def test_a_claim_shrinks_as_it_is_used_and_ends_with_its_object():
    claim = Claim(300 * MB)
    used = np.ones(200 * MB, np.uint8)
    (pending,) = pending_claims().values()
    assert pending == pytest.approx(300 * MB - used.nbytes, abs=20 * MB)
    del claim
    assert pending_claims() == {}


def test_a_second_start_says_who_has_the_memory_until_that_one_dies(
    tiny_granite, tmp_path, monkeypatch
):
    """The first has an expert cache that it has not filled yet."""
    large = write_granite(tmp_path / "large", intermediate_size=4096)
    load = "colibri_py.load(sys.argv[1], bits=16, expert_cache=0.04)"
    command = [
        sys.executable,
        "-uc",
        f"import sys, colibri_py; m = {load}; print(); input()",
        large,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        free = pending_claims()[first.pid]
        monkeypatch.setattr("colibri_py.runtime.backend.available_memory", lambda: free)
        with pytest.raises(colibri_py.ComputeError, match=rf"process {first.pid}\b.*--ram"):
            colibri_py.load(tiny_granite, backend="cpu")
        first.kill()
    colibri_py.load(tiny_granite, backend="cpu").close()
    assert pending_claims() == {}
