"""`colibri bench`: how fast a model runs on this machine."""

import json
from contextlib import closing
from dataclasses import asdict
from statistics import median
from time import perf_counter
from typing import Any

import click

from colibri_py.cli.options import json_option, load_options
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.settings import Settings

_COUNT = click.IntRange(min=1)

# For each row of the table: its label, and the factor from the JSON's unit to the label's.
_ROWS = {
    "load_s": ("load (s)", 1),
    "ttft_s": ("first token (s)", 1),
    "prefill_tok_s": ("prefill (tok/s)", 1),
    "decode_tok_s": ("decode (tok/s)", 1),
    "expert_hit_rate": ("expert hits (%)", 100),
    "disk_bytes_per_token": ("disk (MB/token)", 1e-6),
    "held_bytes": ("weights and cache (GB)", 1e-9),
    "peak_rss_bytes": ("peak memory (GB)", 1e-9),
}


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="MODEL")
@click.option("-p", "--prompt-tokens", type=_COUNT, default=128, metavar="N", help="Prompt length.")
@click.option("-n", "--tokens", type=_COUNT, default=32, metavar="N", help="Decode steps.")
@click.option("-r", "--repeats", type=_COUNT, default=3, metavar="N", help="Runs after a warm-up.")
@load_options
@json_option
def bench(
    source: str, prompt_tokens: int, tokens: int, repeats: int, settings: Settings, as_json: bool
) -> None:
    """Time a model on random tokens.

    MODEL is a folder or a Hugging Face id, and needs no tokenizer.
    """
    report = _report(source, settings, prompt_tokens, tokens, repeats)
    click.echo(json.dumps(report) if as_json else _table(report))


def _report(
    source: str, settings: Settings, prompt_tokens: int, tokens: int, repeats: int
) -> dict[str, Any]:
    from colibri_py.benchmark import measurements, peak_rss_bytes
    from colibri_py.checkpoint.locate import locate
    from colibri_py.engine import load_engine

    folder = locate(source)
    with progress_bar("Loading") as progress:
        started = perf_counter()
        engine = load_engine(folder, settings, progress)
        load_s = perf_counter() - started
    with closing(engine), progress_bar("Measuring") as progress:
        note(engine.summary)
        source_of_runs = measurements(engine, prompt_tokens, tokens)
        runs = []
        for index in range(1 + repeats):
            progress(index / (1 + repeats))
            runs.append(asdict(next(source_of_runs)))
        warm_up, *timed = runs
        samples = {name: [run[name] for run in timed] for name in warm_up}
        return {
            "backend": engine.backend_name,
            "bits": engine.bits,
            "exact": settings.exact,
            "threads": engine.threads,
            "prompt_tokens": prompt_tokens,
            "tokens": tokens,
            "repeats": repeats,
            "load_s": load_s,
            **{name: median(values) for name, values in samples.items()},
            "held_bytes": engine.held_bytes,
            "peak_rss_bytes": peak_rss_bytes(),
            "spread": {
                name: {"min": min(values), "max": max(values)} for name, values in samples.items()
            },
        }


def _table(report: dict[str, Any]) -> str:
    title = "{prompt_tokens} prompt tokens, {tokens} decode steps, {repeats} timed runs"
    lines = [title.format_map(report), _line("", ["median", "min", "max"])]
    for name, (label, factor) in _ROWS.items():
        values = [report[name], *report["spread"].get(name, {}).values()]
        lines.append(_line(label, [f"{value * factor:,.3f}" for value in values]))
    return "\n".join(lines)


def _line(label: str, cells: list[str]) -> str:
    return label.ljust(24) + "".join(cell.rjust(13) for cell in cells)
