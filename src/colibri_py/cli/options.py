"""The options that commands share. Each fills, and is checked by, the field of the same name."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from colibri_py.cli.combinations import as_usage_error
from colibri_py.cli.environment import EnvironmentOption, metal_is_requested
from colibri_py.errors import InputError
from colibri_py.options import (
    BACKENDS,
    BITS,
    DEFAULT_STATE_SIZE,
    PREFER_METAL,
    RAW_MAX_TOKENS,
    Sampling,
    Settings,
)

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class _Path(click.Path):
    """Expands ~, which a shell leaves alone in --dir=~/k3, and refuses an empty path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value:
            self.fail("the path is empty", param, ctx)
        expanded = os.path.expanduser(value)  # noqa: PTH111  # Path raises for an unknown ~user
        return super().convert(expanded, param, ctx)


_DIRS: dict[str, Any] = {
    "multiple": True,
    "type": _Path(exists=True, file_okay=False),
    "metavar": "PATH",
    "help": "A folder with other shards, or copies of shards. May be repeated.",
}


def _option_group(
    owner: type, argument: str, options: dict[str, dict[str, Any]], gather: Callable[..., object]
) -> Decorator:
    """A decorator that adds `options` to a command and passes it what `gather` makes of them.

    `options` maps an option's declarations, separated by spaces, to its attributes.
    """

    def check(ctx: click.Context, option: click.Parameter, value: object) -> object:
        if value is not None:
            try:
                owner(**{str(option.name): value})
            except InputError as error:
                raise click.BadParameter(str(error)) from error
        return value

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_group(**arguments: Any) -> None:
            names = {field.name for field in dataclasses.fields(owner)} & arguments.keys()
            values = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in values.items() if value is not None}
            command(**arguments, **{argument: gather(**given)})

        decorated: Command = with_group
        for declarations, attributes in reversed(options.items()):
            decorated = click.option(
                *declarations.split(),
                cls=EnvironmentOption,
                show_default=True,
                **{"callback": check, **attributes},
            )(decorated)
        return decorated

    return decorate


def _settings(**given: Any) -> Settings:
    with as_usage_error():  # each is good alone, so two of them clash
        settings = Settings(**given)
    if settings.state_size is not None and settings.state_dir is None:
        raise click.UsageError("--state-size needs --state-dir")
    if settings.state_dir is not None and not settings.reuse:
        raise click.UsageError("--state-dir keeps snapshots, so it does not go with --no-reuse")
    return settings


def _backend_or_metal(ctx: click.Context, option: click.Parameter, value: str) -> str:
    is_default = ctx.get_parameter_source("backend") is ParameterSource.DEFAULT
    return PREFER_METAL if is_default and metal_is_requested() else value


_LOAD_OPTIONS: dict[str, dict[str, Any]] = {
    "--backend": {
        "type": click.Choice(BACKENDS),
        "default": Settings.backend,
        "callback": _backend_or_metal,
        "help": "Where to run. Without it, K3_METAL=1 tries Metal and then the CPU.",
    },
    "--bits": {
        "type": click.Choice(BITS),
        "help": "How to hold float weights. By default 8, or 4 if this machine is too small for 8.",
    },
    "--exact": {
        "is_flag": True,
        "help": "Compute in float32, with the same bits for any threads, chunk and cache.",
    },
    "--threads": {"type": int, "metavar": "N", "help": "Compute threads."},
    "--chunk": {
        "type": int,
        "metavar": "N",
        "help": "The most prompt tokens that go through a layer at once.",
    },
    "--ctx": {"type": int, "metavar": "N", "help": "The most tokens in prompt and reply."},
    "--expert-cache": {
        "type": float,
        "metavar": "GB",
        "help": "Memory for routed experts; 0 holds a single one.",
    },
    "--ram": {
        "type": float,
        "metavar": "GB",
        "help": "The most memory for the whole process. By default what is free.",
    },
    "--vram": {
        "type": float,
        "metavar": "GB",
        "help": "The most memory to take on the GPU. By default what is free.",
    },
    "--dir dirs": _DIRS,
    "--cache-dir": {
        "type": _Path(),
        "metavar": "PATH",
        "help": "Where quantized weights are kept for the next start.",
    },
}
_REUSE_OPTIONS: dict[str, dict[str, Any]] = {
    "--reuse/--no-reuse": {
        "default": True,
        "help": "Resume a prompt from what earlier ones began with.",
    },
    "--state-dir": {
        "type": _Path(file_okay=False),
        "metavar": "PATH",
        "help": "Keep the snapshots for that here, across restarts.",
    },
    "--state-size": {
        "type": float,
        "metavar": "GB",
        "help": f"The most that they may take there. By default {DEFAULT_STATE_SIZE}.",
    },
}

load_options = _option_group(Settings, "settings", _LOAD_OPTIONS, _settings)
# For the commands that generate.
load_and_reuse_options = _option_group(
    Settings, "settings", _LOAD_OPTIONS | _REUSE_OPTIONS, _settings
)


def _unless_the_model_says(text: str, name: str) -> str:
    return f"{text} By default the model's own, or else {getattr(Sampling, name):g}."


# Only the options that are given are passed on, so that the model's defaults fill the others.
sampling_options = _option_group(
    Sampling,
    "sampling",
    {
        "-n --max-tokens --ngen max_tokens": {
            "type": int,
            "metavar": "N",
            "help": "The most tokens to generate. By default a chat may fill the context, "
            f"and plain text gets {RAW_MAX_TOKENS}.",
        },
        "--temp temperature": {
            "type": float,
            "metavar": "T",
            "help": _unless_the_model_says(
                "Sampling temperature; 0 always takes the likeliest token.", "temperature"
            ),
        },
        "--top-k": {
            "type": int,
            "metavar": "K",
            "help": _unless_the_model_says("Keep the K likeliest tokens; 0 keeps all.", "top_k"),
        },
        "--top-p": {
            "type": float,
            "metavar": "P",
            "help": _unless_the_model_says(
                "Keep the fewest tokens whose probabilities add up to P.", "top_p"
            ),
        },
        "--min-p": {
            "type": float,
            "metavar": "P",
            "help": _unless_the_model_says(
                "Drop tokens less than P times as likely as the likeliest.", "min_p"
            ),
        },
        "--seed": {"type": int, "metavar": "S", "help": "Make sampling repeatable."},
        "--stop": {
            "multiple": True,
            "metavar": "TEXT",
            "help": "End the answer before this text. May be repeated.",
        },
    },
    dict,
)


def model_argument(*, required: bool = True) -> Callable[[Command], Command]:
    """Any text, since it may be a Hugging Face id, but the shell offers paths for it."""
    return click.argument(
        "source",
        metavar="MODEL" if required else "[MODEL]",
        required=required,
        shell_complete=click.Path().shell_complete,
    )


think_option = click.option(
    "--think",
    cls=EnvironmentOption,
    type=click.Choice(["off", "low", "high", "max"]),
    help="How hard to reason before answering. By default, what the model's format chooses.",
)

# For the commands that read shards without loading a model.
dirs_option = click.option("--dir", "dirs", cls=EnvironmentOption, **_DIRS)

yes_option = click.option("-y", "--yes", is_flag=True, help="Download above 20 GB without asking.")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
