"""`colibri bench`: how fast a model runs on this machine, and how well."""

from __future__ import annotations

import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_py.cli.bench_tables import quality_table, speed_table
from colibri_py.cli.options import json_option, load_options, model_argument, yes_option
from colibri_py.cli.terminal import note, progress_bar, show
from colibri_py.cli.usage import warn_unused
from colibri_py.errors import InputError
from colibri_py.options import Settings

if TYPE_CHECKING:
    from colibri_py.weights.sources.synthetic import Synthetic

_COUNT = click.IntRange(min=1)


@click.command(context_settings={"show_default": True})
@model_argument(required=False)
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
@click.option(
    "-d",
    "--depth",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Untimed tokens of context before the prompt.",
)
@click.option(
    "--drafted",
    type=click.IntRange(min=1, max=127),
    metavar="N",
    help="Also time passes that accept N drafted tokens, beside plain ones.",
)
@click.option(
    "--profile", is_flag=True, help="Also time each operation against this machine's limits."
)
@click.option(
    "--quality",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In place of timing, compare with the unquantized model on this text.",
)
@click.option(
    "--windows",
    type=_COUNT,
    default=4,
    metavar="N",
    help="The most windows of 512 tokens to score.",
)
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
    depth: int,
    drafted: int | None,
    profile: bool,
    quality: Path | None,
    windows: int,
    settings: Settings,
    yes: bool,
    as_json: bool,
) -> None:
    """Time a model on random tokens, or measure its quality on a text.

    MODEL is a folder, a GGUF file or a Hugging Face id, and needs a tokenizer only for --quality.
    """
    from colibri_py.tools.benchmark import Lengths
    from colibri_py.tools.display import Display
    from colibri_py.tools.quality import WINDOW
    from colibri_py.tools.quality_report import quality_report
    from colibri_py.tools.speed_report import speed_report
    from colibri_py.weights.cache import cache_folder
    from colibri_py.weights.sources.synthetic import Synthetic
    from colibri_py.weights.sources.synthetic.scratch_file import with_expert_file

    sizes = {name: count for name, count in [("layers", layers), ("experts", experts)] if count}
    if (source is None) == (synthetic is None):
        raise click.UsageError("give either MODEL or --synthetic")
    if synthetic and quality:
        raise click.UsageError("--quality does not go with --synthetic, whose weights are random")
    if quality and settings.ctx is not None and settings.ctx < WINDOW:
        raise click.UsageError(f"--ctx is {settings.ctx}, but --quality needs {WINDOW}")
    trace = trace and synthetic is not None
    if trace and profile:
        raise click.UsageError("--profile does not go with --trace")
    _warn_of_unused(synthetic=bool(synthetic), quality=bool(quality), stream=stream)
    model = _model(source, sizes, settings, yes)
    display = Display(note, progress_bar)
    if quality and isinstance(model, Path):
        report = quality_report(model, settings, quality, windows, display)
        show(json.dumps(report) if as_json else quality_table(report))
        return
    with ExitStack() as cleanup:
        if stream and isinstance(model, Synthetic):
            with progress_bar("Writing experts") as progress:
                folder = cache_folder(settings.cache_dir)
                model = cleanup.enter_context(with_expert_file(model, folder, progress))
        lengths = Lengths(prompt_tokens, tokens, depth, drafted or 0)
        report = speed_report(
            model, settings, lengths, repeats, display, trace=trace, profile=profile
        )
    show(json.dumps(report) if as_json else speed_table(report))


def _warn_of_unused(*, synthetic: bool, quality: bool, stream: bool) -> None:
    warn_unused(["no_draft"], "on bench, which drafts only with --drafted")
    if not synthetic:
        warn_unused(["layers", "experts", "trace", "stream"], "without --synthetic")
    else:
        warn_unused(["dirs", "yes"], "with --synthetic")
        if not stream:
            warn_unused(["cache_dir"], "on a synthetic model without --stream")
    if quality:
        timing = ["prompt_tokens", "tokens", "depth", "repeats", "drafted", "profile"]
        warn_unused(timing, "with --quality")
    else:
        warn_unused(["windows"], "without --quality")


def _model(
    source: str | None, sizes: dict[str, int], settings: Settings, yes: bool
) -> Path | Synthetic:
    from colibri_py.engine.preflight import locate_for
    from colibri_py.tools.synthetic_k3 import kimi_k3

    if source is not None:
        return locate_for("weights", source, settings, yes=yes, or_share=True)
    try:
        return kimi_k3(**sizes)
    except InputError as error:
        raise click.UsageError(f"--{error}") from error
