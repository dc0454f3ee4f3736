"""`colibri serve`: OpenAI's and Anthropic's APIs over HTTP."""

import math
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import colibri_py
from colibri_py.cli.combinations import as_usage_error, flag, is_given, refuse_given
from colibri_py.cli.options import load_and_reuse_options, model_argument, yes_option
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.files import expand_folder
from colibri_py.options import Settings
from colibri_py.server.options import ServerOptions

_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")


class _Key(click.types.StringParamType):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        # An empty one is likely an unset shell variable, and must not turn the check off.
        if not (value and value.isascii() and value.isprintable() and value == value.strip()):
            self.fail("a key must be printable ASCII, not empty, with no outer spaces", param, ctx)
        return value

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """The variable is one key. Split at its spaces, each word would let a client in."""
        return [rv]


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
    "api_keys",
    type=_Key(),
    multiple=True,
    envvar="COLI_API_KEY",
    show_envvar=True,
    metavar="KEY",
    help="A key that clients must send. Repeat it to keep several users apart.",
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
@click.option(
    "--client-timeout",
    type=click.FloatRange(min=0.01),
    default=ServerOptions.client_timeout,
    metavar="SECONDS",
    help="The longest wait for a client to send its request, or to read on.",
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

    from colibri_py.server.paths import PathHider
    from colibri_py.server.running import run_server
    from colibri_py.server.served_model import ServedModel

    # The port comes first, since the weights can take minutes.
    settings = replace(settings, _reserved=options.most_bytes)
    with listening.bind(options.host, options.port) as listener:
        with progress_bar("Loading") as progress:
            model = colibri_py.load(source, **asdict(settings), yes=yes, progress=progress)
        with model:
            served = ServedModel(model, options.model_id or _model_name(source))
            listener.listen()
            note(model.summary)
            note(f"Serving {served.name} at {listening.url_of(listener)}")
            run_server(served, listener, options, PathHider(model.folder, _folders(settings)))


def _check_options(options: ServerOptions) -> None:
    if is_given("api_keys"):
        refuse_given(["allow_no_key"], "does not go with --api-key")
    if options.model_id == "":
        raise click.UsageError("--model-id is empty")
    for name in ("keep_alive", "client_timeout"):
        if not math.isfinite(getattr(options, name)):
            raise click.UsageError(f"{flag(name)} must be a finite number of seconds")


def _require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise click.ClickException(
            f"serving needs {', '.join(missing)}: install colibri with its serve extra, "
            "as in pip install '.[serve]'"
        )


def _model_name(source: str) -> str:
    """A Hugging Face id as it is, but of a path only the folder's name."""
    path = expand_folder(source)
    if not path.exists():
        return source
    return (path if path.is_dir() else path.parent).resolve().name


def _folders(settings: Settings) -> list[Path]:
    """Those beside the model's that an error may name."""
    from colibri_py.weights.cache import cache_folder

    state = [] if settings.state_dir is None else [expand_folder(settings.state_dir)]
    return [*settings.shard_folders, cache_folder(settings.cache_dir), *state]
