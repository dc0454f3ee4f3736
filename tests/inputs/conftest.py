import gc
import shutil

import pytest


@pytest.fixture
def folder(tiny_granite, tmp_path):
    """A copy of the tiny Granite that a test may change."""
    yield shutil.copytree(tiny_granite, tmp_path / "model")
    gc.enable()  # `colibri check` switches it off
