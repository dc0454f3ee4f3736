"""Options and environment variables, up to the point where a model would load."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from colibri_py.cli import main
from colibri_py.cli.options import load_options, sampling_options, think_option
from colibri_py.options import Sampling, Settings

ENVIRONMENT = {
    "COLI_TEMP": "0",
    "K3_BITS": "4",
    "K3_CHUNK": "7",
    "K3_EXPERT_GB": "0",
    "K3_MAX_TOK": "9",
    "K3_MAXT": "99",
    "K3_THINK": "0",
}


def parse(line="", env=None):
    parsed = []

    @click.command()
    @think_option
    @sampling_options
    @load_options
    def command(settings, sampling, think):
        parsed.extend([settings, Sampling(**sampling), think])

    result = CliRunner().invoke(command, line, env=env)
    assert result.exit_code == 0, result.output
    return parsed


def test_the_defaults_are_those_of_the_python_api():
    assert parse() == [Settings(), Sampling(stop=()), None]
    assert parse(env=dict.fromkeys(ENVIRONMENT, "")) == parse()


def test_variables_are_defaults():
    assert parse(env=ENVIRONMENT) == [
        Settings(bits=4, chunk=7, ctx=99, expert_cache=0),
        Sampling(max_tokens=9, temperature=0, stop=()),
        "off",
    ]
    assert parse(env={"K3_THINK": "1"})[-1] == "max"


def test_options_win_over_variables():
    line = (
        "--backend cpu --bits 16 --exact --threads 3 --chunk 5 --ctx 50 --expert-cache 0.5 "
        "--ngen 2 --temp 1.5 --top-k 4 --top-p 0.25 --min-p 0.125 --seed 6 --stop a --stop b "
        "--think low"
    )
    assert parse(line, ENVIRONMENT) == [
        Settings("cpu", 16, True, threads=3, chunk=5, ctx=50, expert_cache=0.5),
        Sampling(2, 1.5, 4, 0.25, 0.125, 6, ("a", "b")),
        "low",
    ]


def test_k3_metal_is_a_wish_that_any_backend_option_overrides():
    assert parse(env={"K3_METAL": "1"})[0].backend == "prefer-metal"
    assert parse(env={"K3_METAL": "0"})[0].backend == "auto"
    assert parse("--backend auto", {"K3_METAL": "1"})[0].backend == "auto"
    result = CliRunner().invoke(main, "run model hello", env={"K3_METAL": "yes"})
    assert result.exit_code == 2
    assert "environment variable K3_METAL" in result.stderr


@pytest.mark.parametrize(
    ("line", "variables", "backend", "vram"),
    [
        ("", "COLI_VULKAN=1 K3_VK_GB=6", "prefer-vulkan", 6),
        ("", "COLI_VULKAN=0 K3_VK=1 K3_VK_GB=0", "prefer-vulkan", None),
        ("", "COLI_VULKAN=1 K3_VK=0 K3_VK_GB=6", "without-vulkan", None),
        ("", "K3_VK=1 K3_METAL=1", "prefer-metal", None),
        ("--vram 2", "K3_VK_GB=6", "auto", 2),
        ("--backend cuda", "K3_VK=1 K3_VK_GB=6", "cuda", None),
        ("--backend vulkan", "K3_VK=0 K3_VK_GB=6", "vulkan", 6),
        ("--gpu 1", "K3_METAL=1", "vulkan", None),
    ],
)
def test_upstreams_variables_for_vulkan(line, variables, backend, vram):
    settings = parse(line, dict(each.split("=") for each in variables.split()))[0]
    assert (settings.backend, settings.vram) == (backend, vram)


@pytest.mark.parametrize("value", ["many", "-3"])
@pytest.mark.parametrize("variable", [*ENVIRONMENT, "K3_VK_GB", "K3_DIRS"])
def test_a_bad_variable_is_named(variable, value):
    result = CliRunner().invoke(main, "run model hello", env={variable: value})
    assert result.exit_code == 2
    assert f"environment variable {variable}" in result.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run model", "give a PROMPT"),
        ("run model ''", "empty"),
        ("run model -", "stdin is not valid UTF-8"),
        ("run model \udcff", "not valid UTF-8"),
        ("run model hi --ids 1", "not both"),
        ("run model --ids '1 x'", "--ids needs integers"),
        ("run model --ids ,", "--ids needs integers"),
        ("run model hi --raw --chat", "--chat is for a chat"),
        ("run model hi --raw --system terse", "--system is for a chat"),
        ("run model --ids 1 --think low", "cannot be used with --ids"),
        ("run model hi --temp nan", "'--temp'"),
        ("run model hi --top-p 2", "'--top-p'"),
        ("run model hi --stop ''", "'--stop'"),
        ("bench model --threads 0", "'--threads'"),
        ("bench", "either MODEL or --synthetic"),
        ("bench model --synthetic kimi-k3", "either MODEL or --synthetic"),
        ("bench --synthetic kimi-k3 --experts 15", "--experts must be an integer of at least 16"),
        ("bench --synthetic kimi-k3 --layers 94", "--layers must be at most 93"),
        ("bench model -r 0", "'--repeats'"),
    ],
)
def test_bad_usage_is_refused_before_loading(line, cause):
    result = CliRunner().invoke(main, line, input=b"\xff" if line.endswith(" -") else None)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_help_imports_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "colibri_py", "run", "--help"]
    process = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in process.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pydantic", "rich", "colibri_py.ops", "colibri_py.engine"}
    assert "K3_THINK" in process.stdout
