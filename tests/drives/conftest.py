import shutil
import sys

import pytest

from tests.drives.shim import shimmed_process


@pytest.fixture(scope="session")
def shimmed(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("the drive shim needs Linux and a C++ compiler")
    with shimmed_process(tmp_path_factory.mktemp("shim")) as run:
        yield run
