"""The Python programs in the docs of version 0.1.0, which `programs/` holds as printed."""

from pathlib import Path

import pytest

from tests.conftest import GRANITE_ID
from tests.server.process import serving
from tests.support.tiny_models import write_granite


@pytest.fixture(scope="module")
def granite_folder(tmp_path_factory):
    """The programs set no limit, and random weights may write until the context is full."""
    return write_granite(tmp_path_factory.mktemp("granite"), max_position_embeddings=256)


def run(page, old="", new=""):
    """Returns the program's variables."""
    program = (Path(__file__).parent / "programs" / f"{page}.txt").read_text()
    assert old in program
    variables = {}
    exec(program.replace(old, new), variables)
    return variables


def test_the_readmes(granite_folder, capsys):
    variables = run("readme", GRANITE_ID, str(granite_folder))
    assert variables["model"].folder == granite_folder
    assert capsys.readouterr().out.endswith(variables["piece"].text)


def test_the_python_pages(granite_folder, capsys):
    result = run("python", GRANITE_ID, str(granite_folder))["stream"].result
    assert capsys.readouterr().out.endswith(f"{result.text}{result.stats}\n")
    assert result.stats.generated_tokens == len(result.ids) > 0


def test_the_operations_pages():
    variables = run("ops")
    assert variables["exact"].shape == variables["fast"].shape == (1, 64)


def test_the_cpu_pages():
    assert "portable" in run("cpu")["backend"].description


def test_the_serving_pages(granite_folder):
    """Port 8000 may be anyone's, so the program gets the address of this test's server."""
    with serving(granite_folder) as server:
        reply = run("serving", "http://127.0.0.1:8000", server.url)["reply"]
        assert server.metric("responses_total", status="200") == 2
    assert (reply.role, reply.model) == ("assistant", granite_folder.name)
    assert 0 < reply.usage.output_tokens <= 200
