"""How environment variables give options their defaults. The names are upstream's."""

import os
from contextlib import suppress
from typing import Any

import click
from click.core import ParameterSource

from colibri_py.options import PREFER_METAL, PREFER_VULKAN, WITHOUT_VULKAN

# These have no option. They make `run` dump tensors or replace its input: see docs/backends.md.
_VALIDATION_VARIABLES = (
    "K3_VALIDATE_LAYER",
    "K3_VALIDATE_TOKEN",
    "K3_VALIDATE_OUT",
    "K3_DEBUG_OUT",
    "K3_X0",
)

# Values that a variable may have besides those of its option.
_ALIASES = {"K3_THINK": {"0": "off", "1": "max"}}


class EnvironmentOption(click.Option):
    """An option that falls back on its variable, if it has one, and blames it for a bad value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.show_envvar = True

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        if value and self.envvar == "K3_VK_GB" and not _limits_vulkan(ctx, value):
            return None
        return value and _ALIASES.get(str(self.envvar), {}).get(value, value)

    def get_error_hint(self, ctx: click.Context | None) -> str:
        if ctx is not None and is_from_environment(ctx, str(self.name)):
            return f"the environment variable {self.envvar}"
        return click.Parameter.get_error_hint(self, ctx)


def _limits_vulkan(ctx: click.Context, gigabytes: str) -> bool:
    """Upstream's K3_VK_GB is for Vulkan alone, and its 0 means no limit."""
    with suppress(ValueError):
        if float(gigabytes) == 0:
            return False
    # Click has taken --backend by now, since it is declared first.
    return ctx.params.get("backend") in ("auto", "vulkan", PREFER_VULKAN)


def backend_of_switches() -> str:
    """What upstream's switches ask for. K3_VK overrides COLI_VULKAN."""
    metal, general, own = map(_switch, ("K3_METAL", "COLI_VULKAN", "K3_VK"))
    vulkan = general if own is None else own
    if metal:
        return PREFER_METAL
    return {True: PREFER_VULKAN, False: WITHOUT_VULKAN, None: "auto"}[vulkan]


def forbids_drafts() -> bool:
    """Upstream's DRAFT is the length of a draft. Any but 0 is left to the gate."""
    return os.environ.get("DRAFT") == "0"


def _switch(name: str) -> bool | None:
    """Any integer but 0 turns it on."""
    value = os.environ.get(name)
    try:
        return int(value) != 0 if value else None
    except ValueError:
        hint = f"the environment variable {name}"
        raise click.BadParameter(f"{value!r} is not 0 or 1", param_hint=hint) from None


def validation_variables() -> dict[str, str]:
    """Those that are set and not empty."""
    return {name: os.environ[name] for name in _VALIDATION_VARIABLES if os.environ.get(name)}


def is_from_environment(ctx: click.Context, option: str) -> bool:
    return ctx.get_parameter_source(option) is ParameterSource.ENVIRONMENT
