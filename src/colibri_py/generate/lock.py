"""Lends a model to one thread at a time, until it is closed."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from colibri_py.errors import InputError

_T = TypeVar("_T")


class ModelLock:
    """`release` frees the model. It is called once, when no thread is at work."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._release: Callable[[], None] | None = release
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._is_held = False
        self._is_closed = False

    def alone(self, work: Callable[..., _T], *arguments: object) -> _T:
        """No context manager, since Ctrl-C can leave one entered for good."""
        self.check_open()  # before the lock, which a thread that a fork left behind may hold
        with self._lock:
            self.check_open()
            if self._is_held:
                raise InputError("a model cannot be used from inside its own progress callback")
            try:
                self._is_held = True
                return work(*arguments)
            finally:
                self._is_held = False
                if self._is_closed:
                    self.close()

    def close(self) -> None:
        """Release the model once the work in progress has stopped, at its next `check_open`."""
        if self._process != os.getpid():
            return
        self._is_closed = True
        with self._lock:
            if not self._is_held and (release := self._release):
                self._release = None
                release()

    def check_open(self) -> None:
        if self._process != os.getpid():
            raise InputError("this model was loaded before a fork: load it again in this process")
        if self._is_closed:
            raise InputError("this model is closed: load it again to use it")
