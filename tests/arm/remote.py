"""A backend whose memory is in this process, and whose operations run in driver.cpp."""

import struct
import subprocess
from enum import Enum
from functools import partial
from types import SimpleNamespace

import numpy as np

from colibri_py import _native
from colibri_py.runtime import graph

_FIELDS = {
    _native.Tensor: ("buffer", "offset", "rows", "cols", "stride"),
    _native.Matrix: ("buffer", "layout"),
    _native.MatrixLayout: (
        *("format", "rows", "cols", "group"),
        *("codes", "scales", "code_stride", "scale_stride", "bias_distance"),
    ),
    _native.Spans: ("starts", "first_row"),
    _native.Pages: ("table", "storage", "offset", "heads", "entry", "type", "head_positions"),
    _native.Slots: ("table", "storage"),
    _native.ExpertLayout: ("gate", "up", "down"),
}
# Made on import, before `keep_arguments` can see them.
_CONSTANTS = {
    graph.SILU: (_native.ActivationKind.SILU, 0.0, 0.0),
    graph.SIGMOID: (_native.ActivationKind.SIGMOID, 0.0, 0.0),
    graph.GELU: (_native.ActivationKind.GELU, 0.0, 0.0),
    graph.PRODUCT: (_native.ActivationKind.PRODUCT, 0.0, 0.0),
}


class Recording(_native.Recording):
    """Also keeps each call, with its arguments as the native signature types them."""

    def __init__(self, steady=False, temporaries=None, as_alone=False):
        super().__init__(steady, temporaries, as_alone)
        self.calls, self.flags = [], (steady, as_alone)

    def __getattribute__(self, name):
        attribute = super().__getattribute__(name)
        if name in ("calls", "flags") or name.startswith("_"):
            return attribute
        parameters = attribute.__doc__.partition("(self, ")[2].partition(") ->")[0]
        types = [parameter.partition(": ")[2] for parameter in parameters.split(", ")]

        def record(*arguments):
            attribute(*arguments)
            self.calls.append((name, *_typed(arguments, types)))

        return record


def _typed(arguments, types):
    for argument, type_name in zip(arguments, types, strict=True):
        if type_name.endswith("| None"):
            yield (False,) if argument is None else (True, argument)
        elif type_name.startswith("collections.abc.Sequence"):
            yield list(argument)
        else:
            yield float(argument) if type_name == "float" else argument


def _keeping_arguments(native_class, types):
    class Keeping(native_class):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.arguments = tuple(_typed(arguments, types))

    return Keeping


def keep_arguments(patch):
    """Native objects do not show their fields, so these take their place."""
    patch.setattr(_native, "Recording", Recording)
    activation = _keeping_arguments(_native.Activation, ("Kind", "float", "float"))
    patch.setattr(graph, "Activation", activation)


class RemoteBackend:
    """Stands in for `_native.Backend`."""

    def __init__(self, command):
        self._local = _native.cpu_backend(1, True, "portable")
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._counters = {}

    def __getattr__(self, name):
        return getattr(self._local, name)

    def close(self):
        self._process.communicate(timeout=30)
        assert self._process.returncode == 0

    def counters(self):
        return self._counters

    def compile(self, recording):
        return SimpleNamespace(run=partial(self.run, recording.calls, recording.flags))

    def run(self, calls, flags=(False, False)):
        buffers = {}
        self._process.stdin.write(b"".join(self._encode((*flags, len(calls), *calls), buffers)))
        self._process.stdin.flush()
        for _, buffer in sorted(buffers.items()):
            content = self._process.stdout.read(buffer.size)
            assert len(content) == buffer.size, f"the driver ended with {self._process.wait()}"
            self._local.write(buffer, 0, np.frombuffer(content, np.uint8))
        pairs = (item.split("=") for item in self._process.stdout.readline().decode().split())
        self._counters = {name: int(count) for name, count in pairs}

    def _encode(self, value, buffers):
        if isinstance(value, str):
            yield struct.pack("<q", len(value)) + value.encode()
        elif isinstance(value, float):
            yield struct.pack("<d", value)
        elif isinstance(value, int | np.integer | Enum):
            yield struct.pack("<q", value.value if isinstance(value, Enum) else value)
        elif isinstance(value, _native.Buffer):
            yield struct.pack("<Q", value.address)
            if value.address not in buffers:
                buffers[value.address] = value
                content = np.empty(value.size, np.uint8)
                self._local.read(value, 0, content)
                yield struct.pack("<q", value.size) + content.tobytes()
        else:
            for field in _fields(value):
                yield from self._encode(field, buffers)


def _fields(value):
    if isinstance(value, tuple):
        return value
    if isinstance(value, list):
        return len(value), *value
    for native_class, names in _FIELDS.items():
        if isinstance(value, native_class):
            return [getattr(value, name) for name in names]
    return _CONSTANTS.get(value) or value.arguments
