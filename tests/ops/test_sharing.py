"""One backend in several threads, and across a fork."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from colibri_py import ops
from tests.cli.command import TIMEOUT_S
from tests.ops.bounds import assert_same_bits
from tests.ops.cases import EVERY_OPERATION

# The child ends as programs do, freeing what it holds. The alarm ends a child that hangs.
FORKING = """
import os, signal, sys, threading, time
import numpy as np
from colibri_py import InputError, ops

x = np.ones((64, 64))
backend, unused = ops.cpu_backend(threads=3), ops.cpu_backend(threads=3)
pending = ops.moe_block_begin(x[:1], [[0]], [[1]], {})
time.sleep(0.05)  # the workers fall asleep
forked = threading.Event()

def keep_busy():
    while not forked.is_set():
        ops.matmul(x, x, backend=backend)

thread = threading.Thread(target=keep_busy)
thread.start()
if child := os.fork():
    forked.set()
    thread.join()
    assert ops.matmul(x, x, backend=backend)[0, 0] == 64
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

signal.alarm(20)
for call in (lambda: ops.add(x, x, backend=backend), lambda: ops.moe_block_end(pending)):
    try:
        call()
    except InputError as error:
        print(error)
del unused
print(ops.matmul(x, x)[0, 0])
"""


def test_threads_that_share_a_backend_get_their_own_results():
    backend = ops.cpu_backend(threads=2)
    calls = [EVERY_OPERATION[name] for name in ("gqa-prefill", "matmul-Q4-9", "moe_block")]
    expected = [call(backend=backend) for call in calls]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda call: call(backend=backend), calls * 30))
    assert_same_bits(tuple(results), tuple(expected * 30))


def test_a_forked_child_is_refused_old_backends_and_computes_on_new_ones():
    command = [sys.executable, "-c", FORKING]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)
    assert process.returncode == 0, process.stderr
    assert process.stdout.splitlines() == [
        "[add] need a backend that was made after the fork",
        "[moe_block] need a backend that was made after the fork",
        "64.0",
    ]
