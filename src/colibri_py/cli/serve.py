"""`colibri serve`: OpenAI's and Anthropic's APIs over HTTP."""

from __future__ import annotations

import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_py.cli.options import (
    load_and_reuse_options,
    model_argument,
    sampling_options,
    server_options,
    think_option,
    yes_option,
)
from colibri_py.cli.terminal import note, progress_bar
from colibri_py.cli.usage import as_usage_error, is_given
from colibri_py.files import expand_folder
from colibri_py.options import SamplingOptions, Settings
from colibri_py.server.options import ServerOptions

if TYPE_CHECKING:
    from colibri_py.text.chat.request import Think

_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")


@click.command()
@model_argument()
@server_options
@sampling_options
@think_option
@load_and_reuse_options
@yes_option
def serve(
    source: str,
    options: ServerOptions,
    sampling: SamplingOptions,
    think: Think | None,
    settings: Settings,
    yes: bool,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a page to chat in.

    MODEL is a folder, a GGUF file or a Hugging Face id. It stays loaded until SIGTERM or Ctrl-C.
    The sampling options and --think are defaults, which a request overrides.
    """
    from colibri_py.server import listening

    if is_given("api_keys") and options.allow_no_key:
        raise click.UsageError("--allow-no-key does not go with --api-key")
    with as_usage_error():
        listening.check_exposure(options)
    _require_extra()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from colibri_py.api import load_model
    from colibri_py.hub.names import short_name
    from colibri_py.server.paths import PathHider
    from colibri_py.server.running import run_server
    from colibri_py.server.served_model import ServedModel

    # The port comes first, since the weights can take minutes.
    settings = replace(settings, reserved_bytes=options.most_bytes)
    with listening.bind(options.host, options.port) as listener:
        with progress_bar("Loading") as progress:
            model = load_model(source, settings, yes=yes, progress=progress)
        with model:
            name = options.model_id or short_name(source, model.folder)
            served = ServedModel(model, name, sampling, think)
            listener.listen()
            note(model.summary)
            url = listening.url_of(listener)
            note(f"Serving {served.name} at {url}")
            if model.can_chat:
                note(f"Chat in a browser: {url}/ui")
            beside = [model.folder.parent] if model.folder.is_file() else []
            paths = PathHider(model.folder, [*beside, *_folders(settings)])
            run_server(served, listener, options, paths, log=note)


def _require_extra() -> None:
    if missing := [name for name in _EXTRA_MODULES if find_spec(name) is None]:
        raise click.ClickException(
            f"serving needs {', '.join(missing)}: install colibri with its serve extra, "
            "as in pip install '.[serve]'"
        )


def _folders(settings: Settings) -> list[Path]:
    """Those beside the model's that an error may name."""
    from colibri_py.weights.cache import cache_folder

    state = [] if settings.state_dir is None else [expand_folder(settings.state_dir)]
    return [*settings.shard_folders, cache_folder(settings.cache_dir), *state]
