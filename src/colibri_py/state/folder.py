"""Snapshots that outlast the process. Several processes and models may share one folder."""

import hashlib
import logging
import os
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from colibri_py import _native
from colibri_py.errors import InputError
from colibri_py.files import PARTIAL_SUFFIX, replacing
from colibri_py.runtime.state_layout import PAGE_POSITIONS, Window, earliest_start, kept_pages
from colibri_py.runtime.tensor import Floats
from colibri_py.state import file
from colibri_py.state.file import DamagedPageError, Header, UnusableError
from colibri_py.state.matching import Origin, Prompt, common_length
from colibri_py.state.pool import Block
from colibri_py.state.sequence import Sequence
from colibri_py.state.snapshots import branch
from colibri_py.state.store import StateStore
from colibri_py.weights.sources.open_files import file_stamp

_SUFFIX = ".colibri-state"
_PAGE_SUFFIX = ".colibri-page"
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
        self._digests: weakref.WeakKeyDictionary[Block, bytes] = weakref.WeakKeyDictionary()
        self._warned: set[str] = set()
        for path in folder.glob(f"*{_SUFFIX}"):
            self._index(path)

    def best(self, prompt: Prompt) -> tuple[int, Path | None]:
        """The tokens spared, and by which."""
        identities = set(map(self._identity_of, prompt.origins))
        choices = (
            (_spared_by(header, prompt), path)
            for path, header in self._headers.items()
            if header.identity in identities
        )
        return max(choices, default=(0, None))

    def restore(
        self,
        path: Path,
        tokens: int,
        store: StateStore,
        sequence: Sequence,
        give_state: Callable[[Sequence, int], None],
    ) -> Floats | None:
        """Start `sequence` from the snapshot's first tokens, or warn and raise UnusableError."""
        header = self._headers[path]
        needs_rest = tokens > header.own_positions.start or tokens == len(header.ids)
        digests = {
            (window, number): digest
            for (window, number), digest in header.digests.items()
            if number in kept_pages(window, tokens, tokens)
        }
        sizes, own = store.layout.page_sizes, header.own_positions[::PAGE_POSITIONS]
        keys = [*digests, *((w, at // PAGE_POSITIONS) for w in sizes for at in own if needs_rest)]
        try:
            if header.version > 1 and [window for window, _ in header.first_pages] != [*sizes]:
                raise UnusableError("holds caches with other windows")
            restored = Sequence([], tokens, {key: Block(sizes[key[0]]) for key in keys})
            give_state(restored, tokens)
            logits = file.read(path, header, store, restored) if needs_rest else None
            for key, digest in digests.items():
                page_path = self._page_path(header, digest)
                self._read_page(page_path, digest, store, restored.pages[key], key[0])
        except (OSError, UnusableError) as error:
            del self._headers[path]
            if not isinstance(error, FileNotFoundError):  # another process made room
                self._skip(path, error)
            raise UnusableError from None
        self._touch(path, header)
        branch(store, sequence, tokens, restored.pages, restored.slot)
        return logits

    def add(
        self, store: StateStore, sequence: Sequence, origin: Origin, logits: Floats | None
    ) -> None:
        """Of its full pages, only those are written that the folder lacks."""
        identity = self._identity_of(origin)
        ids = np.array(sequence.ids[: sequence.computed], np.int32)
        count = 0 if logits is None else logits.size
        path = self._named(identity + ids.tobytes(), _SUFFIX)
        known = self._headers.get(path)
        if known and known.logits >= count and self._touch(path, known):
            return
        firsts = file.first_pages(store.layout, sequence)
        pages = [sequence.pages[key] for key in file.full_pages(firsts, len(ids))]
        digests = [self._digest(store, page) for page in pages]
        size = file.state_bytes(store.layout, len(ids) % PAGE_POSITIONS)
        header = Header(identity, ids, count, digests, size, firsts)
        if header.file_bytes + sum(page.size for page in pages) > self._room:
            self._warn_once("a snapshot is larger than state_size, so it is not kept")
            return
        try:
            self._write_pages(header, store, pages)
            with replacing(path, owner_only=True, sync=False) as opened:
                file.write(opened, header, logits, store, sequence)
        except OSError as error:
            self._warn_once(f"snapshots cannot be kept in {self._folder}: {error.strerror}")
            return
        self._touch(path, header)
        if not sequence.slot:
            self._drop_beginnings_of(header)
        self._headers[path] = header

    def _identity_of(self, origin: Origin) -> bytes:
        if origin == Origin():
            return self._identity
        kernels = file_stamp(Path(_native.__file__)) if origin.steady_on else None
        digest = hashlib.sha256(self._identity + ascii((*origin, kernels)).encode()).digest()
        return self._identity[:_MODEL_BYTES] + digest[_MODEL_BYTES:]

    def _named(self, key: bytes, suffix: str) -> Path:
        return self._folder / f"{hashlib.sha256(key).hexdigest()[:32]}{suffix}"

    def _page_path(self, header: Header, digest: bytes) -> Path:
        return self._named(header.identity + digest, _PAGE_SUFFIX)

    def _digest(self, store: StateStore, page: Block) -> bytes:
        """A full page never changes, so each is looked at once."""
        if page not in self._digests:
            self._digests[page] = hashlib.sha256(store.read(page).data).digest()
        return self._digests[page]

    def _write_pages(self, header: Header, store: StateStore, pages: list[Block]) -> None:
        """Those that are missing, after making room for them and for the snapshot itself."""
        paths = (self._page_path(header, digest) for digest in header.pages)
        missing = {
            path: page
            for path, page in zip(paths, pages, strict=True)
            if not _mark_used(path, time.time_ns())
        }
        self._make_room(header.file_bytes + sum(page.size for page in missing.values()))
        for path, page in missing.items():
            with replacing(path, owner_only=True, sync=False) as opened:
                opened.write(store.read(page).data)

    def _read_page(
        self, path: Path, digest: bytes, store: StateStore, page: Block, window: Window
    ) -> None:
        try:
            store.write(page, 0, file.read_page(path, digest, store.layout, window))
        except DamagedPageError:
            path.unlink()  # or else it would pass for written
            raise
        if path.stat().st_size == page.size:
            self._digests[page] = digest

    def _touch(self, path: Path, header: Header) -> bool:
        """Whether it is all there. No page is ever older than a snapshot that needs it."""
        now, pages = time.time_ns(), (self._page_path(header, digest) for digest in header.pages)
        return all(_mark_used(page, now) for page in pages) and _mark_used(path, now)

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
        """Removes what was used longest ago, whichever model it is of."""
        files, abandoned_before = [], time.time() - _ABANDONED_AFTER_S
        for path in self._folder.glob("*.colibri-*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix in (_SUFFIX, _PAGE_SUFFIX):
                    # A page goes after the snapshots that were used when it was.
                    is_page = path.suffix == _PAGE_SUFFIX
                    files.append((status.st_mtime_ns, is_page, status.st_size, path))
                elif path.suffix == PARTIAL_SUFFIX and status.st_mtime < abandoned_before:
                    path.unlink()
        size += sum(file_size for _, _, file_size, _ in files)
        for _, _, file_size, path in sorted(files):
            if size <= self._room:
                return
            self._remove(path)
            size -= file_size

    def _drop_beginnings_of(self, longer: Header) -> None:
        """But not those with pages that its windows have freed."""
        kind = longer.identity, earliest_start(longer.first_pages)
        for path, header in list(self._headers.items()):
            begins = common_length(header.ids, longer.ids) == len(header.ids) < len(longer.ids)
            if begins and (header.identity, earliest_start(header.first_pages)) == kind:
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


def _spared_by(header: Header, prompt: Prompt) -> int:
    earliest = earliest_start(header.first_pages)
    return prompt.spared_by(header.ids, has_logits=header.logits > 0, earliest=earliest)


def _mark_used(path: Path, time_ns: int) -> bool:
    try:
        os.utime(path, ns=(time_ns, time_ns))
    except OSError:
        return False
    return True
