"""What a test does when a tool is missing: it skips, except in CI, which installs them all."""

import os
import shutil
from pathlib import Path

import pytest


def missing_tool(reason):
    if os.environ.get("COLIBRI_REQUIRE_GPU_TOOLS") == "1":
        pytest.fail(f"{reason}, and COLIBRI_REQUIRE_GPU_TOOLS=1 forbids skipping", pytrace=False)
    pytest.skip(reason)


def require_program(name):
    path = shutil.which(name)
    if path is None:
        missing_tool(f"{name} is not on the PATH")
    return Path(path)
