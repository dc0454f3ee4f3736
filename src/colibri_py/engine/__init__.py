"""A network and its weights on a backend: batches in, logits out."""

from colibri_py.engine.cursor import Cursor
from colibri_py.engine.engine import Engine
from colibri_py.engine.loader import load_engine

__all__ = ["Cursor", "Engine", "load_engine"]
