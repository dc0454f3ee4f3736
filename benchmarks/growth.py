"""Check that we stay ahead of llama.cpp as the context grows, and that only the caches do."""

import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click

from benchmarks.compare import CORES, COUNT, FOLDER, find_models
from benchmarks.engines import ColibriRun, Engines, find_llama_bench
from benchmarks.report import MB, Phase
from benchmarks.workloads import GRANITE, GRANITE_ID
from colibri_py.models.granite import GraniteConfig
from colibri_py.runtime.tensor import ELEMENT_BYTES
from colibri_py.weights.config import Config

MEMORY_ALLOWANCE = 32 * MB  # for attention's scores and the allocator's whims
PEER_BITS = {peer: bits for bits, peers in GRANITE.peer_types.items() for peer in peers}


class Case(NamedTuple):
    name: str
    phase: Phase
    prompt_tokens: int
    new_tokens: int
    depth: int = 0
    options: tuple[str, ...] = ()  # for colibri


SHORT = Case("Prompt of 512", "prefill", 512, 0)
LONG = Case("Prompt of 5,120", "prefill", 5120, 0)
SHALLOW = Case("Decode at depth 0", "decode", 0, 32)
# Filled in chunks of SHORT's length, so that the two differ in nothing but their caches.
DEEP = Case("Decode at depth 8,192", "decode", 0, 32, 8192, ("--chunk", "512"))
CASES = SHORT, LONG, SHALLOW, DEEP


class Outcome(NamedTuple):
    speed: float
    llama_speed: float
    llama_setting: str
    peak_bytes: int


def cache_bytes_per_token(model: Path) -> int:
    """Keys and values in float32."""
    config = GraniteConfig.of(Config.read(model))
    heads = config.num_attention_heads
    dim = config.head_dim or config.hidden_size // heads
    entries = config.num_hidden_layers * (config.num_key_value_heads or heads)
    return entries * 2 * dim * ELEMENT_BYTES


def measure(
    engines: Engines, case: Case, model: Path, bits: int, gguf: Path, rounds: int
) -> Outcome:
    """The engines take turns, since a machine's speed drifts within minutes."""
    # Our bench always has both phases, so the one that is not wanted gets a single token.
    sizes = max(1, case.prompt_tokens), max(1, case.new_tokens), case.depth
    ours: list[ColibriRun] = []
    theirs = defaultdict(list)
    for number in range(1, rounds + 1):
        click.echo(f"{case.name}, round {number} of {rounds}", err=True)
        ours.append(engines.run_colibri(model, bits, *sizes, options=case.options))
        speeds = engines.run_llama(gguf, case.prompt_tokens, case.new_tokens, case.depth)
        for setting, speed in speeds.items():
            theirs[setting].append(speed)
    best = max((median(speeds), setting) for setting, speeds in theirs.items())
    speed = median(getattr(run.speed, case.phase) for run in ours)
    return Outcome(speed, *best, max(run.peak_rss_bytes for run in ours))


def report(outcomes: dict[Case, Outcome], token_bytes: int) -> list[str]:
    """Prints the table, and returns a line for each target that was not met."""
    click.echo("| Case | tok/s | llama.cpp | Ratio | Peak MB |\n|---|---|---|---|---|")
    misses = []
    for case, (ours, theirs, setting, peak) in outcomes.items():
        cells = f"{ours:.1f} | {theirs:.1f} ({setting}) | {ours / theirs:.2f} | {peak / MB:,.0f}"
        click.echo(f"| {case.name} | {cells} |")
        if ours <= theirs:
            misses.append(f"{case.name}: {ours:.1f} tok/s is not above llama.cpp's {theirs:.1f}")
    grown = outcomes[DEEP].peak_bytes - outcomes[SHORT].peak_bytes
    caches = (DEEP.depth + DEEP.new_tokens - SHORT.prompt_tokens) * token_bytes
    growth = f"memory grew by {grown / MB:,.0f} MB, and float32 caches by {caches / MB:,.0f} MB"
    click.echo(f"\nFrom the short prompt to the deep context, {growth}.")
    if grown > caches + MEMORY_ALLOWANCE:
        misses.append(growth)
    return misses


@click.command(context_settings={"show_default": True})
@click.option("--llama", type=FOLDER, required=True, help="A built llama.cpp.")
@click.option("--gguf", type=FOLDER, required=True, help="Holds granite-Q8_0.gguf or the like.")
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--peer", type=click.Choice(list(PEER_BITS)), default="Q4_K_M", help="Sets our bits.")
@click.option("--flash", type=click.Choice(["0", "1", "0,1"]), default="0,1", help="Its -fa.")
@click.option("--rounds", type=COUNT, default=1, help="Turns that each engine gets.")
@click.option("--threads", type=COUNT, default=CORES, help="For both engines.")
def main(
    llama: Path, gguf: Path, granite: str, peer: str, flash: str, rounds: int, threads: int
) -> None:
    """Time Granite on the CPU by turns. Exits with 1 if a target is missed."""
    engines = Engines(find_llama_bench(llama), threads, repeats=1, flash_attention=flash)
    [(_, model)] = find_models((GRANITE.name,), granite, None)
    file = GRANITE.gguf(gguf, peer)
    if not file.is_file():
        raise click.ClickException(GRANITE.gguf_instructions(model, gguf, peer))
    token_bytes = cache_bytes_per_token(model)
    outcomes = {
        case: measure(engines, case, model, PEER_BITS[peer], file, rounds) for case in CASES
    }
    misses = report(outcomes, token_bytes)
    for miss in misses:
        click.echo(f"Target missed: {miss}", err=True)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
