"""The flags that commands share, most of them made from the declarations of the options."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click
from click.core import ParameterSource

from colibri_py.cli.environment import EnvironmentOption, backend_of_switches, forbids_drafts
from colibri_py.cli.usage import as_usage_error
from colibri_py.errors import InputError
from colibri_py.files import Folder
from colibri_py.options import BACKENDS, Option, Sampling, Settings, options_of
from colibri_py.server.options import ServerOptions

Command = Callable[..., None]
Decorator = Callable[[Command], Command]


class ExpandedPath(click.Path):
    """Expands ~, which a shell leaves alone in --dir=~/k3, and refuses an empty path."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not value:
            self.fail("the path is empty", param, ctx)
        expanded = os.path.expanduser(value)  # noqa: PTH111  # Path raises for an unknown ~user
        return super().convert(expanded, param, ctx)


class _Text(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> Sequence[str]:
        """A variable is one text. Were a key split at spaces, each word would let a client in."""
        return [rv]


def _backend_or_switches(ctx: click.Context, option: click.Parameter, value: str) -> str:
    is_default = ctx.get_parameter_source("backend") is ParameterSource.DEFAULT
    return backend_of_switches() if is_default else value


def _no_draft_or_variable(ctx: click.Context, option: click.Parameter, value: bool) -> bool:
    """Click has taken a --draft by now, since what is given goes first."""
    is_named = ctx.get_parameter_source("draft") is ParameterSource.COMMANDLINE
    return value or (forbids_drafts() and not is_named)


# Click's attributes for each kind of option, and for those that a command takes unlike Python.
_OF_KIND: dict[object, dict[str, Any]] = {
    bool: {"is_flag": True},
    int: {"type": int, "metavar": "N"},
    float: {"type": float},
    str: {"type": _Text()},
    Folder: {"type": ExpandedPath(), "metavar": "PATH"},
}
_OF_NAME: dict[str, dict[str, Any]] = {
    "backend": {"type": click.Choice(BACKENDS), "callback": _backend_or_switches},
    "dirs": {"type": ExpandedPath(exists=True, file_okay=False)},
    "no_draft": {"callback": _no_draft_or_variable},
    "reuse": {"default": True},
    "state_dir": {"type": ExpandedPath(file_okay=False)},
}


def _flag(option: Option, **overrides: Any) -> Decorator:
    def check(ctx: click.Context, parameter: click.Parameter, value: object) -> object:
        try:
            if value is not None:
                option.check(value)
        except InputError as error:
            raise click.BadParameter(str(error)) from error
        return value

    attributes: dict[str, Any] = {"help": option.help, "callback": check, "envvar": option.variable}
    attributes |= (
        {"type": click.Choice(option.choices)} if option.choices else _OF_KIND[option.kind]
    )
    if option.metavar:
        attributes["metavar"] = option.metavar
    if option.is_repeated:
        attributes |= {"multiple": True, "help": f"{option.help} May be repeated."}
    elif option.from_model:  # with no default, which would hide the model's
        attributes["help"] += f" By default the model's own, or else {option.default:g}."
    else:
        attributes |= {"default": option.default, "show_default": True}
    attributes |= _OF_NAME.get(option.name, {}) | overrides
    spellings = option.flags.split() or [f"--{option.name.replace('_', '-')}"]
    return click.option(*spellings, option.name, cls=EnvironmentOption, **attributes)


def _flags(
    options: Mapping[str, Option], argument: str, gather: Callable[..., object]
) -> Decorator:
    """Adds the options' flags to a command, whose `argument` gets what `gather` makes of them."""
    names = [name for name, option in options.items() if not option.python_only]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_group(**arguments: Any) -> None:
            given = {name: value for name in names if (value := arguments.pop(name)) is not None}
            with as_usage_error():  # each is good alone, so two of them contradict each other
                group = gather(**given)
            command(**arguments, **{argument: group})

        decorated: Command = with_group
        for name in reversed(names):
            decorated = _flag(options[name])(decorated)
        return decorated

    return decorate


_SETTINGS = options_of(Settings)
# Only the commands that generate take snapshots, and only they and `plan` have drafters.
_PLANNED = {
    name: option
    for name, option in _SETTINGS.items()
    if name not in ("reuse", "state_dir", "state_size")
}
LOADING = {name: option for name, option in _PLANNED.items() if name not in ("draft", "mtp")}

# A worker takes its bits and its arithmetic from the trunk, and holds no context.
_OWNING = ("backend", "threads", "expert_cache", "ram", "vram", "gpu", "dirs", "cache_dir")

owner_options = _flags({name: _SETTINGS[name] for name in _OWNING}, "settings", Settings)
load_options = _flags(LOADING, "settings", Settings)
plan_options = _flags(_PLANNED, "settings", Settings)
load_and_reuse_options = _flags(_SETTINGS, "settings", Settings)
sampling_options = _flags(options_of(Sampling), "sampling", dict)
server_options = _flags(options_of(ServerOptions), "options", ServerOptions)


def setting_option(name: str, **overrides: Any) -> Decorator:
    """One flag alone, for a command that loads no model."""
    return _flag(_SETTINGS[name], **overrides)


def model_argument(*, required: bool = True) -> Decorator:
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
    envvar="K3_THINK",
    type=click.Choice(["off", "low", "medium", "high", "max"]),
    help="How hard to reason before answering. By default, what the model's format chooses.",
)

yes_option = click.option("-y", "--yes", is_flag=True, help="Download above 20 GB without asking.")

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
