"""Time colibri beside llama.cpp, and check the targets for speed and peak memory."""

import os
import sys
from pathlib import Path

import click
import psutil

from benchmarks.engines import Engines, find_llama_bench
from benchmarks.report import Comparison, markdown_table
from benchmarks.workloads import GRANITE, GRANITE_ID, SLICE, Workload
from colibri_py.errors import ColibriError
from colibri_py.hub.locate import locate

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
CORES = psutil.cpu_count(logical=False) or os.cpu_count() or 1


def find_models(
    names: tuple[str, ...], granite: str, slice_folder: Path | None
) -> list[tuple[Workload, Path]]:
    models = []
    if SLICE.name in names:
        if slice_folder is None:
            raise click.UsageError(
                "give --slice FOLDER (`python -m benchmarks.make_slice` writes one), "
                "or leave it out with --workload granite"
            )
        models.append((SLICE, slice_folder))
    if GRANITE.name in names:
        try:
            models.insert(0, (GRANITE, locate(granite)))
        except ColibriError as error:
            raise click.ClickException(str(error)) from None
    return models


def require_ggufs(cases: list[tuple[Workload, Path, int]], folder: Path) -> None:
    """Name every missing file before any time is spent."""
    instructions = [
        workload.gguf_instructions(model, folder, peer_type)
        for workload, model, bits in cases
        for peer_type in workload.peer_types[bits]
        if not workload.gguf(folder, peer_type).is_file()
    ]
    if instructions:
        raise click.ClickException("\n".join(instructions))


def compare(
    engines: Engines, workload: Workload, model: Path, bits: int, gguf_folder: Path, rounds: int
) -> Comparison:
    """The engines take turns, since a machine's speed drifts within minutes."""
    comparison = Comparison(workload.name, bits)
    for number in range(1, rounds + 1):
        click.echo(f"{workload.name} at {bits} bits, round {number} of {rounds}", err=True)
        run = engines.time_colibri(workload, model, bits)
        comparison.colibri.append(run)
        speeds = {"colibri": run.speed}
        for peer_type in workload.peer_types[bits]:
            gguf = workload.gguf(gguf_folder, peer_type)
            for option, speed in engines.time_llama(workload, gguf).items():
                setting = f"{peer_type} {option}"
                comparison.llama[setting].append(speed)
                speeds[f"llama.cpp {setting}"] = speed
        for arm, speed in speeds.items():
            click.echo(f"  {arm}: prefill {speed.prefill:.1f}, decode {speed.decode:.1f}", err=True)
    return comparison


@click.command(context_settings={"show_default": True})
@click.option("--llama", type=FOLDER, required=True, help="A built llama.cpp.")
@click.option("--gguf", type=FOLDER, required=True, help="Holds granite-Q8_0.gguf and the like.")
@click.option("--granite", default=GRANITE_ID, help="Granite's folder or Hugging Face id.")
@click.option("--slice", "slice_folder", type=FOLDER, help="The folder of the Kimi K3 slice.")
@click.option(
    "--workload",
    "names",
    type=click.Choice([GRANITE.name, SLICE.name]),
    multiple=True,
    default=[GRANITE.name, SLICE.name],
    help="May be repeated.",
)
@click.option(
    "--bits", type=click.Choice([8, 4]), multiple=True, default=[8, 4], help="May be repeated."
)
@click.option("--rounds", type=COUNT, default=3, help="Turns that each engine gets.")
@click.option("--repeats", type=COUNT, default=2, help="Timings within a turn.")
@click.option("--threads", type=COUNT, default=CORES, help="For both engines.")
def main(
    llama: Path,
    gguf: Path,
    granite: str,
    slice_folder: Path | None,
    names: tuple[str, ...],
    bits: tuple[int, ...],
    rounds: int,
    repeats: int,
    threads: int,
) -> None:
    """Time colibri and llama.cpp on the CPU by turns, and print their medians as Markdown.

    Exits with 1 if colibri's decode is below 1.3 times llama.cpp's best or its prefill below 2
    times, or if its peak memory exceeds the weights and cache it holds by more than 15% plus
    300 MB.
    """
    engines = Engines(find_llama_bench(llama), threads, repeats)
    models = find_models(names, granite, slice_folder)
    cases = [(workload, model, width) for workload, model in models for width in bits]
    require_ggufs(cases, gguf)

    comparisons = [compare(engines, *case, gguf, rounds) for case in cases]
    click.echo(markdown_table(comparisons))
    click.echo(f"\nThreads: {threads}. Rounds: {rounds}. Speeds are medians, memory the worst.")
    for workload, _ in models:
        prompt, new = workload.prompt_tokens, workload.new_tokens
        click.echo(f"{workload.name}: {prompt} prompt tokens, {new} generated.")

    misses = [miss for comparison in comparisons for miss in comparison.misses()]
    for miss in misses:
        click.echo(f"Target missed: {miss}", err=True)
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
