"""Run each engine's own benchmark, in a process of its own, and read its figures."""

import json
import shlex
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Speed:
    """Tokens a second."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class ColibriRun:
    speed: Speed
    peak_rss_bytes: int
    held_bytes: int  # weights and cache


@dataclass(frozen=True)
class Engines:
    """Both engines, with the settings that they must share."""

    llama_bench: Path
    threads: int
    repeats: int

    def time_colibri(self, workload: Workload, model: Path, bits: int) -> ColibriRun:
        sizes = _sizes(workload.prompt_tokens, workload.new_tokens, self.repeats)
        command = [sys.executable, "-m", "colibri_py", "bench", str(model), *sizes]
        options = ["--bits", str(bits), "--threads", str(self.threads), "--backend", "cpu"]
        figures = run_for_json([*command, *options, "--json"])
        speed = Speed(figures["prefill_tok_s"], figures["decode_tok_s"])
        return ColibriRun(speed, figures["peak_rss_bytes"], figures["held_bytes"])

    def time_llama(self, workload: Workload, gguf: Path) -> dict[str, Speed]:
        """The speed without and with flash attention, by the option that selects it."""
        options = ["-t", str(self.threads), "-fa", "0,1", "-ngl", "0", "-o", "json"]
        command = [str(self.llama_bench), "-m", str(gguf), *options]
        prefill = _sizes(workload.prompt_tokens, 0, self.repeats)
        # We decode after the prompt, so llama.cpp must start at the same depth.
        decode = [*_sizes(0, workload.new_tokens, self.repeats), "-d", str(workload.prompt_tokens)]
        medians = {}
        for test in run_for_json(command + prefill) + run_for_json(command + decode):
            phase = "decode" if test["n_gen"] else "prefill"
            medians[int(test["flash_attn"]), phase] = statistics.median(test["samples_ts"])
        return {f"-fa {on}": Speed(medians[on, "prefill"], medians[on, "decode"]) for on in (0, 1)}


def _sizes(prompt_tokens: int, new_tokens: int, repeats: int) -> list[str]:
    """Both benchmarks spell these alike."""
    return ["-p", str(prompt_tokens), "-n", str(new_tokens), "-r", str(repeats)]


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
