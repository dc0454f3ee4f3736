"""Time colibri beside llama.cpp and ik_llama.cpp, and check the targets for speed and memory."""

import os
import sys
from pathlib import Path

import click
import psutil

from benchmarks.engines import IkLlama, Llama, find_llama_bench, run_colibri, typical
from benchmarks.report import Comparison, PeerRuns, depth_findings, markdown_table
from benchmarks.workloads import CASES, GRANITE, GRANITE_ID, SLICE, Case
from colibri_py.errors import ColibriError
from colibri_py.hub.locate import locate
from colibri_py.models.granite import GraniteConfig
from colibri_py.weights.config import Config

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
CORES = psutil.cpu_count(logical=False) or os.cpu_count() or 1
USUAL_TOKENS = 1024  # whose caches the limit on memory allows for anyway


def find_model(case: Case, granite: str, slice_folder: Path | None) -> Path:
    if case.workload is SLICE:
        if slice_folder is None:
            raise click.UsageError(
                "give --slice FOLDER (`python -m benchmarks.make_slice` writes one), "
                "or pick other rows with --row"
            )
        return slice_folder
    try:
        return locate(granite)
    except ColibriError as error:
        raise click.ClickException(str(error)) from None


def require_ggufs(models: dict[Case, Path], folder: Path) -> None:
    """Name every missing file before any time is spent."""
    instructions = [
        case.workload.gguf_instructions(model, folder, peer_type)
        for case, model in models.items()
        for peer_type in case.workload.peer_types[case.bits]
        if not case.workload.gguf(folder, peer_type).is_file()
    ]
    if instructions:
        raise click.ClickException("\n".join(dict.fromkeys(instructions)))


def cache_bytes(case: Case, model: Path) -> int:
    """Granite's keys and values in halves, if the case has more tokens than usual."""
    if sum(case.sizes) <= USUAL_TOKENS:
        return 0
    config = GraniteConfig.of(Config.read(model))
    heads = config.num_attention_heads
    dim = config.head_dim or config.hidden_size // heads
    entries = config.num_hidden_layers * (config.num_key_value_heads or heads)
    return sum(case.sizes) * entries * 2 * dim * 2


def compare(
    cases: list[Case], model: Path, peers: list[Llama], threads: int, rounds: int
) -> list[Comparison]:
    """Cases that are all one to a peer. The engines take turns, since a machine's speed drifts."""
    first = cases[0]
    click.echo(f"{first.title} at {first.bits} bits", err=True)
    comparisons = [Comparison(case, cache_bytes(case, model)) for case in cases]
    arms = [(phase, peer) for phase in first.targets for peer in peers]
    runs = {(phase, peer): PeerRuns(peer.best_setting(first, phase)) for phase, peer in arms}
    for _ in range(rounds):
        for comparison in comparisons:
            comparison.colibri.append(run := run_colibri(comparison.case, model, threads))
            for phase in first.targets:
                click.echo(f"  {phase}, colibri: {run.speeds[phase]:.1f}", err=True)
        for (phase, peer), own in runs.items():
            speeds = peer.speeds(first, first.sizes.only(phase), own.setting)
            own.speeds.append(typical(speeds, first))
            click.echo(f"  {phase}, {peer.name}: {own.speeds[-1]:.1f}", err=True)
    for comparison in comparisons:
        for (phase, peer), own in runs.items():
            comparison.peers[phase][peer.name] = own
    return comparisons


@click.command(context_settings={"show_default": True})
@click.option("--llama", type=FOLDER, required=True, help="A built llama.cpp.")
@click.option("--ik", type=FOLDER, help="A built ik_llama.cpp, for Granite's rows.")
@click.option("--gguf", type=FOLDER, required=True, help="Holds granite-Q8_0.gguf and the like.")
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--slice", "slice_folder", type=FOLDER, help="The folder of the Kimi K3 slice.")
@click.option(
    "--row",
    "names",
    type=click.Choice(list(CASES)),
    multiple=True,
    default=[name for name in CASES if name != "long-prompt"],
    help="May be repeated.",
)
@click.option("--rounds", type=COUNT, default=2, help="Turns that each engine gets.")
@click.option("--threads", type=COUNT, default=CORES, help="For all engines.")
def main(
    llama: Path,
    ik: Path | None,
    gguf: Path,
    granite: str,
    slice_folder: Path | None,
    names: tuple[str, ...],
    rounds: int,
    threads: int,
) -> None:
    """Time the engines on the CPU by turns, and print a Markdown table.

    Exits with 1 if colibri misses a row's ratio to llama.cpp, is behind ik_llama.cpp, slows down
    too much at depth, or takes too much memory.
    """
    peers = [Llama(find_llama_bench(llama), gguf, threads)]
    granite_peers = [*peers, IkLlama(find_llama_bench(ik), gguf, threads)] if ik else peers
    models = {CASES[name]: find_model(CASES[name], granite, slice_folder) for name in names}
    require_ggufs(models, gguf)

    alike: dict[object, list[Case]] = {}
    for case in models:
        alike.setdefault((case.workload.name, case.bits, case.sizes), []).append(case)
    done = {}
    for cases in alike.values():
        its_peers = granite_peers if cases[0].workload is GRANITE else peers
        for comparison in compare(cases, models[cases[0]], its_peers, threads, rounds):
            done[comparison.case] = comparison
    comparisons = {name: done[CASES[name]] for name in names}

    click.echo(markdown_table(comparisons))
    click.echo(f"\nThreads: {threads}. Rounds: {rounds}.")
    click.echo("Speeds are medians, and at depth the best. Memory is the worst.")
    findings = depth_findings(comparisons)
    for finding in findings:
        click.echo(f"{finding}.")
    misses = [miss for comparison in comparisons.values() for miss in comparison.misses()]
    misses += [finding for finding, is_met in findings.items() if not is_met]
    for miss in misses:
        click.echo(f"Target missed: {miss}", err=True)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
