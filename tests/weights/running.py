"""What the tests of prepared weights and of containers share."""

import json
import signal
import subprocess
import sys
from unittest import mock

from colibri_py.weights.prepared import PreparedWeights
from tests.cli.command import TIMEOUT_S
from tests.engine.running import load, prefill_then_decode, prompt

# Runs the command line, and is killed as it is about to give its Nth shard its name.
_KILLED_COMMAND = """
import os, pathlib, signal, sys
from colibri_py.cli import main
from colibri_py.tools import convert

convert.SHARD_BYTES, left = int(sys.argv.pop(1)), int(sys.argv.pop(1))
rename = pathlib.Path.replace

def replace(source, target):
    global left
    left -= target.suffix == ".safetensors"
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    return rename(source, target)

pathlib.Path.replace = replace
main()
"""
SMALL_SHARD_BYTES = 200_000


def logits(folder, **settings):
    return prefill_then_decode(load(folder, **settings), prompt(9))


def unprepared_logits(folder, **settings):
    """With every matrix quantized as it is read from the source."""

    def source_alone(self, bits, threads, progress):
        return self._source, progress

    with mock.patch.object(PreparedWeights, "open", source_alone):
        return logits(folder, **settings)


def kill_at_shard(number, *arguments):
    words = [sys.executable, "-c", _KILLED_COMMAND, SMALL_SHARD_BYTES, number, *arguments]
    process = subprocess.run(list(map(str, words)), capture_output=True, timeout=TIMEOUT_S)
    assert process.returncode == -signal.SIGKILL, process.stderr


def split_file(path):
    """A safetensors file's header and data."""
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join_file(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
