"""Models with seeded random weights and no files, for timing a machine and checking a backend."""

from colibri_py.weights.sources.synthetic.shapes import Synthetic

__all__ = ["Synthetic"]
