"""A real server in a process of its own, on loopback."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.command import TIMEOUT_S
from tests.support.forks import ForkedModule

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def ask(text, **fields):
    """A body that both APIs take."""
    return {"model": "any", "messages": [{"role": "user", "content": text}], **fields}


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self.log = log_path.read_text
        self.url = wait_until(self._announced_url)
        self.http = httpx.Client(base_url=self.url, timeout=TIMEOUT_S, trust_env=False)

    def metric(self, name, **labels):
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                if (sample.name, sample.labels) == (f"colibri_{name}", labels):
                    return sample.value
        return 0

    def wait_for(self, *, running, waiting):
        wait_until(lambda: (self.metric("running"), self.metric("waiting")) == (running, waiting))

    def _announced_url(self):
        assert self.process.poll() is None, self.log()
        found = re.search(r" at (http://127\.0\.0\.1:\d+)\n", self.log())
        return found and found[1]


@contextmanager
def serving(folder, *options, module="colibri_py", **popen_options):
    """With no option but the port and those given. Any of Popen's gets a fresh interpreter."""
    arguments = list(map(str, ["serve", folder, "--port", 0, *options]))
    with tempfile.NamedTemporaryFile() as log:
        if popen_options:
            command = [sys.executable, "-m", module, *arguments]
            root = Path(__file__).parents[2]
            process = subprocess.Popen(command, stderr=log, cwd=root, **popen_options)
        else:
            process = ForkedModule(module, arguments, log.name)
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
            assert "Traceback" not in server.log(), server.log()
        finally:
            process.kill()
            process.wait()


def serving_puppet(*options, **popen_options):
    return serving("puppet", *options, module="tests.server.puppet", **popen_options)
