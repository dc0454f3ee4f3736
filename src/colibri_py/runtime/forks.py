"""A forked child has its parent's objects, but none of their threads."""

import ctypes


def never_free(inherited: object) -> None:
    """Keep it even past exit, since freeing it would wait for threads that only the parent has."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
