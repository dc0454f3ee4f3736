"""How the commands of the first machine find the cluster that was started there."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from colibri_py.errors import InputError
from colibri_py.files import Folder
from colibri_py.weights.cache import cache_folder
from colibri_py.weights.sources.open_files import digest

if TYPE_CHECKING:
    from colibri_py.cluster.remote import RemoteExperts


@contextmanager
def announcing(
    model: Path, cache_dir: Folder | None, address: str, credentials: Path
) -> Iterator[None]:
    """The notice counts while its file is locked, so it ends however the process does."""
    path = _path(model, cache_dir)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"a cluster is running for {model} already") from None
        file.truncate(0)
        json.dump({"address": address, "credentials": str(credentials.absolute())}, file)
        file.flush()
        yield


def running_cluster(model: Path, cache_dir: Folder | None) -> "RemoteExperts | None":
    try:
        file = _path(model, cache_dir).open()
    except OSError:
        return None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            notice = json.load(file)
        else:
            return None
    require_extra()
    from colibri_py.cluster.remote import RemoteExperts

    return RemoteExperts(notice["address"], Path(notice["credentials"]))


def require_extra() -> None:
    try:
        import cryptography  # noqa: F401
        import distributed  # noqa: F401
        import uvloop  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"a cluster needs {error.name}: in the clone, run `pip install '.[cluster]'`"
        ) from None


def _path(model: Path, cache_dir: Folder | None) -> Path:
    return cache_folder(cache_dir) / "clusters" / f"{digest(str(model.resolve()))}.json"
