"""Time colibri beside llama.cpp and ik_llama.cpp, and check the targets for speed and memory."""

import os
import sys
from pathlib import Path

import click
import psutil

from benchmarks.engines import GpuLlama, IkLlama, Llama, find_llama_bench, run_colibri, typical
from benchmarks.report import Comparison, PeerRuns, depth_findings, markdown_table
from benchmarks.workloads import (
    CASES,
    GPU_CASES,
    GRANITE,
    GRANITE_ID,
    LAYER_CASES,
    OLMOE,
    SLICE,
    Case,
)
from colibri_py.errors import ColibriError
from colibri_py.hub.locate import locate
from colibri_py.weights.config import Config

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
CORES = psutil.cpu_count(logical=False) or os.cpu_count() or 1
USUAL_TOKENS = 1024  # whose caches the limit on memory allows for anyway
USUAL_ROWS = tuple(name for name in CASES if name not in {"long-prompt", *GPU_CASES})


def find_model(case: Case, granite: str, slice_folder: Path | None, layers: Path | None) -> Path:
    if case.workload is OLMOE:
        return Path()  # It exists only as a GGUF file.
    if case.workload not in (GRANITE, SLICE):
        name = case.workload.name
        if layers is None or not (layers / name).is_dir():
            raise click.UsageError(
                f"give --layers DIR, after `python -m benchmarks.make_layers {name} DIR/{name}`"
            )
        return layers / name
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
        for peer_type in case.peer_types
        if not case.workload.gguf(folder, peer_type).is_file()
    ]
    if instructions:
        raise click.ClickException("\n".join(dict.fromkeys(instructions)))


def cache_bytes(case: Case, model: Path) -> int:
    """Full attention's keys and values in halves, if the case has more tokens than usual."""
    if sum(case.sizes) <= USUAL_TOKENS:
        return 0
    config = Config.read(model).values
    heads = config["num_attention_heads"]
    dim = config.get("head_dim") or config["hidden_size"] // heads
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    entries: int = (
        kinds.count("full_attention") * (config.get("num_key_value_heads") or heads) * dim
    )
    return sum(case.sizes) * entries * 2 * 2


def compare(
    cases: list[Case], model: Path, peers: list[Llama], threads: int, rounds: int
) -> list[Comparison]:
    """Cases that are all one to a peer. The engines take turns, since a machine's speed drifts."""
    first = cases[0]
    click.echo(f"{first.title} at {first.bits} bits", err=True)
    comparisons = [Comparison(case, cache_bytes(case, model)) for case in cases]
    arms = [(phase, peer) for phase in first.targets for peer in peers]
    settings = {peer: peer.best_settings(first) for peer in peers}
    runs = {(phase, peer): PeerRuns(settings[peer][phase]) for phase, peer in arms}
    for _ in range(rounds):
        for comparison in comparisons:
            comparison.colibri.append(run := run_colibri(comparison.case, model, threads))
            for phase in first.targets:
                click.echo(f"  {phase}, colibri: {run.speeds[phase]:.1f}", err=True)
        timers = {peer: peer.timer(first) for peer in peers}
        for (phase, peer), own in runs.items():
            speeds = timers[peer](first.peer_sizes(phase), own.setting)[phase]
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
@click.option("--layers", type=FOLDER, help="Holds make_layers' folders gpt-oss and qwen3.5.")
@click.option("--backend", type=click.Choice(["cpu", "cuda", "metal"]), default="cpu")
@click.option(
    "--row",
    "names",
    type=click.Choice(list(CASES)),
    multiple=True,
    help="May be repeated. By default the rows of --layers, or else Granite's and the slice's.",
)
@click.option("--rounds", type=COUNT, default=2, help="Turns that each engine gets.")
@click.option("--threads", type=COUNT, default=CORES, help="For all engines.")
def main(
    llama: Path,
    ik: Path | None,
    gguf: Path,
    granite: str,
    slice_folder: Path | None,
    layers: Path | None,
    backend: str,
    names: tuple[str, ...],
    rounds: int,
    threads: int,
) -> None:
    """Time the engines by turns, and print a Markdown table.

    Exits with 1 if colibri misses a row's ratio to llama.cpp, is behind ik_llama.cpp, slows down
    too much at depth, or takes too much memory. On a GPU only OLMoE's row and those of --layers
    run, with a prompt of 2,048 tokens, and the target is to be ahead.
    """
    names = names or (tuple(LAYER_CASES) if layers else USUAL_ROWS)
    rows = {name: CASES[name] for name in names}
    if backend != "cpu":
        if not rows.keys() <= GPU_CASES.keys():
            raise click.UsageError(f"--backend {backend} times only {', '.join(GPU_CASES)}")
        rows = {name: case.on_gpu(backend) for name, case in rows.items()}
    build = Llama if backend == "cpu" else GpuLlama
    peers = [build(find_llama_bench(llama), gguf, threads)]
    granite_peers = [*peers, IkLlama(find_llama_bench(ik), gguf, threads)] if ik else peers
    models = {case: find_model(case, granite, slice_folder, layers) for case in rows.values()}
    require_ggufs(models, gguf)
    models |= {case: case.workload.gguf(gguf, case.file_type) for case in models if case.file_type}

    alike: dict[object, list[Case]] = {}
    for case in models:
        alike.setdefault(
            (case.workload.name, case.peer_types, case.file_type, case.sizes), []
        ).append(case)
    done = {}
    for cases in alike.values():
        its_peers = granite_peers if cases[0].workload is GRANITE else peers
        for comparison in compare(cases, models[cases[0]], its_peers, threads, rounds):
            done[comparison.case] = comparison
    comparisons = {name: done[case] for name, case in rows.items()}

    click.echo(markdown_table(comparisons))
    click.echo(f"\nBackend: {backend}. Threads: {threads}. Rounds: {rounds}.")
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
