"""A network, its weights and one sequence on a backend: token ids in, logits out."""

from colibri_py.engine.engine import Engine
from colibri_py.engine.loader import load_engine

__all__ = ["Engine", "load_engine"]
