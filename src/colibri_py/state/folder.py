"""Snapshots that outlast the process. Several processes and models may share one folder."""

import hashlib
import logging
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from colibri_py import _native
from colibri_py.errors import InputError
from colibri_py.runtime.backend import Backend
from colibri_py.runtime.state import State
from colibri_py.runtime.tensor import Floats
from colibri_py.state import file
from colibri_py.state.file import Header, UnusableError
from colibri_py.state.matching import Ids, Origin, Prompt, common_length
from colibri_py.weights.sources.open_files import file_stamp

_SUFFIX = ".colibri-state"
_PARTIAL_SUFFIX = f"{_SUFFIX}-partial"
_ABANDONED_AFTER_S = 600  # a partial file that has not grown for this long has lost its writer
_MODEL_BYTES = 16  # of an identity, which every origin has in common

_log = logging.getLogger(__name__)


def make_folder(folder: Path, model: Path) -> None:
    if Path(os.path.realpath(folder)).is_relative_to(model.resolve()):
        raise InputError(f"state_dir {folder} is inside the model's folder, which is never written")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make state_dir {folder}: {error.strerror}") from None


class SnapshotFolder:
    """No failure here ends a request: it costs a warning, and the time to compute the prompt.

    Args:
        identity: 32 bytes that stand for the weights and the settings.
        room: The most bytes that all snapshots in the folder may take.
    """

    def __init__(self, folder: Path, identity: bytes, room: int, context: int) -> None:
        self._folder = folder
        self._identity = identity
        self._room = room
        self._context = context
        self._headers: dict[Path, Header] = {}
        self._warned: set[str] = set()
        for path in folder.glob(f"*{_SUFFIX}"):
            self._index(path)

    def best(self, prompt: Prompt) -> tuple[int, Path | None]:
        """The tokens spared, and by which."""
        identities = set(map(self._identity_of, prompt.origins))
        choices = (
            (prompt.spared_by(header.ids, has_logits=header.logits > 0), path)
            for path, header in self._headers.items()
            if header.identity in identities
        )
        return max(choices, default=(0, None))

    def restore(self, path: Path, backend: Backend, state: State) -> Floats | None:
        """Raises UnusableError, after a warning."""
        try:
            logits = file.read(path, self._headers[path], backend, state)
        except (OSError, UnusableError) as error:
            del self._headers[path]
            if not isinstance(error, FileNotFoundError):  # another process made room
                self._skip(path, error)
            raise UnusableError from None
        with suppress(OSError):
            os.utime(path)
        return logits

    def add(
        self, backend: Backend, state: State, origin: Origin, ids: Ids, logits: Floats | None
    ) -> None:
        identity = self._identity_of(origin)
        count = 0 if logits is None else logits.size
        header = Header(identity, ids, count, state.bytes_between(0, len(ids)))
        name = hashlib.sha256(identity + ids.tobytes()).hexdigest()[:32]
        path = self._folder / f"{name}{_SUFFIX}"
        if path in self._headers and self._headers[path].logits >= count and path.exists():
            return
        if header.file_bytes > self._room:
            self._warn_once("a snapshot is larger than state_size, so it is not kept")
            return
        try:
            self._make_room(header.file_bytes)
            self._write(path, header, logits, backend, state)
        except OSError as error:
            self._warn_once(f"snapshots cannot be kept in {self._folder}: {error.strerror}")
            return
        if not state.recurrent_tensors():
            self._drop_beginnings_of(header)
        self._headers[path] = header

    def _identity_of(self, origin: Origin) -> bytes:
        if origin == Origin():
            return self._identity
        kernels = file_stamp(Path(_native.__file__)) if origin.steady_on else None
        digest = hashlib.sha256(self._identity + ascii((*origin, kernels)).encode()).digest()
        return self._identity[:_MODEL_BYTES] + digest[_MODEL_BYTES:]

    def _write(
        self, path: Path, header: Header, logits: Floats | None, backend: Backend, state: State
    ) -> None:
        descriptor, partial = tempfile.mkstemp(_PARTIAL_SUFFIX, dir=self._folder)  # owner only
        try:
            with os.fdopen(descriptor, "wb") as opened:
                file.write(opened, header, logits, backend, state)
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _index(self, path: Path) -> None:
        try:
            header = file.read_header(path)
        except (OSError, UnusableError) as error:
            self._skip(path, error)
            return
        if not header.identity.startswith(self._identity[:_MODEL_BYTES]):
            self._warn_once(f"skipping snapshots of other weights or settings in {self._folder}")
        elif len(header.ids) <= self._context:
            self._headers[path] = header

    def _make_room(self, size: int) -> None:
        """Removes the snapshots that were used longest ago, whichever model they are of."""
        files, abandoned_before = [], time.time() - _ABANDONED_AFTER_S
        for path in self._folder.glob(f"*{_SUFFIX}*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix == _SUFFIX:
                    files.append((status.st_mtime_ns, status.st_size, path))
                elif path.suffix == _PARTIAL_SUFFIX and status.st_mtime < abandoned_before:
                    path.unlink()
        size += sum(file_size for _, file_size, _ in files)
        for _, file_size, path in sorted(files):
            if size <= self._room:
                return
            self._remove(path)
            size -= file_size

    def _drop_beginnings_of(self, longer: Header) -> None:
        for path, header in list(self._headers.items()):
            begins = common_length(header.ids, longer.ids) == len(header.ids) < len(longer.ids)
            if begins and header.identity == longer.identity:
                with suppress(OSError):
                    self._remove(path)

    def _remove(self, path: Path) -> None:
        self._headers.pop(path, None)
        path.unlink(missing_ok=True)

    def _skip(self, path: Path, error: OSError | UnusableError) -> None:
        why = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
        _log.warning("skipping the snapshot %s, which %s", path, why)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)
