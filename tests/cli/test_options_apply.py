"""An option takes effect, or gets a warning. A contradiction is refused with status 2."""

import json
import re
import shlex
from dataclasses import replace

import pytest
from click.testing import CliRunner

import colibri_py
from colibri_py.cli import main
from colibri_py.options import Settings
from colibri_py.tools.synthetic_k3 import kimi_k3_miniature
from colibri_py.tools.verify.report import Report
from tests.support.tiny_families import write_glm, write_kimi_linear, write_olmoe

LOADING = ["run model hi", "chat model", "serve model", "plan model", "bench model", "verify model"]
GENERATING = LOADING[:3]
CHOSEN = "--backend cpu --bits 32 --exact --threads 1"


def invoke(line, **options):
    return CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)


def assert_refused(line, cause, **options):
    result = invoke(line, **options)
    assert result.exit_code == 2, result.output
    assert cause in result.stderr


def succeed(line, **options):
    result = invoke(line, **options)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(
        "colibri_py.api.load_model", lambda *_, **__: pytest.fail("the model was loaded")
    )


@pytest.mark.parametrize("command", [line for line in LOADING if "serve" not in line])
def test_the_loading_options_reach_the_plan(command, tiny_granite, monkeypatch):
    planned = []

    def stop_at_the_plan(model, source, settings, budget):
        planned.append(settings)
        raise colibri_py.InputError("far enough")

    for module in "engine.loader", "tools.forecast.report":
        monkeypatch.setattr(f"colibri_py.{module}.make_plan", stop_at_the_plan)
    line = f"{command.replace('model', str(tiny_granite))} {CHOSEN} --chunk 3 --expert-cache 0.5"
    assert "far enough" in invoke(f"{line} --ram 9", env={"K3_MAXT": "40"}).stderr
    expected = Settings("cpu", 32, True, threads=1, chunk=3, ctx=40, expert_cache=0.5, ram=9)
    assert [replace(settings, reuse=False) for settings in planned] == [expected]


@pytest.mark.parametrize("command", LOADING)
def test_an_empty_path_is_not_taken_for_the_default(command):
    assert_refused(f"{command} --cache-dir ''", "the path is empty")


@pytest.mark.parametrize("command", GENERATING)
def test_the_options_of_reuse_must_agree(command):
    assert_refused(f"{command} --state-dir states --no-reuse", "reuse cannot be off")
    assert_refused(f"{command} --state-dir ''", "the path is empty")


@pytest.mark.parametrize("command", [*LOADING, "check model", "convert model out"])
def test_a_missing_dir_is_the_same_error_everywhere(command, tmp_path):
    absent = tmp_path / "absent"
    assert_refused(f"{command} --dir=~/absent", str(absent), env={"HOME": str(tmp_path)})
    assert_refused(command, "environment variable K3_DIRS", env={"K3_DIRS": str(absent)})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve model --api-key k --allow-no-key", "does not go with --api-key"),
        ("serve model --model-id ''", "'--model-id': model_id must be non-empty"),
        ("serve model --keep-alive nan", "'--keep-alive': keep_alive must be a finite"),
        ("serve model --port 65536", "'--port': port must be an integer from 0 to 65,535"),
        ("verify --all --gpu 0", "goes with no --backend or --gpu"),
        ("bench . --quality TEXT --ctx 100", "--quality needs 512"),
        ("bench --synthetic kimi-k3 --quality TEXT", "does not go with --synthetic"),
        ("bench --synthetic kimi-k3 --trace --profile", "does not go with --trace"),
    ],
)
def test_a_contradiction_or_a_bad_value_is_refused(line, cause):
    assert_refused(line.replace("TEXT", shlex.quote(__file__)), cause)


def test_a_bad_key_is_not_shown():
    result = invoke("serve model", env={"COLI_API_KEY": "hunter2 "})
    assert result.exit_code == 2 and "COLI_API_KEY" in result.stderr
    assert "hunter2" not in result.stderr


def warned_of(result):
    return re.findall(r"Warning: (\S+) has no effect", result.stderr)


