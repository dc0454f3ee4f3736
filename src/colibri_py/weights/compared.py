"""Copies of shards are compared once, and the user's cache remembers those found equal."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from colibri_py._native import File
from colibri_py.errors import CheckpointError
from colibri_py.files import Folder
from colibri_py.weights.cache import cache_folder
from colibri_py.weights.loading import Progress
from colibri_py.weights.sources.copies import compare_copies
from colibri_py.weights.sources.open_files import digest, opened_stamp

_MOST_REMEMBERED = 50_000  # pairs, each an empty file

_log = logging.getLogger(__name__)


class CopyComparison:
    """Holds each copy to its shard's first, so that no answer depends on the drive that is read.

    Args:
        folders: The model's own and those of its other shards, which are never written to.
    """

    def __init__(
        self, shards: Iterable[Sequence[File]], folders: Sequence[Path], cache_dir: Folder | None
    ) -> None:
        self._folder = cache_folder(cache_dir) / "compared"
        pairs = [(first, copy) for first, *copies in shards for copy in copies]
        self._may_write = bool(pairs) and not any(
            self._folder.resolve().is_relative_to(folder.resolve()) for folder in folders
        )
        notes = {pair: self._folder / digest([*map(_identity, pair)]) for pair in pairs}
        self._pending = {pair: note for pair, note in notes.items() if not _is_there(note)}

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def run(self, progress: Progress) -> None:
        """Read the pairs that are new or have changed, and raise if any differ."""
        kept = self._may_write

        def remember(pair: tuple[File, File]) -> None:
            nonlocal kept
            note = self._pending.pop(pair)
            try:
                if kept:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    note.touch()
            except OSError:
                kept = False

        if not self._pending:
            return
        if problems := compare_copies(list(self._pending), progress, remember):
            raise CheckpointError("\n".join(problems))
        if kept:
            self._forget_oldest()
        else:
            _log.warning(
                "%s cannot note that the copies of shards are equal, so every start will compare "
                "them again; --cache-dir names another folder",
                self._folder,
            )

    def _forget_oldest(self) -> None:
        with suppress(OSError):
            notes = sorted(self._folder.iterdir(), key=lambda note: note.stat().st_mtime)
            for note in notes[:-_MOST_REMEMBERED]:
                note.unlink()


def _identity(file: File) -> object:
    return str(file.path.resolve()), opened_stamp(file)


def _is_there(note: Path) -> bool:
    try:
        return note.exists()
    except OSError:
        return False
