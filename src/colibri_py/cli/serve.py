"""`colibri serve`: OpenAI's and Anthropic's APIs over HTTP."""

import math
import signal
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import colibri_py
from colibri_py.cli.combinations import as_usage_error, is_given, refuse_given
from colibri_py.cli.options import load_and_reuse_options, model_argument, yes_option
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.server.options import ServerOptions
from colibri_py.settings import Settings

_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")


def _check_key(ctx: click.Context, option: click.Parameter, key: str | None) -> str | None:
    # An empty one is likely an unset shell variable, and must not turn the check off.
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise click.BadParameter("a key must be printable ASCII, not empty, with no outer spaces")
    return key


@click.command(context_settings={"show_default": True})
@model_argument()
@click.option("--host", default=ServerOptions.host, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=ServerOptions.port,
    metavar="N",
    help="0 takes a free one.",
)
@click.option(
    "--api-key",
    envvar="COLI_API_KEY",
    show_envvar=True,
    callback=_check_key,
    metavar="KEY",
    help="The key that clients must send.",
)
@click.option("--allow-no-key", is_flag=True, help="Serve other machines without a key.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="Another name that clients reach this server by. May be repeated.",
)
@click.option("--model-id", metavar="NAME", help="The model's name in replies.")
@click.option(
    "--max-queue",
    type=click.IntRange(min=0),
    default=ServerOptions.max_queue,
    metavar="N",
    help="The most requests that may wait.",
)
@click.option(
    "--max-body",
    type=click.IntRange(min=1),
    default=ServerOptions.max_body,
    metavar="MB",
    help="The largest request.",
)
@click.option(
    "--keep-alive",
    type=click.FloatRange(min=0.01),
    default=ServerOptions.keep_alive,
    metavar="SECONDS",
    help="The longest silence in a stream.",
)
@load_and_reuse_options
@yes_option
def serve(source: str, settings: Settings, yes: bool, **server_options: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs.

    MODEL is a folder or a Hugging Face id. It stays loaded until SIGTERM or Ctrl-C.
    """
    from colibri_py.server import listening

    options = ServerOptions(**server_options)
    _check_options(options)
    with as_usage_error():
        listening.check_exposure(options)
    _require_extra()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from colibri_py.server.running import run_server
    from colibri_py.server.served_model import ServedModel

    # The port comes first, since the weights can take minutes.
    with listening.bind(options.host, options.port) as listener:
        with progress_bar("Loading") as progress:
            model = colibri_py.load(source, **asdict(settings), yes=yes, progress=progress)
        with model:
            served = ServedModel(model, options.model_id or _model_name(source))
            listener.listen()
            note(model.summary)
            note(f"Serving {served.name} at {listening.url_of(listener)}")
            run_server(served, listener, options)


def _check_options(options: ServerOptions) -> None:
    if is_given("api_key"):
        refuse_given(["allow_no_key"], "does not go with --api-key")
    if options.model_id == "":
        raise click.UsageError("--model-id is empty")
    if not math.isfinite(options.keep_alive):
        raise click.UsageError("--keep-alive must be a finite number of seconds")


def _require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise click.ClickException(
            f"serving needs {', '.join(missing)}: install colibri with its serve extra, "
            "as in pip install '.[serve]'"
        )


def _model_name(source: str) -> str:
    return Path(source).resolve().name if Path(source).is_dir() else source
