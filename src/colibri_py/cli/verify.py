"""`colibri verify`: whether a backend computes what the CPU does."""

import json
from dataclasses import replace

import click

from colibri_py.cli.options import LOADING, json_option, load_options, model_argument, yes_option
from colibri_py.cli.terminal import progress_bar, show
from colibri_py.cli.usage import warn_unused
from colibri_py.options import PREFER_METAL, Settings


@click.command()
@model_argument(required=False)
@click.option(
    "--compile-only", is_flag=True, help="Only compile the Metal kernels, on any Metal device."
)
@load_options
@yes_option
@json_option
def verify(
    source: str | None, compile_only: bool, settings: Settings, yes: bool, as_json: bool
) -> None:
    """Compare a backend with the CPU.

    With MODEL, a folder or a Hugging Face id, this compares each layer's tensors, the logits and
    the greedy tokens. Without, it compares every kernel and a generated model of 93 layers.
    The exit status is 1 if anything diverges.
    """
    if not compile_only:
        _compare(source, settings, yes, as_json)
    elif source is not None:
        raise click.UsageError("--compile-only runs nothing, so it takes no MODEL")
    elif settings.backend not in ("auto", "metal", PREFER_METAL):
        raise click.UsageError(f"--compile-only is for Metal, not --backend {settings.backend}")
    else:
        unused = [name for name in (*LOADING, "yes") if name != "backend"]
        warn_unused(unused, "with --compile-only, which runs nothing")
        _compile(as_json)


def _compare(source: str | None, settings: Settings, yes: bool, as_json: bool) -> None:
    from colibri_py.engine.preflight import locate_for
    from colibri_py.tools.verify import report
    from colibri_py.tools.verify.sides import choose_sides
    from colibri_py.tools.verify.suite import run_checks

    if source is None:
        warn_unused(["dirs", "cache_dir", "yes"], "without a MODEL")
        settings = replace(settings, dirs=(), cache_dir=None)
    sides = choose_sides(settings)
    if sides.name == "cpu" and settings.vram is not None:
        warn_unused(["vram"], "without a GPU to verify")
        settings = replace(settings, vram=None)
    folder = None if source is None else locate_for("weights", source, settings, yes=yes)
    with progress_bar("Comparing") as progress:
        found = run_checks(folder, settings, sides, progress)
    show(json.dumps(report.as_json(found)) if as_json else report.as_text(found))
    if not found.passed:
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
