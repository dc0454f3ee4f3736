"""`colibri chat`, through a pseudo-terminal and through pipes."""

import json
import os
import re
import stat
from contextlib import contextmanager

import pexpect
from pexpect.popen_spawn import PopenSpawn

import colibri_py
from colibri_py.cli.terminal import printable
from tests.cli.command import TIMEOUT_S, assert_fails, colibri, command_line
from tests.cli.test_chat_file import CHAT, VERSION_1

GREEDY = ("--temp", 0)
ENTER, ALT_ENTER, UP, CTRL_C, CTRL_D = "\r", "\x1b\r", "\x1b[A", "\x03", "\x04"
READY = "\x1b[?2004h"  # The editor turns on bracketed paste once a prompt, when it takes keys.


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@contextmanager
def chatting(home, *arguments):
    program, *rest = command_line("chat", *arguments, *GREEDY)
    environment = os.environ | {
        "TERM": "xterm",
        "PROMPT_TOOLKIT_NO_CPR": "1",
        "HOME": str(home),
        "XDG_STATE_HOME": str(home / "state"),
    }
    with pexpect.spawn(
        program, rest, env=environment, encoding="utf-8", timeout=TIMEOUT_S, dimensions=(24, 200)
    ) as terminal:
        terminal.delaybeforesend = None
        terminal.expect_exact(READY)
        yield terminal
        terminal.send(CTRL_D)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0


def press(terminal, keys):
    """Returns all that is shown until the next prompt."""
    terminal.send(keys)
    terminal.expect_exact(READY)
    return terminal.before


def saved_messages(terminal, home):
    assert "Saved to" in press(terminal, "/save ~/chat.json" + ENTER)
    return json.loads((home / "chat.json").read_bytes())["messages"]


def questions(messages):
    return [message["content"] for message in messages if message["role"] == "user"]


def reply_to(folder, messages, exact=False, **options):
    """From a fresh state, which only in exact has the very bits of a resumed one."""
    with colibri_py.load(folder, exact=exact) as model:
        return model.chat(messages, temperature=0, **options)


def test_a_conversation_with_editing_and_commands(tiny_k3, tmp_path):
    with chatting(tmp_path, tiny_k3, "-n", 8, "--system", "Be brief.", "--exact") as terminal:
        first = press(terminal, f"one{ALT_ENTER}two{ENTER}")
        second = press(terminal, pasted("/three\rfour") + ENTER)
        press(terminal, "never sent" + CTRL_C)
        messages = saved_messages(terminal, tmp_path)
        assert "/think [LEVEL]" in press(terminal, "/help" + ENTER)
        press(terminal, "/reset" + ENTER)
        assert saved_messages(terminal, tmp_path) == [{"role": "system", "content": "Be brief."}]

    assert questions(messages) == ["one\ntwo", "/three\nfour"]
    expected = reply_to(tiny_k3, messages[:-1], exact=True, max_tokens=8)
    assert messages[-1]["reasoning_content"] == expected.reasoning
    assert f"prompt: {len(expected.prompt_ids)} tokens (" in second
    assert "Reading the prompt" in first
    dimmed = "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", second, re.DOTALL))
    assert printable(expected.reasoning) in dimmed.replace("\r\n", "\n")


def test_history_is_private_and_outlives_the_chat(tiny_granite, tmp_path):
    with chatting(tmp_path, tiny_granite, "-n", 2) as terminal:
        press(terminal, "remember me" + ENTER)
    (history,) = tmp_path.rglob("chat-history")
    assert stat.S_IMODE(history.stat().st_mode) == 0o600

    with chatting(tmp_path, tiny_granite, "-n", 2) as terminal:
        terminal.send(UP)
        terminal.expect_exact("remember me")
        press(terminal, ENTER)
        assert questions(saved_messages(terminal, tmp_path)) == ["remember me"]


