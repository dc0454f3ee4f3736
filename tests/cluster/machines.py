"""A cluster of real processes on loopback, started by the commands that a user would type."""

import re
import signal
import subprocess
import time
from contextlib import contextmanager

from colibri_py.cluster.credentials import make_credentials
from tests.cli.command import TIMEOUT_S, command_line


class Machine:
    def __init__(self, command, log):
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                stderr=file,
                # A job in a shell's background inherits a Ctrl-C that is ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def says(self, pattern):
        deadline = time.monotonic() + TIMEOUT_S
        while not (found := re.search(pattern + r"\n", self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.02)
        return found[1]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    def __init__(self, folder, command):
        self._command = command
        self.credentials = folder / "cluster.pem"
        self.machines = []
        self._folder = folder
        make_credentials(self.credentials)

    def start(self, model, *flags, **how):
        first = self._run("start", model, "--port", 0, *flags, **how)
        self.address = first.says(r"the cluster is at (\S+)")
        return first

    def join(self, model, *flags, **how):
        machine = self._run("join", self.address, model, *flags, **how)
        machine.address = machine.says(r"joined the cluster as (\S+)")
        return machine

    def _run(self, verb, *arguments, backend="cpu"):
        flags = "--credentials", self.credentials, "--backend", backend, "--threads", 1
        log = self._folder / f"{len(self.machines)}.log"
        self.machines.append(Machine(self._command("cluster", verb, *flags, *arguments), log))
        return self.machines[-1]


@contextmanager
def cluster_in(folder, command=command_line):
    cluster = Cluster(folder, command)
    try:
        yield cluster
    finally:
        for machine in cluster.machines:
            machine.kill()
