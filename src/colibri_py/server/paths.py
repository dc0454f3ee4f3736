"""Keeping the server's paths out of what clients are told."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# Folders may have spaces in their names, so only a file's name ends at one.
_BELOW = r"""(?:/[^/\n:,]{0,254}[^/\s:,](?=/)){0,99}(?:/(?P<name>[^/\s:,'"]*))?"""


class PathHider:
    """Cuts each path in a message down to the file's name.

    A path starts with one of `folders`, whatever their characters, or with any folder in the root.
    """

    def __init__(self, model: Path, folders: Iterable[Path]) -> None:
        self._model = _spellings(model)
        known = self._model.union(*map(_spellings, folders))
        with suppress(RuntimeError):  # A container's user may have no home.
            known |= _spellings(Path.home())
        # A word is no path, though a folder of that name was given, unless a file follows it.
        starts = [
            re.escape(folder) + (r"(?![\w-]|\.\w)" if "/" in folder else "(?=/)")
            for folder in sorted(known - {"/", "."}, key=len, reverse=True)
        ]
        with suppress(OSError):
            starts += [re.escape(str(top)) + "(?=/)" for top in Path("/").iterdir()]
        self._path = re.compile(rf"(?<![\w/.])(?:{'|'.join(starts)}){_BELOW}")

    def hide(self, message: str) -> str:
        return self._path.sub(self._stand_in, message)

    def _stand_in(self, path: re.Match[str]) -> str:
        return path["name"] or ("the model" if path[0] in self._model else "a folder of the server")


def _spellings(folder: Path) -> set[str]:
    spellings = {str(folder), str(folder.absolute()), os.path.realpath(folder)}
    return spellings | {repr(spelling)[1:-1] for spelling in spellings}  # as an OSError quotes it
