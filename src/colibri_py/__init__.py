"""Run frontier mixture-of-experts models on hardware you own.

Start with `load`, which returns a `Model`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from colibri_py.errors import CheckpointError, ColibriError, ComputeError, DeviceError, InputError

if TYPE_CHECKING:
    from colibri_py import ops
    from colibri_py.api import Model, load
    from colibri_py.generate.result import Result, Stats
    from colibri_py.generate.stream import Stream
    from colibri_py.text.replies.pieces import CallFragment, Logprob, Piece, ToolCall

__all__ = [
    "CallFragment",
    "CheckpointError",
    "ColibriError",
    "ComputeError",
    "DeviceError",
    "InputError",
    "Logprob",
    "Model",
    "Piece",
    "Result",
    "Stats",
    "Stream",
    "ToolCall",
    "load",
    "ops",
]

# Imported on first use, so that `colibri --help` does not wait for NumPy or the native module.
_MODULE_OF = {
    "CallFragment": "text",
    "Logprob": "text.replies.pieces",
    "Model": "api",
    "Piece": "text",
    "Result": "generate.result",
    "Stats": "generate.result",
    "Stream": "generate.stream",
    "ToolCall": "text",
    "load": "api",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "ops":
            return import_module("colibri_py.ops")
        if name in _MODULE_OF:
            return getattr(import_module(f"colibri_py.{_MODULE_OF[name]}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
