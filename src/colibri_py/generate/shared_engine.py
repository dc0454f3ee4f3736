"""Taking turns at an engine, which holds the state of one sequence only."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from colibri_py.engine import Engine
from colibri_py.errors import InputError

_T = TypeVar("_T")


class SharedEngine:
    """Lends an engine to the newest request, one step at a time, on any thread.

    Args:
        on_close: Frees whatever else the steps use.
    """

    def __init__(self, engine: Engine, on_close: Callable[[], None]) -> None:
        self._engine = engine
        self._on_close = on_close
        self._lock = threading.RLock()
        self._newest_turn = 0
        self._in_step = False
        self._closed = False
        self._released = False
        self._process = os.getpid()

    def alone(self, work: Callable[[], _T]) -> _T:
        """Keep other threads waiting during `work`.

        This and `step` are no context managers, since Ctrl-C can leave one entered for good.
        """
        self.check_open()  # before the lock, which a thread that a fork left behind may hold
        with self._lock:
            self.check_open()
            if self._in_step:
                raise InputError("a model cannot be used from inside its own progress callback")
            return work()

    def new_turn(self) -> int:
        """Start a request, and so end the turn of the one before it. Call it within `alone`."""
        self._newest_turn += 1
        return self._newest_turn

    def step(self, turn: int, work: Callable[[Engine], _T]) -> _T:
        """Call it within `alone`."""
        if turn != self._newest_turn:
            raise InputError(
                "this request was overtaken by a newer one: a model serves one at a time"
            )
        try:
            self._in_step = True
            return work(self._engine)
        finally:
            self._in_step = False
            if self._closed:
                self.close()

    def close(self) -> None:
        """Release the engine once the step in progress has stopped, at its next `check_open`."""
        if self._process != os.getpid():
            return
        self._closed = True
        with self._lock:
            if not self._in_step and not self._released:
                self._released = True
                self._engine.close()
                self._on_close()

    def check_open(self) -> None:
        if self._process != os.getpid():
            raise InputError("this model was loaded before a fork: load it again in this process")
        if self._closed:
            raise InputError("this model is closed: load it again to use it")
