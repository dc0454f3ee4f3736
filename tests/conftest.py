"""Fixtures that the whole suite shares. Their folders are read only: copy one to change it."""

import gc
import os
import shutil
from pathlib import Path

import hypothesis
import pytest

# OpenBLAS reads this as it loads. Its threads spin after each of the references' small products,
# which takes a core from another worker. Subprocesses keep the default.
with pytest.MonkeyPatch.context() as _patch:
    _patch.setenv("OPENBLAS_NUM_THREADS", "1")
    import numpy  # noqa: F401

from colibri_py.hub.locate import locate
from tests.support.tiny_models import write_granite, write_k3

GRANITE_ID = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The same examples on every run, however busy the machine is.
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk ten thousand tests and their imports."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _clean_environment():
    """Upstream's variables act as defaults of our options, so a developer's must not leak in."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("K3_", "COLI_")) or name in ("DRAFT", "MTP"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Prepared weights stay out of the developer's cache, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLIBRI_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def _few_prepared_models(_temporary_cache):
    """Preparing looks through all models in the cache, of which the suite makes hundreds.

    The real ones stay, since they take long to prepare.
    """
    for model in _temporary_cache.glob("prepared/*/"):
        if sum(file.stat().st_size for file in model.iterdir()) < 50_000_000:
            shutil.rmtree(model)


@pytest.fixture(autouse=True)
def _no_claims(monkeypatch):
    """Tests that pretend to have little memory must not share it with other tests' models."""
    monkeypatch.setattr("colibri_py.memory.budget.pending_claims", dict)


@pytest.fixture(autouse=True)
def _no_nvidia_driver(monkeypatch):
    """Beside one, every start on the CPU warns."""
    monkeypatch.setattr("colibri_py.engine.selection.has_nvidia_driver", lambda: False)


@pytest.fixture
def brief_measuring(monkeypatch):
    """`plan` measures for real, but on too little and too briefly for its speeds to mean much."""
    module = "colibri_py.tools.forecast.bandwidth"
    monkeypatch.setattr(f"{module}._MEASURE_S", 0.001)
    monkeypatch.setattr(f"{module}._MATRIX_BYTES", 1 << 20)
    monkeypatch.setattr(f"{module}._READ_BYTES", 1 << 16)
    monkeypatch.setattr(f"{module}._SAMPLE_BYTES", 1 << 21)


@pytest.fixture(scope="session")
def golden():
    """Checkpoints and expected values from the models' own code, kept outside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "golden"
    if not folder.is_dir():
        pytest.skip("the golden data is not at ../shared/golden")
    return folder


@pytest.fixture(scope="session")
def tiny_k3(tmp_path_factory):
    return write_k3(tmp_path_factory.mktemp("tiny-k3"))


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return write_granite(tmp_path_factory.mktemp("tiny-granite"))


@pytest.fixture(scope="session")
def granite():
    """The real Granite's folder, downloaded if need be. For tests marked real_model."""
    return locate(GRANITE_ID)
