"""The values in a GGUF header, read within limits."""

import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from colibri_py.errors import CheckpointError

MOST_HEADER_BYTES = 200_000_000
MOST_KEYS = 65_536
MOST_NAME_BYTES = 1024  # of a key or a tensor
MOST_STRING_BYTES = 64_000_000  # some files hold a whole tokenizer.json
MOST_STRINGS = 4_000_000  # in all arrays together
MOST_ARRAYS = 65_536
MOST_LEVELS = 4  # of arrays within arrays

_STRING, _ARRAY, _BOOL = 8, 9, 7
_NUMBERS = {
    **{0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", _BOOL: "<B"},
    **{10: "<Q", 11: "<q", 12: "<d"},
}
_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 20


class _Strings(NamedTuple):
    """An array as it is stored: as a list, a vocabulary takes four times the memory."""

    stored: bytes
    size: int

    def decoded(self) -> list[str]:
        stored, length_at, strings, end = self.stored, _LENGTH.unpack_from, [], 0
        for _ in range(self.size):
            start = end + _LENGTH.size
            end = start + length_at(stored, end)[0]
            strings.append(stored[start:end].decode(errors="replace"))
        return strings


class Metadata(Mapping[str, Any]):
    """An array of numbers is NumPy's, and one of strings a list that each look-up makes anew."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return _opened(self._values[key])

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _opened(value: Any) -> Any:
    return value.decoded() if isinstance(value, _Strings) else value


class Cursor:
    """Reads on from the start of a file. No count is believed before its bytes are there."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.position = 0
        self.file_size = os.fstat(file.fileno()).st_size
        self._file = file
        self._content = bytearray()
        self._strings = self._arrays = 0

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        self._read_to(self.position)
        return bytes(self._content[start : self.position])

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def count(self, what: str, most: int) -> int:
        return self.limited(self.number("<Q"), what, most)

    def limited(self, count: int, what: str, most: int) -> int:
        if count > most:
            raise CheckpointError(f"{self.path} has {count:,} {what}, but the limit is {most:,}")
        return count

    def name(self) -> str:
        name = self.take(self.count("bytes in a name", MOST_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            raise self.damaged(f"it has the name {name!r}")
        return name

    def metadata(self, count: int) -> Metadata:
        values = {}
        for _ in range(count):
            if (key := self.name()) in values:
                raise self.damaged(f"it repeats the key {key}")
            values[key] = self._value(key, self.number("<I"), level=0)
        return Metadata(values)

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {cause}")

    def incomplete(self, needed: str) -> CheckpointError:
        return CheckpointError(
            f"{self.path} is incomplete: it has {self.file_size:,} bytes and needs {needed}"
        )

    def _value(self, key: str, kind: int, level: int) -> Any:
        if kind == _STRING:
            size = self.count(f"bytes in {key}", MOST_STRING_BYTES)
            return self.take(size).decode(errors="replace")
        if kind == _ARRAY:
            return self._array(key, self.limited(level + 1, f"levels in {key}", MOST_LEVELS))
        number = self.number(self._code(key, kind))
        return bool(number) if kind == _BOOL else number

    def _array(self, key: str, level: int) -> Any:
        self._arrays = self.limited(self._arrays + 1, "arrays", MOST_ARRAYS)
        kind, count = self.number("<I"), self.number("<Q")
        if kind == _STRING:
            return self._string_array(count)
        if kind == _ARRAY:
            self.limited(self._arrays + count, "arrays", MOST_ARRAYS)
            return [_opened(self._value(key, kind, level)) for _ in range(count)]
        dtype = np.dtype(self._code(key, kind))
        numbers = np.frombuffer(self.take(count * dtype.itemsize), dtype)
        return numbers.astype(bool) if kind == _BOOL else numbers

    def _string_array(self, count: int) -> _Strings:
        self._strings = self.limited(self._strings + count, "strings in arrays", MOST_STRINGS)
        content, length_at, end = self._content, _LENGTH.unpack_from, self.position
        for _ in range(count):
            if end + _LENGTH.size > len(content):
                self._read_to(end + _LENGTH.size)
            end += _LENGTH.size + length_at(content, end)[0]
        return _Strings(self.take(end - self.position), count)

    def _code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self.damaged(f"{key} has the unknown type {kind}")
        return _NUMBERS[kind]

    def _read_to(self, end: int) -> None:
        if end <= len(self._content):
            return
        self.limited(end, "bytes or more in its header", MOST_HEADER_BYTES)
        if end <= self.file_size:
            self._content += self._file.read(max(end - len(self._content), _READ_BYTES))
        if end > len(self._content):
            raise self.incomplete(f"at least {end:,}")
