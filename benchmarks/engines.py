"""Run each engine's own benchmark, in a process of its own, and read its figures."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import click

from benchmarks.workloads import PHASES, Case, Phase, Sizes

_CACHE_8 = "-ctk q8_0 -ctv q8_0"
_TRIAL = Sizes(prompt=128, new=16, depth=1024)  # the most of each, in trying a peer's settings


class ColibriRun(NamedTuple):
    speeds: dict[Phase, float]  # tokens a second
    peak_rss_bytes: int
    held_bytes: int  # weights and cache


def typical(speeds: list[float], case: Case) -> float:
    """At depth, speeds vary so much from run to run that every engine gets its best."""
    return max(speeds) if case.sizes.depth else median(speeds)


def run_colibri(case: Case, model: Path, threads: int) -> ColibriRun:
    command = [sys.executable, "-m", "colibri_py", "bench", str(model), *_flags(case.sizes)]
    command += ["-r", str(case.repeats), "--threads", str(threads)]
    command += [] if case.file_type else ["--bits", str(case.bits)]
    figures = run_for_json([*command, *case.options, "--backend", case.backend, "--json"])
    speeds = {phase: figures[f"{phase}_tok_s"] for phase in PHASES}
    if case.sizes.depth:
        speeds = {phase: figures["spread"][f"{phase}_tok_s"]["max"] for phase in PHASES}
    return ColibriRun(speeds, figures["peak_rss_bytes"], figures["held_bytes"])


class Setting(NamedTuple):
    peer_type: str
    flags: str

    def __str__(self) -> str:
        return f"{self.peer_type} {self.flags}"


Samples = dict[Phase, list[float]]  # tokens a second, in each repeat
Timer = Callable[[Sizes, Setting], Samples]


@dataclass(frozen=True)
class Llama:
    """A built llama.cpp."""

    program: Path
    gguf_folder: Path
    threads: int

    name = "llama.cpp"
    gpu_layers = 0

    def flags_to_try(self) -> list[str]:
        return ["-fa 1", "-fa 0", f"-fa 1 {_CACHE_8}"]

    def timer(self, case: Case) -> Timer:
        """It remembers its runs, so that two phases can share one."""
        return cache(partial(self._speeds, case))

    def best_settings(self, case: Case) -> dict[Phase, Setting]:
        timer = self.timer(case)
        return {phase: self._best_setting(case, phase, timer) for phase in case.targets}

    def _best_setting(self, case: Case, phase: Phase, timer: Timer) -> Setting:
        """By short trials: first of the types of weights, and then of the flags."""
        sizes = Sizes(*map(min, case.peer_sizes(phase), _TRIAL))
        if not case.sizes.depth:
            sizes = sizes._replace(depth=min(sizes.depth, _TRIAL.prompt))
        speeds: dict[Setting, float] = {}

        def trial(setting: Setting) -> float:
            if setting not in speeds:
                try:
                    speeds[setting] = max(timer(sizes, setting)[phase])
                    outcome = f"{speeds[setting]:.1f}"
                except click.ClickException as error:
                    if not speeds:  # The plainest setting must work.
                        raise
                    speeds[setting], outcome = 0, f"left out, as {error.message.splitlines()[0]}"
                click.echo(f"  trying {self.name} {setting}: {outcome}", err=True)
            return speeds[setting]

        flags = self.flags_to_try()
        first = max((Setting(peer_type, flags[0]) for peer_type in case.peer_types), key=trial)
        return max((first._replace(flags=each) for each in flags), key=trial)

    def _speeds(self, case: Case, sizes: Sizes, setting: Setting) -> Samples:
        """Of the phases whose count is not 0."""
        gguf = case.workload.gguf(self.gguf_folder, setting.peer_type)
        command = [str(self.program), "-m", str(gguf), "-t", str(self.threads)]
        command += ["-ngl", str(self.gpu_layers), *setting.flags.split()]
        tests = run_for_json([*command, *self._work(sizes, case.repeats), "-o", "json"])
        if (
            self.gpu_layers and not tests[0]["gpu_info"]
        ):  # It falls back on the CPU, and exits with 0.
            raise click.ClickException(f"{self.program} found no GPU: is it built for one?")
        phases = [phase for phase, count in zip(PHASES, sizes[:2], strict=True) if count]
        return {phase: test["samples_ts"] for phase, test in zip(phases, tests, strict=True)}

    def _work(self, sizes: Sizes, repeats: int) -> list[str]:
        return [*_flags(sizes), "-r", str(repeats)]


class GpuLlama(Llama):
    """A llama.cpp that is built for a GPU."""

    gpu_layers = 99

    def flags_to_try(self) -> list[str]:
        return ["-fa on -ub 2048"]


class IkLlama(Llama):
    """A built ik_llama.cpp."""

    name = "ik_llama.cpp"

    def flags_to_try(self) -> list[str]:
        return ["-fa 1 -rtr 1", f"-fa 1 -rtr 1 {_CACHE_8}", "-fa 1 -rtr 1 -ctk q8_0"]

    def _work(self, sizes: Sizes, repeats: int) -> list[str]:
        """It has no -d, and -gp fills the context anew for each repeat. So it gets one long one."""
        if not sizes.depth:
            return ["-p", str(sizes.prompt), "-n", str(sizes.new), "-r", str(repeats)]
        return ["-p", "0", "-n", "0", "-gp", f"{sizes.depth},{sizes.new * repeats}", "-r", "1"]


def _flags(sizes: Sizes) -> list[str]:
    """Our benchmark and llama.cpp's spell these alike."""
    return ["-p", str(sizes.prompt), "-n", str(sizes.new), "-d", str(sizes.depth)]


def find_llama_bench(folder: Path) -> Path:
    """The program in a llama.cpp checkout, its build folder or an unpacked release."""
    for place in ("build/bin", "bin", "."):
        program = folder.resolve() / place / "llama-bench"
        if program.is_file():
            return program
    raise click.ClickException(f"{folder} has no llama-bench: build that target of llama.cpp")


def run_for_json(command: list[str]) -> Any:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise click.ClickException(f"{command[0]} cannot be run: {error}") from None
    if result.returncode != 0:
        raise click.ClickException(
            f"{shlex.join(command)} exited with {result.returncode}:\n{result.stderr[-2000:]}"
        )
    try:
        return json.loads(result.stdout)
    except ValueError:
        raise click.ClickException(f"{shlex.join(command)} did not print JSON") from None
