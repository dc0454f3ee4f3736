"""The file of `verify --report` is safe to send, and is there after a failure."""

import json
from pathlib import Path

import pytest

from colibri_py.errors import CheckpointError
from colibri_py.tools.verify.bug_report import writing_report
from tests.cli.command import assert_fails, colibri


def test_no_private_path_is_written(tmp_path):
    model, file = Path("/mnt/Jo Doe/k3"), tmp_path / "report.json"
    with pytest.raises(CheckpointError), writing_report(file, [model]) as findings:
        findings["limits"] = {"compiler": [f"{Path.home()}/.venv/kernels.metal:3: warning"]}
        raise CheckpointError(f"{model}/model.safetensors is cut short")
    report = json.loads(file.read_text())
    assert report["error"] == "PATH is cut short"
    assert report["limits"] == {"compiler": ["PATH:3: warning"]}


def test_a_place_that_cannot_take_the_report_is_refused_first(tiny_k3, tmp_path):
    assert_fails(colibri("verify", "--report", tmp_path / "no/report.json"), "cannot be written")
    process = colibri("verify", tiny_k3, "--report", tiny_k3 / "report.json")
    assert process.returncode == 2 and "never writes" in process.stderr
