"""The SPIR-V that this build carries, found through the table of csrc/gpu/vulkan/shaders.h."""

import ctypes
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from colibri_py import _native

LIBRARY = Path(_native.__file__).resolve()
_MAGIC = struct.pack("I", 0x07230203)
_HEADER_WORDS = 5


class Module(NamedTuple):
    kernel: str
    variant: int
    code: bytes


def built_modules():
    """From memory, where the table's pointers have been filled in."""
    parts = _readable_parts()

    def starts_with(address, prefix):
        is_mapped = any(address in part and address + len(prefix) in part for part in parts)
        return is_mapped and ctypes.string_at(address, len(prefix)) == prefix

    for part in parts:
        words = np.frombuffer(ctypes.string_at(part.start, len(part)), np.uint64)
        may_point = (words[:-3] >= parts[0].start) & (words[:-3] < parts[-1].stop)
        for at in np.flatnonzero(may_point):
            name, variant, code, length = words[at : at + 4].tolist()  # how a `Shader` starts
            if starts_with(name, b"cb_") and starts_with(code, _MAGIC):
                kernel = ctypes.string_at(name).decode()
                yield Module(kernel, variant & 0xFF, ctypes.string_at(code, 4 * length))


def instructions(code):
    """The opcode and the operands of each."""
    words, at = list(memoryview(code).cast("I")), _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length


def with_opcode_replaced(code, old, new):
    words = []
    for opcode, operands in instructions(code):
        words += [(len(operands) + 1) << 16 | (new if opcode == old else opcode), *operands]
    return code[: 4 * _HEADER_WORDS] + struct.pack(f"{len(words)}I", *words)


def _readable_parts():
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return [
        range(*(int(address, 16) for address in span.split("-")))
        for span, rights, *rest in lines
        if rest[-1] == str(LIBRARY) and rights.startswith("r")
    ]
