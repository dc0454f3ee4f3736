"""`colibri convert`: a model as a standalone container."""

import click

from colibri_py.cli.options import model_argument, setting_option, yes_option
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.files import expand_folder
from colibri_py.options import Settings


@click.command()
@model_argument()
@click.argument("out", type=click.Path(file_okay=False))
@setting_option("bits", help="How to hold float weights. By default 8.")
@click.option(
    "--expert-format",
    type=click.Choice([6]),
    help="Hold experts that are stored as floats in 3.06 bits a weight, which costs accuracy.",
)
@setting_option("dirs")
@setting_option("threads")
@yes_option
def convert(
    source: str,
    out: str,
    bits: int | None,
    expert_format: int | None,
    dirs: tuple[str, ...],
    threads: int | None,
    yes: bool,
) -> None:
    """Write a model as a folder that needs no quantizing.

    MODEL is a folder or a Hugging Face id, and OUT a new or empty folder. If the command is
    interrupted, run it again: it carries on from the last whole shard.
    """
    from colibri_py.engine.preflight import locate_for
    from colibri_py.memory.budget import size_text
    from colibri_py.tools.convert import Conversion

    settings = Settings(bits=bits, threads=threads, dirs=dirs)
    conversion = Conversion(
        locate_for("conversion", source, settings, yes=yes), settings, expert_format
    )
    with progress_bar("Converting") as progress:
        conversion.write(expand_folder(out), progress)
    note(f"{out} holds {size_text(conversion.size)} at {conversion.bits} bits")
