"""The `colibri` command. A command imports what is heavy only when it runs, so help is instant."""

import os
import signal
import sys
from typing import Any

import click

from colibri_py.cli.bench import bench
from colibri_py.cli.chat.command import chat
from colibri_py.cli.check import check
from colibri_py.cli.cluster import cluster
from colibri_py.cli.convert import convert
from colibri_py.cli.models import list_models, pull, rm
from colibri_py.cli.plan import plan
from colibri_py.cli.run import run
from colibri_py.cli.serve import serve
from colibri_py.cli.terminal import prefer_utf8, printable, showing_warnings
from colibri_py.cli.verify import verify
from colibri_py.errors import ColibriError

_SIGNAL_EXIT_BASE = 128  # Shells report death by a signal as this plus its number.


class _Commands(click.Group):
    """Turns what can go wrong in any command into an exit status and at most one message."""

    def invoke(self, ctx: click.Context) -> Any:
        prefer_utf8()
        try:
            with showing_warnings():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_SIGNAL_EXIT_BASE + signal.SIGINT)
        except BrokenPipeError:
            _discard_unwritten_output()
            ctx.exit(_SIGNAL_EXIT_BASE + signal.SIGPIPE)
        except OSError as error:
            _discard_unwritten_output()
            raise click.ClickException(printable(str(error))) from error
        except MemoryError as error:
            raise click.ClickException(
                "out of memory: try a lower --bits, --expert-cache, --ctx or --chunk"
            ) from error
        except ColibriError as error:
            raise click.ClickException(printable(str(error))) from error


def _discard_unwritten_output() -> None:
    """Keep Python from failing to flush a second time, noisily, as it exits."""
    for file in (sys.stdout, sys.stderr):
        try:
            file.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())


@click.group(
    cls=_Commands,
    commands=[
        run,
        chat,
        serve,
        pull,
        list_models,
        rm,
        plan,
        check,
        convert,
        bench,
        verify,
        cluster,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="colibri-py")
def main() -> None:
    """Run frontier mixture-of-experts models on hardware you own."""
