"""`colibri verify`: whether each backend computes what the CPU does."""

import json
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import click

from colibri_py.cli.options import LOADING, json_option, load_options, model_argument, yes_option
from colibri_py.cli.terminal import note, progress_bar, show
from colibri_py.cli.usage import is_given, warn_unused
from colibri_py.options import Settings


@click.command()
@model_argument(required=False)
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also compare the CPU's best kernels, software Vulkan devices and emulated Metal.",
)
@click.option(
    "--compile-only", is_flag=True, help="Only compile the Metal kernels, on any Metal device."
)
@click.option(
    "--report",
    "report_file",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also time the kernels, and write a file for a bug report. It holds no text or path.",
)
@load_options
@yes_option
@json_option
def verify(
    source: str | None,
    everything: bool,
    compile_only: bool,
    report_file: Path | None,
    settings: Settings,
    yes: bool,
    as_json: bool,
) -> None:
    """Compare each GPU with the CPU.

    With MODEL, a path or a Hugging Face id, this compares each layer's tensors, the logits and
    the greedy tokens. Without, it compares every kernel and a generated model of 93 layers.
    The exit status is 1 if anything diverges.
    """
    if everything and (is_given("gpu") or (is_given("backend") and settings.backend != "auto")):
        raise click.UsageError("--all takes every backend, so it goes with no --backend or --gpu")
    if not compile_only:
        _compare(source, everything, report_file, settings, yes, as_json)
    elif source is not None:
        raise click.UsageError("--compile-only runs nothing, so it takes no MODEL")
    elif settings.backend in ("cpu", "cuda", "vulkan"):
        raise click.UsageError(f"--compile-only is for Metal, not --backend {settings.backend}")
    else:
        unused = [
            name for name in (*LOADING, "yes", "report_file", "everything") if name != "backend"
        ]
        warn_unused(unused, "with --compile-only, which runs nothing")
        _compile(as_json)


def _compare(
    source: str | None,
    everything: bool,
    report_file: Path | None,
    settings: Settings,
    yes: bool,
    as_json: bool,
) -> None:
    from colibri_py.engine.preflight import locate_for
    from colibri_py.hub.names import own_paths
    from colibri_py.tools.verify import report
    from colibri_py.tools.verify.bug_report import add_findings, writing_report
    from colibri_py.tools.verify.sides import choose_sides
    from colibri_py.tools.verify.suite import run_checks
    from colibri_py.tools.verify.text import as_text
    from colibri_py.weights.cache import cache_folder

    if source is None:
        warn_unused(["dirs", "cache_dir", "yes"], "without a MODEL")
        settings = replace(settings, dirs=(), cache_dir=None)
    folder = None if source is None else locate_for("weights", source, settings, yes=yes)
    model_folders = [*(own_paths(folder) if folder else ()), *settings.shard_folders]
    if report_file and any(
        report_file.resolve().is_relative_to(each.resolve()) for each in model_folders
    ):
        raise click.UsageError(
            f"{report_file} is in the model's folder, which colibri never writes to"
        )
    private = [*model_folders, cache_folder(settings.cache_dir)]
    with writing_report(report_file, private) if report_file else nullcontext() as findings:
        sides = choose_sides(settings, everything=everything)
        if all(side.name == "cpu" for side in sides.tested) and settings.vram is not None:
            warn_unused(["vram"], "without a GPU to verify")
            settings = replace(settings, vram=None)
        with progress_bar("Comparing") as progress:
            found = run_checks(
                folder, settings, sides, progress, kernels=bool(report_file or not folder)
            )
        if findings is not None:
            add_findings(findings, found, sides)
    if report_file:
        note(f"Wrote {report_file}")
    show(json.dumps(report.as_json(found)) if as_json else as_text(found))
    if not all(each.passed for each in found):
        click.get_current_context().exit(1)


def _compile(as_json: bool) -> None:
    from colibri_py import _native
    from colibri_py.tools.verify.report import system

    kernels, emulated = _native.compile_metal_kernels(), _native.metal_is_emulated()
    if as_json:
        facts = {"passed": True, **system(), "emulated": emulated, "kernels_compiled": kernels}
        click.echo(json.dumps(facts))
    else:
        compiler = "for the emulator" if emulated else "with Apple's compiler"
        click.echo(f"PASSED: {len(kernels)} Metal kernels compiled {compiler}")
