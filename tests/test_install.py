"""Installing as users do, into a new environment outside the checkout.

Each way compiles the committed tree once. `COLIBRI_TEST_PYTHON` names another Python to try.
"""

import json
import os
import platform
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

from tests.cli.command import EXACT, as_json

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[1]
PYTHON = os.environ.get("COLIBRI_TEST_PYTHON", sys.executable)
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


class Environment:
    """A virtual environment whose programs cannot see the checkout."""

    def __init__(self, folder):
        self.folder = folder
        subprocess.run([PYTHON, "-m", "venv", folder / "venv"], check=True)

    def run(self, program, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        process = subprocess.run(
            [self.folder / "venv/bin" / program, *map(str, arguments)],
            cwd=self.folder,
            env=inherited | variables,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def install(self, requirement):
        # CUDA would double the time, and the everyday build has it.
        self.run("pip", "install", requirement, "-C", "cmake.define.COLIBRI_CUDA=OFF")


def install_wheel_from_sdist(environment):
    checkout = environment.folder / "checkout"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    subprocess.run([sys.executable, "-m", "build", "--sdist", checkout], check=True)
    (sdist,) = checkout.glob("dist/*.tar.gz")
    environment.run("pip", "wheel", "--no-deps", sdist, "-C", "cmake.define.COLIBRI_CUDA=OFF")
    (wheel,) = environment.folder.glob("*.whl")
    environment.install(wheel)


def install_from_git(environment):
    environment.install(f"git+{ROOT.as_uri()}")


@pytest.fixture(scope="module", params=[install_wheel_from_sdist, install_from_git])
def installed(request, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    request.param(environment)
    return environment


def test_run_answers_as_the_checkout_does(installed, tiny_k3):
    arguments = ("run", tiny_k3, "Hello", "-n", 6, "--temp", 0, *EXACT)
    answer = json.loads(installed.run("colibri", *arguments, "--json"))
    assert answer["ids"] == as_json(*arguments)["ids"]


def test_vulkan_is_built_wherever_its_tools_exist(installed):
    """The build would go on without it."""
    code = "from colibri_py import _native; print(_native.why_no_vulkan())"
    reason = installed.run("python", "-c", code).strip()
    system, glibc = platform.libc_ver()
    python = Version(installed.run("python", "--version").split()[1])
    has_tools = system == "glibc" and Version(glibc) >= Version("2.34") and python.minor <= 14
    assert (not reason) == has_tools, reason


def test_both_commands_give_the_version(installed):
    assert VERSION in installed.run("colibri", "--version")
    assert VERSION in installed.run("python", "-m", "colibri_py", "--version")


def test_the_types_are_shipped(installed):
    (package,) = installed.folder.glob("venv/lib/*/site-packages/colibri_py")
    assert (package / "py.typed").is_file()
    assert (package / "_native.pyi").is_file()


@pytest.mark.parametrize(
    ("line", "completion"),
    [
        ("colibri con", "plain,convert"),
        ("colibri run mod", "file,mod"),
        ("colibri run --exa", "plain,--exact"),
        ("colibri run --think o", "plain,off"),
    ],
)
def test_the_shell_can_complete(installed, line, completion):
    offered = installed.run(
        "colibri",
        _COLIBRI_COMPLETE="bash_complete",
        COMP_WORDS=line,
        COMP_CWORD=str(line.count(" ")),
    )
    assert offered.split() == [completion]
