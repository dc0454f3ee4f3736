"""The file of a batch's answers, which is also the only record of how far the batch has come.

Each line opens with the hash of its request and the number of that request's line.
"""

import fcntl
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from colibri_py.cli.batch.requests import HASH_BYTES, BatchRequest, Json
from colibri_py.errors import InputError

_OPENING = b'{"request_hash": "'
_HEAD = re.compile(
    re.escape(_OPENING) + rb'([0-9a-f]{%d})", "line": (\d{1,12}), ' % (2 * HASH_BYTES)
)
_SYNC_S = 5  # the most work that a power cut may cost
_WAITING, _ANSWERED = b"w", b"a"
_ENTRY_BYTES = 1 + HASH_BYTES


class Answers:
    """Tell it every request with `expect`, then `resume`, and then `write` those that wait.

    Attributes:
        total: The requests. Of these, `answered` have a line, and `failed` an error in it.
    """

    def __init__(self, requests: Path, file: BinaryIO, ledger: BinaryIO) -> None:
        self.total = self.answered = self.failed = 0
        self._requests = requests
        self._file = file
        self._ledger = ledger  # a state and a hash for each line; on disk, so memory stays flat
        self._is_resumable = False
        self._synced = monotonic()

    def expect(self, request: BatchRequest) -> None:
        self._enter(request.line, _WAITING + request.hash)
        self.total += 1

    def resume(self, path: Path) -> None:
        """Count the answers that are there. The file is mended only once all prove to be ours."""
        self._is_resumable = True
        self._file.seek(0)
        number = end = 0
        line = b"\n"
        # The opening comes first, so that a shard that was named by mistake is not read through.
        while opening := self._file.readline(len(_OPENING)):
            number += 1
            line = opening + (self._file.readline() if opening == _OPENING else b"")
            if line.strip() or not self.answered:
                answer = _parsed(line)
                if answer is None and self._is_cut_off(line):
                    self._file.truncate(end)
                    return
                self._count_earlier(line, answer, path, number)
            end += len(line)
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def waits(self, request: BatchRequest) -> bool:
        entry = self._entry(request.line)
        if entry[1:] != request.hash:
            raise InputError(f"{self._requests} was changed at line {request.line} while it ran")
        return entry.startswith(_WAITING)

    def write(self, request: BatchRequest, outcome: Json) -> None:
        answer = {"request_hash": request.hash.hex(), "line": request.line} | request.labels
        text = json.dumps(answer | outcome, ensure_ascii=False, default=list)
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._file.flush()
        if self._is_resumable and monotonic() - self._synced > _SYNC_S:
            os.fsync(self._file.fileno())
            self._synced = monotonic()
        self._count(outcome)

    def _is_cut_off(self, line: bytes) -> bool:
        """Whether it is the start of a last answer. A power cut may leave zeros in its place."""
        if line.endswith(b"\n"):
            return False
        if self.answered:
            line = (line + self._file.readline()).rstrip(b"\0")
        is_ours = line.startswith(_OPENING) or _OPENING.startswith(line)
        return is_ours and not line.endswith(b"\n")

    def _count_earlier(self, line: bytes, answer: Json | None, path: Path, number: int) -> None:
        head = _HEAD.match(line)
        if head is None or answer is None:
            if self.answered or head:
                raise InputError(f"{path} is damaged at line {number}: delete that line to go on")
            raise InputError(f"{path} does not hold a batch's answers: give another --output")
        request_hash, asked_at = bytes.fromhex(head[1].decode()), int(head[2])
        entry = self._entry(asked_at)
        if entry[1:] != request_hash:
            raise InputError(
                f"line {number} of {path} answers something else than line {asked_at} of "
                f"{self._requests}: the requests, the model or the options have changed. "
                "Answers go by line number: put everything back as it was, with any line "
                "that was removed, or give another --output"
            )
        if entry.startswith(_WAITING):
            self._enter(asked_at, _ANSWERED)
            self._count(answer)

    def _count(self, answer: Json) -> None:
        self.answered += 1
        self.failed += "error" in answer

    def _entry(self, line: int) -> bytes:
        return os.pread(self._ledger.fileno(), _ENTRY_BYTES, line * _ENTRY_BYTES)

    def _enter(self, line: int, entry: bytes) -> None:
        os.pwrite(self._ledger.fileno(), entry, line * _ENTRY_BYTES)


def _parsed(line: bytes) -> Json | None:
    try:
        answer = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) else None


@contextmanager
def open_answers(requests: Path, path: Path | None) -> Iterator[Answers]:
    """None is stdout."""
    with ExitStack() as cleanup:
        file = sys.stdout.buffer if path is None else cleanup.enter_context(_alone(path))
        yield Answers(requests, file, cleanup.enter_context(tempfile.TemporaryFile()))


@contextmanager
def _alone(path: Path) -> Iterator[BinaryIO]:
    is_new = not os.path.lexists(path)
    if not (is_new or path.is_file()):
        raise InputError(f"{path} is not a regular file: for stdout, give --output -")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror}): give another --output"
        ) from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is writing {path}") from None
        except OSError:  # a file system without locks
            pass
        try:
            yield file
        finally:
            if is_new and not os.fstat(file.fileno()).st_size:
                path.unlink(missing_ok=True)
