"""Running the real command, in this process or in one of its own."""

import gc
import json
import os
import pty
import subprocess
import sys

from click.testing import CliRunner

from colibri_py.cli import main

TIMEOUT_S = 120
EXACT = ("--backend", "cpu", "--bits", 32, "--exact", "--threads", 1)  # for equal bits
_READ_BY_A_COMMAND = ("K3_", "COLI_", "COLIBRI_CACHE_DIR")


def command_line(*arguments):
    return [sys.executable, "-m", "colibri_py", *map(str, arguments)]


def colibri(*arguments, stdin="", env=None, apart=False):
    """A process takes most of a second to start, so there is one only if `apart` asks for it.

    Other variables than the command's own get one too, since they are read as it starts.
    """
    env = env or {}
    if apart or not all(name.startswith(_READ_BY_A_COMMAND) for name in env):
        return subprocess.run(
            command_line(*arguments),
            input=stdin,
            env=os.environ | env,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_S,
        )
    words = list(map(str, arguments))
    try:
        done = CliRunner().invoke(main, words, stdin, env, False, prog_name="colibri")
    finally:
        gc.enable()  # which `check` turns off
    return subprocess.CompletedProcess(words, done.exit_code, done.stdout, done.stderr)


def succeed(*arguments, **options):
    process = colibri(*arguments, **options)
    assert process.returncode == 0, process.stderr
    return process


def as_json(*arguments, **options):
    return json.loads(succeed(*arguments, "--json", **options).stdout)


def assert_fails(process, cause):
    """The process ended by itself with one message that names the cause, and no result."""
    assert process.returncode in (1, 2), process.stderr
    assert process.stdout == ""
    assert "Traceback" not in process.stderr
    _, message = process.stderr.split("Error: ")
    assert cause in message


def with_stderr_on_a_terminal(*arguments):
    """What the command writes to a piped stdout, and what it shows on the terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        command_line(*arguments), stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        while chunk := _read_terminal(ours):
            shown += chunk
        piped = process.stdout.read()
    os.close(ours)
    assert process.returncode == 0, shown
    return piped.decode(), shown.decode()


def _read_terminal(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:  # How Linux says that the other side has closed.
        return b""
