"""Piped text, the model's own sampling and the chat's history, on the default settings."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading

import pexpect
import pytest
from click.testing import CliRunner

import colibri_py
from colibri_py.cli import main
from colibri_py.errors import CheckpointError
from colibri_py.generate.sampler import Sampler
from tests.cli.command import TIMEOUT_S, command_line

BOTH = "Summarise this\n\nA long tale."
_IMPATIENT = "from colibri_py.cli import main, stdin; stdin._PATIENCE_S = 0.1; main()"


def impatient_run(*arguments):
    return [sys.executable, "-c", _IMPATIENT, "run", *map(str, arguments)]


def invoke(*arguments, text=None):
    return CliRunner().invoke(main, list(map(str, arguments)), text, catch_exceptions=False)


def prompt_of(folder, *arguments, text=None):
    result = invoke("run", folder, *arguments, "-n", 1, "--json", text=text)
    return json.loads(result.stdout)["prompt_ids"]


def test_piped_text_follows_the_prompt_or_stands_in_for_it(tiny_granite):
    typed = prompt_of(tiny_granite, BOTH)
    assert prompt_of(tiny_granite, "Summarise this", text="A long tale.\n") == typed
    assert prompt_of(tiny_granite, text=BOTH) == typed


@pytest.mark.skipif(not os.access("/proc/self/fd", os.R_OK), reason="only Linux shows a pipeline")
def test_a_slow_pipeline_is_waited_for(tiny_granite):
    run = shlex.join(impatient_run(tiny_granite, "Summarise this", "-n", 1, "--json"))
    line = f"(sleep 2; echo 'A long tale.') | timeout {TIMEOUT_S} {run}"
    done = subprocess.run(line, shell=True, capture_output=True, timeout=TIMEOUT_S, check=True)
    assert json.loads(done.stdout)["prompt_ids"] == prompt_of(tiny_granite, BOTH)


@pytest.mark.parametrize("late_text", [b"", b"A long tale."])
def test_an_idle_stdin_does_not_hang_and_late_text_is_an_error(tiny_granite, late_text):
    command = impatient_run(tiny_granite, "Hi", "-n", 1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, bufsize=0, **pipes) as process:
        watchdog = threading.Timer(TIMEOUT_S, process.kill)
        watchdog.start()
        assert b"stdin is open but silent" in process.stderr.readline()
        process.stdin.write(late_text)
        assert process.wait() == bool(late_text)
        watchdog.cancel()
        assert (b"made without it" in process.stderr.read()) == bool(late_text)


def test_a_stdin_that_nohup_has_made_unreadable_brings_nothing(tiny_granite):
    with open(os.devnull, "wb") as write_only:  # noqa: PTH123
        command = command_line("run", tiny_granite, "Hi", "-n", 1)
        assert subprocess.run(command, stdin=write_only, timeout=TIMEOUT_S).returncode == 0


def test_an_endless_stdin_is_refused(tiny_granite):
    with open("/dev/zero", "rb") as endless:  # noqa: PTH123
        result = invoke("run", tiny_granite, "Hi", text=endless)
    assert result.exit_code == 2 and "more than 100 MB" in result.stderr


@pytest.fixture
def recommending(tiny_granite, tmp_path):
    def write(**values):
        folder = shutil.copytree(tiny_granite, tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(values))
        return folder

    return write


@pytest.fixture
def used(monkeypatch):
    """Temperature, top-k and top-p of each request."""
    seen, make = [], Sampler.__init__

    def noting(sampler, sampling, *others, **named):
        seen.append((sampling.temperature, sampling.top_k, sampling.top_p))
        make(sampler, sampling, *others, **named)

    monkeypatch.setattr(Sampler, "__init__", noting)
    return seen


def test_the_models_sampling_is_the_default_and_a_flag_wins(recommending, used):
    folder = recommending(do_sample=True, temperature=0.3, top_k=20, min_p=None)
    invoke("run", folder, "Hi", "-n", 1)
    assert used.pop() == (0.3, 20, 0.95)
    invoke("run", folder, "Hi", "-n", 1, "--temp", 0.7, "--top-k", 0)
    assert used.pop() == (0.7, 0, 0.95)
    invoke("chat", folder, "-n", 1, "--top-p", 0.5, text="Hi\n")
    assert used.pop() == (0.3, 20, 0.5)
    with colibri_py.load(folder) as model:
        model.generate("Hi", max_tokens=1, top_k=5)
    assert used.pop() == (0.3, 5, 0.95)


def test_values_count_only_where_sampling_is_turned_on(recommending, used):
    invoke("run", recommending(do_sample=False, temperature=0.3), "Hi", "-n", 1)
    assert used.pop() == (0.7, 0, 0.95)


def test_a_bad_value_names_its_file(recommending):
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p must be"):
        colibri_py.load(recommending(do_sample=True, top_p=7))


@pytest.mark.parametrize(("switch", "modes"), [([], [0o600]), (["--no-history"], [])])
def test_the_history_is_private_and_can_be_turned_off(tiny_granite, tmp_path, switch, modes):
    program, *arguments = command_line("chat", tiny_granite, *switch)
    home = {"XDG_STATE_HOME": str(tmp_path), "HOME": str(tmp_path), "TERM": "dumb"}
    with pexpect.spawn(program, arguments, env=os.environ | home, timeout=TIMEOUT_S) as chat:
        chat.expect(">>>")
        chat.sendline("/exit")
        chat.expect(pexpect.EOF)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.rglob("chat-history")] == modes