@pytest.mark.parametrize(
    ("line", "unused"),
    [
        ("run MODEL hi -n 1 --reuse", "--reuse"),
        ("run MODEL hi -n 1 --backend cpu --vram 0.001 --state-size 1", "state_size vram"),
        ("plan MODEL --cache-dir .", "--cache-dir"),
        ("bench MODEL -p 2 -n 1 -r 1 --experts 16 --trace --stream", "--experts --trace --stream"),
        ("bench MODEL -p 2 -n 1 -r 1 --windows 2", "--windows"),
        ("bench MODEL --quality TEXT --windows 1 -p 8 --profile", "--prompt-tokens --profile"),
        ("bench --synthetic kimi-k3 -p 2 -n 1 -r 1 --dir . -y", "--dir --yes"),
        ("bench --synthetic kimi-k3 -p 2 -n 1 -r 1 --cache-dir .", "--cache-dir"),
        ("verify --dir . --vram 1", "--dir --vram"),
        ("verify --compile-only --bits 4 --exact", "--bits --exact"),
    ],
)
def test_an_option_that_does_nothing_gets_a_warning(
    line, unused, tiny_granite, monkeypatch, brief_measuring
):
    miniature = replace(kimi_k3_miniature(), layers=2)
    monkeypatch.setattr("colibri_py.tools.synthetic_k3.kimi_k3", lambda: miniature)
    monkeypatch.setattr("colibri_py._native.compile_metal_kernels", list)
    monkeypatch.setattr("colibri_py._native.built_gpu_backends", list)
    nothing_wrong = [Report("cpu", "CPU", "cpu", "cpu", exact=False, note=None)]
    monkeypatch.setattr("colibri_py.tools.verify.suite.run_checks", lambda *_, **__: nothing_wrong)
    line = line.replace("MODEL", str(tiny_granite)).replace("TEXT", shlex.quote(__file__))
    assert warned_of(succeed(line)) == unused.split()


def test_a_variable_that_does_not_apply_is_let_pass(monkeypatch, tmp_path):
    monkeypatch.setattr("colibri_py._native.compile_metal_kernels", list)
    variables = {"K3_BITS": "4", "K3_DIRS": str(tmp_path)}
    assert not warned_of(succeed("verify --compile-only", env=variables))


def test_validation_variables_are_checked_like_options(tiny_k3, tmp_path):
    assert_refused("run model hi", "must be an integer", env={"K3_VALIDATE_LAYER": "first"})
    dump = {"K3_DEBUG_OUT": str(tmp_path / "dump")}
    result = succeed(f"run {tiny_k3} hi -n 1 --state-dir {tmp_path}/states", env=dump)
    assert warned_of(result) == ["--state-dir"] and not (tmp_path / "states").exists()


@pytest.mark.parametrize("write", [write_glm, write_olmoe, write_kimi_linear, None])
def test_a_level_that_the_family_lacks_is_refused(write, tiny_granite, tmp_path, no_loading):
    folder = write(tmp_path) if write else tiny_granite
    assert_refused(f"run {folder} hi --think low", "'--think'")
    assert_refused(f"chat {folder} --think low", "'--think'")


def test_a_model_that_cannot_chat_is_not_loaded_for_one(bare_k3, no_loading):
    for line in f"chat {bare_k3}", f"run {bare_k3} hi --system terse":
        result = invoke(line)
        assert result.exit_code == 1 and "a chat needs a tokenizer" in result.stderr


@pytest.mark.parametrize("command", ["run {} hi", "run {} hi --raw", "chat {}"])
def test_each_sampling_option_changes_the_reply(command, tiny_granite):
    def reply(options):
        line = f"{command.format(tiny_granite)} -n 12 --temp 50 --seed 1 {options}"
        return succeed(line, input="hi\n").stdout

    sampled, greedy = reply(""), reply("--temp 0")
    assert sampled == reply("") != reply("--seed 2")
    assert sampled != greedy
    for only_the_likeliest in "--top-k 1", "--top-p 0", "--min-p 1":
        assert reply(only_the_likeliest) == greedy
    assert len(reply("-n 2")) < len(sampled)
    letter = next(character for character in sampled if character.isalnum())
    assert letter not in reply(f"--stop {letter}")


def test_run_reuses_what_is_in_its_state_dir(tiny_granite, tmp_path):
    def cached_tokens(options):
        line = f"run {tiny_granite} hello -n 1 --json {options}"
        return json.loads(succeed(line).stdout)["stats"]["cached_tokens"]

    assert cached_tokens("--no-reuse") == cached_tokens(f"--state-dir {tmp_path}") == 0
    assert cached_tokens(f"--state-dir {tmp_path} --reuse") > 0
