"""`colibri bench`: how fast a model runs on this machine."""

from __future__ import annotations

import json
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from statistics import median
from time import perf_counter
from typing import TYPE_CHECKING, Any

import click

from colibri_py.cli.options import json_option, load_options, yes_option
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.errors import InputError
from colibri_py.settings import Settings

if TYPE_CHECKING:
    from pathlib import Path

    from colibri_py.engine import Engine
    from colibri_py.synthetic import Synthetic

_COUNT = click.IntRange(min=1)

# For each row of the table: its label, and the factor from the JSON's unit to the label's.
_ROWS = {
    "load_s": ("load (s)", 1),
    "ttft_s": ("first token (s)", 1),
    "prefill_tok_s": ("prefill (tok/s)", 1),
    "decode_tok_s": ("decode (tok/s)", 1),
    "expert_hit_rate": ("expert hits (%)", 100),
    "prefetches_per_token": ("prefetches (/token)", 1),
    "prefetch_hits_per_token": ("prefetch hits (/token)", 1),
    "disk_bytes_per_token": ("disk (MB/token)", 1e-6),
    "command_buffers_per_token": ("command buffers (/token)", 1),
    "waits_per_token": ("waits (/token)", 1),
    "kernel_launches_per_token": ("launches (/token)", 1),
    "bytes_to_device_per_token": ("to GPU (kB/token)", 1e-3),
    "bytes_from_device_per_token": ("from GPU (kB/token)", 1e-3),
    "gpu_busy_share": ("GPU busy (%)", 100),
    "held_bytes": ("weights and cache (GB)", 1e-9),
    "peak_rss_bytes": ("peak memory (GB)", 1e-9),
    "peak_vram_bytes": ("peak on the card (GB)", 1e-9),
}


@click.command(context_settings={"show_default": True})
@click.argument("source", metavar="[MODEL]", required=False)
@click.option(
    "--synthetic",
    type=click.Choice(["kimi-k3"]),
    help="In place of MODEL, random weights at this model's real widths.",
)
@click.option("--layers", type=_COUNT, metavar="N", help="Its first N layers; by default all.")
@click.option("--experts", type=_COUNT, metavar="N", help="Its experts a layer; by default all.")
@click.option("--trace", is_flag=True, help="Route it by a trace with the real model's locality.")
@click.option("--stream", is_flag=True, help="Read its experts from a scratch file in --cache-dir.")
@click.option("-p", "--prompt-tokens", type=_COUNT, default=128, metavar="N", help="Prompt length.")
@click.option("-n", "--tokens", type=_COUNT, default=32, metavar="N", help="Decode steps.")
@click.option("-r", "--repeats", type=_COUNT, default=3, metavar="N", help="Runs after a warm-up.")
@load_options
@yes_option
@json_option
def bench(
    source: str | None,
    synthetic: str | None,
    layers: int | None,
    experts: int | None,
    trace: bool,
    stream: bool,
    prompt_tokens: int,
    tokens: int,
    repeats: int,
    settings: Settings,
    yes: bool,
    as_json: bool,
) -> None:
    """Time a model on random tokens.

    MODEL is a folder or a Hugging Face id, and needs no tokenizer.
    """
    from colibri_py.storage.prepared import cache_folder
    from colibri_py.synthetic import Synthetic
    from colibri_py.synthetic.scratch_file import with_expert_file

    sizes = {name: count for name, count in [("layers", layers), ("experts", experts)] if count}
    if (source is None) == (synthetic is None):
        raise click.UsageError("give either MODEL or --synthetic")
    if sizes and synthetic is None:
        raise click.UsageError("--layers and --experts need --synthetic")
    if (trace or stream) and synthetic is None:
        raise click.UsageError("--trace and --stream need --synthetic")
    model = _model(source, sizes, settings, yes)
    with ExitStack() as cleanup:
        if stream and isinstance(model, Synthetic):
            with progress_bar("Writing experts") as progress:
                folder = cache_folder(settings.cache_dir)
                model = cleanup.enter_context(with_expert_file(model, folder, progress))
        report = _report(model, settings, prompt_tokens, tokens, repeats, trace=trace)
    click.echo(json.dumps(report) if as_json else _table(report))


def _model(
    source: str | None, sizes: dict[str, int], settings: Settings, yes: bool
) -> Path | Synthetic:
    from colibri_py.checkpoint.locate import locate
    from colibri_py.synthetic import kimi_k3

    if source is not None:
        return locate(source, settings.dirs, yes=yes)
    try:
        return kimi_k3(**sizes)
    except InputError as error:
        raise click.UsageError(f"--{error}") from error


def _route_by_trace(engine: Engine, model: Path | Synthetic) -> None:
    from colibri_py.synthetic import Synthetic
    from colibri_py.synthetic.trace import RoutingTrace
    from colibri_py.synthetic.traced_graph import TracedGraph

    assert isinstance(model, Synthetic)
    trace = RoutingTrace(model.experts, model.widths.num_experts_per_token)
    engine.record_with(partial(TracedGraph, trace))


def _report(
    model: Path | Synthetic,
    settings: Settings,
    prompt_tokens: int,
    tokens: int,
    repeats: int,
    *,
    trace: bool,
) -> dict[str, Any]:
    from colibri_py.benchmark import measurements, peak_rss_bytes
    from colibri_py.engine import load_engine

    with progress_bar("Loading") as progress:
        started = perf_counter()
        engine = load_engine(model, settings, progress)
        load_s = perf_counter() - started
    with closing(engine), progress_bar("Measuring") as progress:
        note(engine.summary)
        if trace:
            _route_by_trace(engine, model)
        source_of_runs = measurements(engine, prompt_tokens, tokens)
        runs = []
        for index in range(1 + repeats):
            progress(index / (1 + repeats))
            runs.append(asdict(next(source_of_runs)))
        warm_up, *timed = runs
        measured = [name for name, value in warm_up.items() if value is not None]
        samples = {name: [run[name] for run in timed] for name in measured}
        return {
            "backend": engine.backend_name,
            "bits": engine.bits,
            "exact": settings.exact,
            "threads": engine.threads,
            "prompt_tokens": prompt_tokens,
            "tokens": tokens,
            "repeats": repeats,
            "load_s": load_s,
            **{name: median(samples[name]) if name in samples else None for name in warm_up},
            "held_bytes": engine.held_bytes,
            "peak_rss_bytes": peak_rss_bytes(),
            "peak_vram_bytes": engine.counters().get("peak_vram_bytes"),
            "spread": {
                name: {"min": min(values), "max": max(values)} for name, values in samples.items()
            },
        }


def _table(report: dict[str, Any]) -> str:
    title = "{prompt_tokens} prompt tokens, {tokens} decode steps, {repeats} timed runs"
    lines = [title.format_map(report), _line("", ["median", "min", "max"])]
    for name, (label, factor) in _ROWS.items():
        if report[name] is None:
            continue
        values = [report[name], *report["spread"].get(name, {}).values()]
        lines.append(_line(label, [f"{value * factor:,.3f}" for value in values]))
    return "\n".join(lines)


def _line(label: str, cells: list[str]) -> str:
    return label.ljust(24) + "".join(cell.rjust(13) for cell in cells)
