"""Slow and faulty drives, made by preloading shim.cpp into a process of their own. Linux only."""

import ctypes
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from colibri_py.weights.sources import drives


@contextmanager
def shimmed_process(scratch: Path, patience_s: float = 100) -> Iterator[Callable[..., Any]]:
    """Gives `run(function, *arguments)`, which calls a module's function under the shim."""
    library = scratch / "shim.so"
    source = Path(__file__).with_suffix(".cpp")
    environment = dict(os.environ)
    preloaded = environment.pop("LD_PRELOAD", "")  # a sanitizer's runtime, which must come first
    flags = ["-std=c++20", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-Wall", "-Werror"]
    subprocess.run(["c++", *flags, source, "-o", library, "-ldl"], env=environment, check=True)
    with mock.patch.dict(os.environ, LD_PRELOAD=f"{preloaded} {library}"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda function, *arguments: pool.apply_async(function, arguments).get(patience_s)


def behave(folder: Path, **settings: int) -> None:
    """Change how the native module's reads from `folder` go. Zero turns a setting off.

    Settings:
        bytes_per_second: The speed of all reads together.
        longest_delay_us: Each read takes a random time more, up to this.
        longest_read: Longer reads come back short.
        interrupts: Every other read fails with EINTR.
        refuses_unbuffered_open, refuses_unbuffered_read: These fail with EINVAL.
        broken: Reads fail with EIO.
        stalled: Reads wait until this is turned off.
    """
    for name, value in settings.items():
        ctypes.CDLL(None).shim_set(bytes(folder), name.encode(), ctypes.c_int64(value))


def count(folder: Path, name: str) -> int:
    """How many "reads" have begun in `folder`, or how many "faults" it has had."""
    get = ctypes.CDLL(None).shim_get
    get.restype = ctypes.c_int64
    return int(get(bytes(folder), name.encode()))


def await_reads(folder: Path, reads: int) -> None:
    while count(folder, "reads") < reads:
        time.sleep(0.001)


def folders_as_drives() -> AbstractContextManager[Any]:
    """Readers opened meanwhile take each folder for a drive. This needs no shim."""
    return mock.patch.object(drives, "drive_of", lambda file: hash(file.path.parent))
