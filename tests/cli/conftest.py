import shutil

import pytest


@pytest.fixture
def bare_k3(tiny_k3, tmp_path):
    """A copy of the tiny K3 that has no tokenizer, and that a test may damage."""
    ignore = shutil.ignore_patterns("tiktoken*", "tokenizer*")
    return shutil.copytree(tiny_k3, tmp_path / "model", ignore=ignore)
