"""`colibri run`."""

import json
import os
import signal
import subprocess

import pytest

import colibri_py
from tests.cli.command import (
    EXACT,
    TIMEOUT_S,
    as_json,
    command_line,
    succeed,
    with_stderr_on_a_terminal,
)

GREEDY = ("-n", 6, "--temp", 0)


@pytest.mark.parametrize("family", ["tiny_k3", "tiny_granite"])
def test_json_holds_what_the_python_api_returns(request, family):
    folder = request.getfixturevalue(family)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with colibri_py.load(folder) as model:
        expected = model.chat(messages, max_tokens=6, seed=5)

    printed = as_json("run", folder, "Hi", "--system", "Be brief.", "-n", 6, "--seed", 5)

    assert printed.pop("stats")["generated_tokens"] == len(expected.ids)
    keys = [
        "prompt_ids",
        "ids",
        "text",
        "reasoning",
        "tool_calls",
        "finish_reason",
        "logprobs",
        "prompt_logprobs",
    ]
    assert printed == {key: getattr(expected, key) for key in keys}


def test_pipes_get_the_answer_and_two_plain_lines(tiny_k3):
    with colibri_py.load(tiny_k3) as model:
        text = model.generate("The sky", max_tokens=6, temperature=0).text
    environment = {"FORCE_COLOR": "1", "K3_THINK": "1"}

    process = succeed("run", tiny_k3, "-", "--raw", *GREEDY, stdin="The sky\n", env=environment)

    assert process.stdout.splitlines() == text.splitlines()
    summary, speed = process.stderr.splitlines()
    assert "cpu" in summary.lower()
    assert "tok/s" in speed
    assert "\x1b" not in process.stderr


def test_a_terminal_gets_bars_while_stdout_stays_clean(bare_k3):
    piped, shown = with_stderr_on_a_terminal("run", bare_k3, "--ids", "1 2,3", *GREEDY)
    with colibri_py.load(bare_k3) as model:
        ids = model.generate([1, 2, 3], max_tokens=6, temperature=0).ids
    assert piped == " ".join(map(str, ids)) + "\n"
    for expected in ("Loading", "Reading the prompt", "100%", "tok/s", "\x1b["):
        assert expected in shown


def test_k3_think_sets_the_effort_of_a_model_that_thinks(tiny_k3):
    messages = [{"role": "user", "content": "Hi"}]
    with colibri_py.load(tiny_k3) as model:
        off, on = (model.chat(messages, think=think, max_tokens=1) for think in ("off", "max"))
    printed = as_json("run", tiny_k3, "Hi", *GREEDY, env={"K3_THINK": "0"})
    assert printed["prompt_ids"] == off.prompt_ids != on.prompt_ids


def test_k3_think_does_not_break_a_model_that_cannot_think(tiny_granite):
    assert as_json("run", tiny_granite, "Hi", *GREEDY, env={"K3_THINK": "1"})["reasoning"] == ""


def test_a_golden_chat_is_split_between_stdout_and_stderr(golden):
    folder = golden / "kimi-k3-tiny"
    chat = json.loads((folder / "expected.json").read_text())["chats"][0]
    prompt = chat["request"]["messages"][0]["content"]
    process = succeed("run", folder, prompt, "--temp", 0, *EXACT)
    assert process.stdout == chat["parsed"]["content"] + "\n"
    assert chat["parsed"]["reasoning_content"] in process.stderr.splitlines()


def test_a_closed_pipe_ends_quietly(bare_k3):
    read_end, write_end = os.pipe()
    os.close(read_end)
    line = command_line("run", bare_k3, "--ids", 1, *GREEDY)
    process = subprocess.run(line, stdout=write_end, stderr=subprocess.PIPE, timeout=TIMEOUT_S)
    os.close(write_end)
    assert process.returncode == 128 + signal.SIGPIPE
    assert len(process.stderr.splitlines()) == 1  # what runs where


def test_ctrl_c_ends_quietly(bare_k3):
    endless = command_line("bench", bare_k3, "-p", 2, "-n", 2, "-r", 10**9)
    with subprocess.Popen(
        endless,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        # A test run in the background inherits, and would pass on, an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            process.stderr.readline()  # what runs where, so the work has begun
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=TIMEOUT_S) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGINT
