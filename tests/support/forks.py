"""Processes that start as copies of one that has done the imports, which saves a second each."""

import multiprocessing
import os
import runpy
import sys
from functools import cache
from multiprocessing import forkserver

import pytest

_IMPORTED = ["colibri_py.api", "colibri_py.cli", "colibri_py.server.running", __name__]


@cache
def forks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_IMPORTED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # NumPy reserves memory for each
        forkserver.ensure_running()
    return context


class ForkedModule:
    """`python -m MODULE` with its stderr in a file, and as much of `Popen` as the tests use."""

    def __init__(self, module, arguments, log_path):
        given = module, arguments, log_path, dict(os.environ)
        self._process = forks().Process(target=_run_module, args=given)
        self._process.start()
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()


def _run_module(module, arguments, log_path, environment):
    os.dup2(os.open(log_path, os.O_WRONLY), sys.stderr.fileno())
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__")
