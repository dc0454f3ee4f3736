"""Taking turns at an engine, which holds the state of one sequence only."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from colibri_py.engine import Engine
from colibri_py.errors import InputError


class SharedEngine:
    """Lends an engine to the newest request, one step at a time, on any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()
        self._newest_turn = 0
        self._closed = False

    def new_turn(self) -> int:
        """Start a request, and so end the turn of the one before it."""
        with self._lock:
            self.check_open()
            self._newest_turn += 1
            return self._newest_turn

    @contextmanager
    def borrow(self, turn: int) -> Iterator[Engine]:
        with self._lock:
            self.check_open()
            if turn != self._newest_turn:
                raise InputError(
                    "this request was overtaken by a newer one: a model serves one at a time"
                )
            yield self._engine

    def close(self) -> None:
        """Wait for the step in progress, then release the engine."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._engine.close()

    def check_open(self) -> None:
        if self._closed:
            raise InputError("this model is closed: load it again to use it")
