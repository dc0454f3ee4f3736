"""`colibri verify`, with the CPU on both sides: as it is, and with faults planted in one."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from colibri_py import _native
from colibri_py.cli import main
from colibri_py.runtime.graph import Graph
from colibri_py.runtime.hook import Hook
from colibri_py.selfcheck.difference import Check, Difference
from colibri_py.selfcheck.tolerance import IN_FLOAT32
from colibri_py.tools.verify import sides, suite
from colibri_py.tools.verify.layers import Checker, Recorder
from colibri_py.tools.verify.probe import Choice
from colibri_py.tools.verify.report import Report
from colibri_py.tools.verify.sides import Side
from colibri_py.tools.verify.text import as_text
from tests.cli.command import as_json, assert_fails, colibri
from tests.engine.pretend_gpu import PretendGpu
from tests.engine.pretend_vulkan import DEVICES, pretend_vulkan
from tests.support.backends import WHY_MISSING

ON_CPU = ("--backend", "cpu", "--threads", 1)


def verify(*arguments):
    result = CliRunner().invoke(main, ["verify", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


def verify_json(*arguments):
    status, text = verify(*arguments, *ON_CPU, "--json")
    report = json.loads(text, parse_constant=pytest.fail)
    assert status == (0 if report["passed"] else 1)
    return report


def failures(checks):
    return [check["name"] for check in checks if check["first_bad_row"] is not None]


@pytest.fixture
def plant(monkeypatch):
    """Makes one operation wrong by a factor, on the backend under test alone."""
    make_backend = Side.start

    def tested(self, *, exact):
        backend = make_backend(self, exact=exact)
        backend.faulty_as = self.label
        return backend

    def plant(operation, factor, where=lambda g, x: True):
        record = getattr(Graph, operation)

        def faulty(g, x, *arguments, **options):
            out = record(g, x, *arguments, **options)
            if hasattr(g._memory, "faulty_as") and where(g, x):
                g.recording.scale(out, factor, out)
            return out

        monkeypatch.setattr(Graph, operation, faulty)

    monkeypatch.setattr(Side, "start", tested)
    return plant


def test_the_kernels_and_93_layers_pass_in_fast():
    report = verify_json()

    assert report["passed"]
    assert "portable" in report["reference"]
    assert all(check["bits_equal"] for check in report["kernels"]["exact"])
    assert not all(check["bits_equal"] for check in report["kernels"]["fast"])
    layers = {check["name"]: check for check in report["model"]["checks"]}
    assert 0 < layers["layer.92.mlp"]["mae"] < layers["layer.92.mlp"]["max_abs"]


def test_auto_says_that_there_is_no_gpu_and_exact_has_equal_bits(monkeypatch):
    monkeypatch.setattr(sides._native, "built_gpu_backends", list)
    status, text = verify("--exact", "--threads", 1)

    assert status == 0
    for fact in "colibri", "python", "os ", "no GPU to verify", "maxAbs", "MAE", "matmul MXFP4":
        assert fact in text
    assert "differ" not in text
    assert text.splitlines()[-1].startswith("PASSED on CPU")


def test_a_wrong_kernel_fails_in_fast_and_nothing_else_does(plant):
    plant("attention", 1.25, where=lambda g, q: q.rows == 1)
    report = verify_json()

    assert report["first_divergence"] == "attention grouped 1 at 390"
    assert len(failures(report["kernels"]["fast"])) == 4
    mla_layers = [*range(3, 93, 4), 92]
    assert failures(report["model"]["checks"]) == [f"layer.{i}.att" for i in mla_layers]


@pytest.mark.parametrize("family", ["tiny_k3", "tiny_granite"])
@pytest.mark.parametrize(
    "options", [("--exact", "--expert-cache", 0, "--chunk", 50), ("--bits", 4, "--ctx", 40)]
)
def test_a_model_passes(request, family, options):
    report = verify_json(request.getfixturevalue(family), *options)
    model = report["model"]

    assert report["passed"]
    assert report["bits_equal"] == ("--exact" in options) == ("streamed" in model["summary"])
    names = {check["name"] for check in model["checks"]}
    assert {f"layer.2.{name}" for name in ("nrm_attn", "att", "nrm_mlp", "mlp", "hidden")} < names
    if report["bits_equal"]:
        assert model["free_run"]["same_tokens"] == model["same_tokens"] == 33


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_first_layer_tensor_and_position_that_diverge_are_named(tiny_k3, plant, factor):
    plant("kda_step", factor, where=lambda g, x: g._tap_prefix == "layer.2." and x.rows == 1)
    status, text = verify(tiny_k3, "--exact", *ON_CPU)

    assert status == 1
    assert text.splitlines()[-1].startswith("FAILED: layer.2.att diverges first, at row 104 (1 of")
    assert verify_json(tiny_k3, "--exact")["first_divergence"] == "layer.2.att"


def test_other_roundings_pass_and_are_reported(tiny_k3, plant):
    plant("rms_norm", 1 + 2.0**-22)
    report = verify_json(tiny_k3, "--exact")
    assert (report["passed"], report["bits_equal"]) == (True, False)
    assert report["first_other_bits"] == "layer.0.nrm_attn"


def test_a_fault_that_shows_only_without_pauses_fails(tiny_k3, plant):
    plant("rms_norm", 1 + 2.0**-22, where=lambda g, x: type(g._hook) is Hook)
    assert verify_json(tiny_k3, "--exact")["first_divergence"] == "free-running logits"


def test_a_breakdown_is_reported_with_the_checks_before_it(monkeypatch):
    def break_down(*arguments):
        raise sides.DeviceError("the GPU hung")

    monkeypatch.setattr(suite.RecordedModel, "compare", break_down)
    report = verify_json("--exact")
    assert (report["passed"], report["error"]) == (False, "the GPU hung")
    assert report["kernels"]["exact"]


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ((), ["CUDA", "Vulkan 1", "Vulkan 3"]),
        (("--all",), ["CPU", "CUDA", "Vulkan 0", "Vulkan 1", "Vulkan 3"]),
        (("--gpu", "llvm"), ["Vulkan 0"]),
    ],
)
def test_every_backend_that_is_present_is_compared(monkeypatch, tiny_granite, options, labels):
    pretend_vulkan(monkeypatch, *DEVICES, built=("cuda", "vulkan"), dead=["small"])
    report = as_json("verify", tiny_granite, "--exact", "--ctx", 8, *options)

    assert [each["label"] for each in (report, *report["others"])] == labels
    assert all(each["model"]["same_tokens"] == 5 for each in (report, *report["others"]))
    if len(labels) > 1:
        assert "small does not answer" in report["note"] and "shaderFloat16" in report["note"]
        assert ("llvmpipe is software" in report["note"]) == ("Vulkan 0" not in labels)


def test_the_first_place_where_any_two_part_is_named(monkeypatch, tiny_k3, plant):
    pretend_vulkan(monkeypatch, "large", "small", built=("cuda", "vulkan"))
    faults = {("CUDA", "layer.2."), ("Vulkan 1", "layer.1.")}
    plant("kda_step", 1.01, where=lambda g, x: (g._memory.faulty_as, g._tap_prefix) in faults)
    arguments = tiny_k3, "--exact", "--ctx", 8
    status, text = verify(*arguments)
    *lines, also, verdict = text.splitlines()
    rows = {row: cells for row, *cells in (re.split("  +", line) for line in lines)}

    assert status == 1
    assert rows["Error against tolerance"] == ["CUDA", "Vulkan 0", "Vulkan 1"]
    assert rows["layer.0"] == ["equal"] * 3
    assert re.fullmatch("equal,equal,FAIL .* > .* at att", ",".join(rows["layer.1"]))
    assert rows["free-running logits"] == ["not run", "equal", "not run"]
    assert also.startswith("CUDA fails too: layer.2.att")
    assert verdict.startswith("FAILED: layer.1.att diverges first")
    assert verdict.endswith("Vulkan 1 parts from the reference, CUDA, Vulkan 0")
    report = json.loads(verify(*arguments, "--json")[1])
    assert (report["label"], report["first_divergence"]) == ("Vulkan 1", "layer.1.att")
    assert [each["passed"] for each in report["others"]] == [False, True]


def test_operations_stand_side_by_side_and_a_wrong_one_names_its_kernel():
    equal = Check("add", 0, 0, 0, 1e-5, True, None)
    rounded = replace(equal, error=1e-7, bits_equal=False)
    wrong = replace(rounded, name="rope", error=0.5, first_bad_row=2, kernels=("cb_rope",))
    reports = [
        Report("gpu", label, "a GPU", "CPU", exact=True, note=None, kernels={"exact": checks})
        for label, checks in {
            "Metal": [rounded, replace(equal, name="rope")],
            "Vulkan 0": [equal, wrong],
        }.items()
    ]
    assert [re.split("  +", line) for line in as_text(reports).splitlines()[-5:]] == [
        ["exact add", "1.0e-07 <= 1.0e-05", "equal"],
        ["exact rope", "equal", "FAIL 5.0e-01 > 1.0e-05"],
        [""],
        ["Metal lacks the exact bits of the CPU, first at add"],
        [
            "FAILED: rope diverges first, at row 2 (1 of 2 checks fail), in cb_rope; "
            "there Vulkan 0 parts from the reference, Metal"
        ],
    ]


def test_a_gpu_that_breaks_down_leaves_the_others_to_finish(monkeypatch, tiny_granite):
    pretend_vulkan(monkeypatch, "large", built=("cuda", "vulkan"))
    start = Side.start

    def start_doomed(side, *, exact):
        backend = PretendGpu() if side.name == "cuda" else start(side, exact=exact)
        backend.runs_left = 3
        return backend

    monkeypatch.setattr(Side, "start", start_doomed)
    status, text = verify(tiny_granite, "--exact", "--ctx", 8)
    assert status == 1 and re.search("^logits +not run +equal$", text, re.MULTILINE)
    assert text.endswith("it fell off the bus; there CUDA parts from the reference, Vulkan 0\n")


@pytest.mark.parametrize(("expert", "passes"), [(2, True), (3, False), (-1, False), (4, False)])
def test_only_a_near_tie_may_flip_a_route(tmp_path, expert, passes):
    scores = np.array([[0.9, 0.5, 0.5 - 1e-7, 0.49]])
    weights = np.ones((1, 2), np.float32)
    with (tmp_path / "tape").open("w+b") as tape:
        Recorder(tape).choice("", Choice(np.array([[0, 1]]), weights), scores)
        tape.seek(0)
        checker = Checker(tape, IN_FLOAT32)
        kept = checker.choice("", Choice(np.array([[0, expert]]), 2 * weights), scores)

    assert kept.ids.tolist() == [[0, 1]]
    assert checker.flipped_routes == 1
    assert all(check.passed for check in checker.checks()) == passes


def test_the_figures_of_a_difference():
    difference = Difference("x", tolerance=0.15)
    difference.add(np.array([[3.0, 4.5], [0.0, 0.5]]), np.array([[3.0, 4.0], [0.0, 0.0]]))
    difference.add(np.array([[6.0, 10.0]]), np.array([[6.0, 8.0]]))
    check = difference.check()
    assert (check.max_abs, check.mae, check.error, check.first_bad_row) == (2, 0.5, 0.2, 2)


@pytest.mark.parametrize("name", sorted(WHY_MISSING.keys() - {"vulkan"}))
def test_a_named_gpu_is_never_replaced_by_the_cpu(name):
    assert_fails(colibri("verify", "--backend", name), WHY_MISSING[name].partition(": ")[2])


def test_compile_only_refuses_what_it_cannot_do(tiny_k3):
    assert_fails(colibri("verify", tiny_k3, "--compile-only"), "takes no MODEL")
    assert_fails(colibri("verify", "--compile-only", "--backend", "cpu"), "is for Metal")
    if "metal" not in _native.built_gpu_backends():
        assert_fails(colibri("verify", "--compile-only"), "no metal backend")
