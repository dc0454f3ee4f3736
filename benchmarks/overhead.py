"""Check what a user pays beside the model: the generation loop, the sampler and start-up."""

import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, product
from pathlib import Path
from statistics import median
from time import perf_counter

import click
import numpy as np
from numpy.typing import NDArray

from benchmarks.workloads import GRANITE_ID
from colibri_py import Model, _native
from colibri_py.engine import load_engine
from colibri_py.generate.sampler import Sampler
from colibri_py.hub.locate import locate
from colibri_py.models.families import family_named
from colibri_py.options import Sampling, Settings
from colibri_py.runtime.backend import Backend, Step
from colibri_py.runtime.machine import default_threads
from colibri_py.text import load_chat_format, load_tokenizer

PYTHON_SHARE, SAMPLING_S, HELP_S = 0.03, 1e-3, 0.2
K3_VOCAB = 163_840
QUESTION = "Explain at length how a compiler works."


class TimedCpu(Backend):
    """Adds up the time spent in native programs."""

    def __init__(self) -> None:
        native = _native.cpu_backend(default_threads(), False, _native.instruction_sets()[0])
        super().__init__("cpu", native, exact=False)
        self.native_s = 0.0

    def compile(self, recording: _native.Recording) -> Step:
        run = super().compile(recording)

        def timed() -> None:
            started = perf_counter()
            run()
            self.native_s += perf_counter() - started

        return timed


def token_seconds(folder: Path, tokens: int) -> tuple[float, float]:
    """The median token of a chat with the default sampling: outside native programs, and in all."""
    backend, tokenizer = TimedCpu(), load_tokenizer(folder)
    if tokenizer is None:
        raise click.ClickException(f"{folder} has no tokenizer")
    engine = load_engine(folder, Settings(bits=4), backend=backend)
    chat_format = load_chat_format(folder, family_named(engine.model_type).chat, tokenizer)
    outside, whole = [], []
    with Model(folder, engine, tokenizer, chat_format) as model:
        messages = [{"role": "user", "content": QUESTION}]
        stream = model.stream_chat(messages, max_tokens=1 + tokens, seed=0)
        next(stream)  # the prompt
        backend.native_s, started = 0.0, perf_counter()
        for _ in stream:
            whole.append(perf_counter() - started)
            outside.append(whole[-1] - backend.native_s)
            backend.native_s, started = 0.0, perf_counter()
    return median(outside), median(whole)


def distributions() -> dict[str, NDArray[np.float32]]:
    normal = np.random.default_rng(0).standard_normal(K3_VOCAB, np.float32)
    spreads = {"equal": 0, "flat": 0.1, "broad": 2, "peaked": 12}
    return {name: normal * np.float32(spread) for name, spread in spreads.items()}


def draw_next(sampler: Sampler, logits: NDArray[np.float32], indices: Iterator[int]) -> int:
    return sampler.sample(logits, next(indices))


def slowest_sampling() -> tuple[float, str]:
    """The median time of the worst combination of distribution and settings, and its name."""
    settings = product((0.1, 0.7, 5), (0, 40, K3_VOCAB // 2), (1e-6, 0.5, 0.95, 1), (0, 0.05, 1))
    timings = []
    for (name, logits), (temperature, top_k, top_p, min_p) in product(
        distributions().items(), settings
    ):
        decoding = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=0)
        seconds = median_seconds(partial(draw_next, Sampler(decoding), logits, count()), repeats=21)
        timings.append((seconds, f"{name} logits, {temperature=}, {top_k=}, {top_p=}, {min_p=}"))
    return max(timings)


def show_help() -> None:
    subprocess.run([sys.executable, "-m", "colibri_py", "--help"], check=True, capture_output=True)


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return median(timeit.repeat(work, number=1, repeat=repeats))


@click.command(context_settings={"show_default": True})
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--tokens", type=click.IntRange(min=1), default=128, help="The most to generate.")
def main(granite: str, tokens: int) -> None:
    """Exits with 1 if a target is missed."""
    outside_s, token_s = token_seconds(locate(granite), tokens)
    sampling_s, setting = slowest_sampling()
    rows = [
        (f"Python in a token of {token_s * 1e3:.1f} ms", outside_s, PYTHON_SHARE * token_s),
        (f"Sampling at its slowest: {setting}", sampling_s, SAMPLING_S),
        ("`colibri --help`", median_seconds(show_help, repeats=7), HELP_S),
    ]
    click.echo("| Cost | ms | Limit |\n|---|---|---|")
    for name, seconds, limit in rows:
        click.echo(f"| {name} | {seconds * 1e3:.2f} | {limit * 1e3:.2f} |")
    sys.exit(1 if any(seconds >= limit for _, seconds, limit in rows) else 0)


if __name__ == "__main__":
    main()
