"""What every fuzz target offers."""

import json
from contextlib import suppress

from colibri_py.errors import ColibriError


class Target:
    """Is made with a folder for its files. `read` accepts each of the `seeds`."""

    refusals = (ColibriError,)
    seeds = ()

    def __init__(self, folder):
        self.folder = folder

    def read(self, data):
        """Parse `data`, and assert what callers rely on in the result."""
        raise NotImplementedError

    def survive(self, data):
        with suppress(*self.refusals):
            self.read(data)


def encoded(*documents):
    return [json.dumps(document).encode() for document in documents]