def test_ctrl_c_in_prefill_drops_the_message(tiny_k3, tmp_path):
    with chatting(tmp_path, tiny_k3, "-n", 4, "--ctx", 40_000, "--chunk", 4, "--exact") as terminal:
        terminal.send(pasted("1 2 3 4 5\r" * 3000) + ENTER)
        terminal.expect_exact("Reading the prompt")
        terminal.expect(r" [1-9]%|\d\d%")
        shown = press(terminal, CTRL_C)
        assert "Interrupted before the answer began" in shown
        assert "100%" not in shown
        assert "tok/s" in press(terminal, "Hi" + ENTER)
        question, reply = saved_messages(terminal, tmp_path)

    assert question["content"] == "Hi"
    expected = reply_to(tiny_k3, [question], exact=True, max_tokens=4)
    assert reply["reasoning_content"] == expected.reasoning


def test_ctrl_c_in_decode_keeps_the_answer_so_far(tiny_granite, tmp_path):
    beginning = reply_to(tiny_granite, [{"role": "user", "content": "Hi"}], max_tokens=40).text
    letter = re.search("[!-~]", beginning)
    with chatting(tmp_path, tiny_granite, "--ctx", 60_000) as terminal:
        terminal.send("Hi" + ENTER)
        terminal.expect_exact("\x1b[?25l")  # The bar hides the cursor, and shows it when done.
        terminal.expect_exact("100%")
        terminal.expect_exact("\x1b[?25h")
        terminal.expect_exact("\x1b[2K")
        terminal.expect_exact(letter.group())
        assert "the answer so far stays" in press(terminal, CTRL_C)
        _, reply = saved_messages(terminal, tmp_path)
    assert reply["content"].startswith(beginning[: letter.end()])


def test_pipes_get_plain_answers_and_errors_do_not_end_the_chat(tiny_granite, tmp_path):
    refused = {
        "/nonsense": "no command /nonsense",
        "/reset now": "takes no argument",
        "/think hard": "takes one of",
        "/think max": "no thinking mode",
        "/save": "needs a file's name",
        f"/save {tiny_granite}/chat.json": "model's folder",
        f"/save {tmp_path}/absent/chat.json": "cannot be written",
        f"/load {tmp_path}/absent.json": "cannot be read",
        "1 2 " * 200: "more than the context",
    }
    lines = [*refused, "", f"/load {VERSION_1}", "Hi", "/exit", "never asked"]
    arguments = ("chat", tiny_granite, "-n", 6, "--ctx", 256, *GREEDY)
    variables = {"K3_THINK": "1", "PYTHONPROFILEIMPORTTIME": "1"}

    process = colibri(*arguments, stdin="\n".join(lines), env=variables)

    errors = [line for line in process.stderr.splitlines() if line.startswith("Error: ")]
    for error, cause in zip(errors, refused.values(), strict=True):
        assert cause in error
    assert process.returncode == 1
    assert "Thinking stays at default" in process.stderr
    messages = [*CHAT.messages, {"role": "user", "content": "Hi"}]
    expected = reply_to(tiny_granite, messages, max_tokens=6)
    assert process.stdout.splitlines() == expected.text.splitlines()
    assert "prompt_toolkit" not in process.stderr
    assert "\x1b" not in process.stderr


def test_a_piped_line_is_answered_before_the_next_one_comes(tiny_granite):
    line = command_line("chat", tiny_granite, "-n", 1)
    chat = PopenSpawn(line, timeout=TIMEOUT_S)
    chat.sendline("Hi")
    chat.expect_exact("tok/s")
    chat.sendeof()
    assert chat.wait() == 0


def test_a_model_that_cannot_chat_is_refused_at_the_start(bare_k3):
    assert_fails(colibri("chat", bare_k3, *GREEDY), "needs a tokenizer")


def test_a_reply_that_fills_the_context_says_so(tiny_granite):
    process = colibri("chat", tiny_granite, "--ctx", 64, *GREEDY, stdin="Hi\nMore\n/reset\nHi\n")
    assert process.stderr.count("The context of 64 tokens is full") == 2
    assert process.stderr.count("The message is left out") == 1
