"""Run each engine's own benchmark, in a process of its own, and read its figures."""

import json
import shlex
import statistics
import subprocess
import sys
from collections.abc import Sequence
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
    flash_attention: str = "0,1"  # the values of llama.cpp's -fa to try

    def time_colibri(self, workload: Workload, model: Path, bits: int) -> ColibriRun:
        return self.run_colibri(model, bits, workload.prompt_tokens, workload.new_tokens)

    def time_llama(self, workload: Workload, gguf: Path) -> dict[str, Speed]:
        """The speed without and with flash attention, by the option that selects it."""
        prefill = self.run_llama(gguf, workload.prompt_tokens, 0)
        # We decode after the prompt, so llama.cpp must start at the same depth.
        decode = self.run_llama(gguf, 0, workload.new_tokens, depth=workload.prompt_tokens)
        return {option: Speed(prefill[option], decode[option]) for option in prefill}

    def run_colibri(
        self,
        model: Path,
        bits: int,
        prompt_tokens: int,
        new_tokens: int,
        depth: int = 0,
        options: Sequence[str] = (),
    ) -> ColibriRun:
        sizes = self._sizes(prompt_tokens, new_tokens, depth)
        command = [sys.executable, "-m", "colibri_py", "bench", str(model), *sizes, *options]
        command += ["--bits", str(bits), "--threads", str(self.threads), "--backend", "cpu"]
        figures = run_for_json([*command, "--json"])
        speed = Speed(figures["prefill_tok_s"], figures["decode_tok_s"])
        return ColibriRun(speed, figures["peak_rss_bytes"], figures["held_bytes"])

    def run_llama(
        self, gguf: Path, prompt_tokens: int, new_tokens: int, depth: int = 0
    ) -> dict[str, float]:
        """The speed of one phase, the other's count being 0, for each flash attention option."""
        command = [str(self.llama_bench), "-m", str(gguf), "-t", str(self.threads)]
        command += ["-fa", self.flash_attention, "-ngl", "0", "-o", "json"]
        return {
            f"-fa {int(test['flash_attn'])}": statistics.median(test["samples_ts"])
            for test in run_for_json(command + self._sizes(prompt_tokens, new_tokens, depth))
        }

    def _sizes(self, prompt_tokens: int, new_tokens: int, depth: int) -> list[str]:
        """Both benchmarks spell these alike."""
        sizes = ["-p", prompt_tokens, "-n", new_tokens, "-d", depth, "-r", self.repeats]
        return [str(word) for word in sizes]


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
